"""The options that conftest.py adds to pytest."""

import subprocess
import sys

import pytest

from ..support.sources import ROOT

SUITE = """
import os
import pytest

@pytest.fixture
def breaks_afterwards():
    yield
    assert os.environ["FIXED"]

def test_passes(): assert True
def test_skips(): os.environ["FIXED"] or pytest.skip()
def test_fails(): assert os.environ["FIXED"]
def test_fails_in_teardown(breaks_afterwards): assert True
"""
SKIPPED_MODULE = """
import os
import pytest

os.environ["FIXED"] or pytest.skip(allow_module_level=True)
def test_in_a_skipped_module(): assert True
"""


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_second_run_has_all_but_the_tests_that_passed(tmp_path, monkeypatch, workers):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "test_module.py").write_text(SKIPPED_MODULE)
    passed = tmp_path / "passed"
    options = "-p", "tests.conftest", "-n", workers, f"--passed-file={passed}", tmp_path

    monkeypatch.setenv("FIXED", "")
    assert run_pytest(*options).returncode == 1
    assert [line.partition("::")[2] for line in passed.read_text().split()] == ["test_passes"]

    monkeypatch.setenv("FIXED", "1")
    second = run_pytest(*options)
    assert second.returncode == 0 and " 4 passed" in second.stdout, second.stdout
    assert len(passed.read_text().split()) == 5


def test_arch_without_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = run_pytest("--arch", "75", "tests/project/test_imports.py")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--arch needs a GPU" in run.stderr


def test_arch_reaches_the_process_that_runs_the_tests(gpu, pytestconfig):
    from cupydecode._blocks.index_sample import _KERNEL
    from cupydecode._runtime import cuda

    if not (arch := pytestconfig.getoption("--arch")):
        pytest.skip("needs --arch")
    driver = cuda.cupy.cuda.driver
    function = cuda._load(_KERNEL, next(iter(_KERNEL.entries.values())), gpu.place._primary)
    assert driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_PTX_VERSION, function.ptr) == arch
    assert not gpu.place.has_clusters
