"""The sweep goes on after a class that crashes or hangs. This file's workers import no torch."""

import os
import time

from .sweep import workers


def act(item):
    if item == "crash":
        os._exit(1)
    if item == "hang":
        time.sleep(600)
    return item.upper()


def test_each_item_gets_a_result():
    results = dict(workers.run_all(act, ["crash", "a", "hang", "b", "c"], jobs=2, seconds=2))
    assert isinstance(results.pop("crash"), ChildProcessError)
    assert isinstance(results.pop("hang"), TimeoutError)
    assert results == {"a": "A", "b": "B", "c": "C"}
