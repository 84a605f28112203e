"""`--passed-file`: after more packages are installed, run only what has not passed yet.

The file lists the tests that passed, and not those that were skipped, because a module that skips
as a whole has no tests to list.
"""


class PassedFile:
    def __init__(self, path):
        self._path = path
        self._before = set(path.read_text("utf-8").splitlines()) if path.exists() else set()
        self._passed, self._failed = set(), set()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self._before])
        items[:] = [item for item in items if item.nodeid not in self._before]

    def pytest_runtest_logreport(self, report):
        if report.failed:  # A test can also fail in its teardown, after its call has passed.
            self._failed.add(report.nodeid)
        elif report.passed and report.when == "call":
            self._passed.add(report.nodeid)

    def pytest_sessionfinish(self, session):
        # xdist's workers send their reports to the main process, which alone writes the file.
        if not hasattr(session.config, "workerinput"):
            passed = sorted(self._before | (self._passed - self._failed))
            self._path.write_text("".join(f"{nodeid}\n" for nodeid in passed), "utf-8")
