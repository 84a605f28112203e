"""How long a first call takes, which compiles its kernels."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupydecode

from ..measure import catch_errors
from ..results import Cell, Outcome, Table

_SCRIPT = """
import time, cupy, cupydecode as cd
x = cupy.zeros((4, 1000), "float16") + 1
{setup}
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""
_SIZES = "vocab_size=1000, max_length=8"
_CALLS = {
    "sample": ("", "cd.sample(x)"),
    "probabilities": ("", "cd.probabilities(x)"),
    "Decoder.step": (f"d = cd.Decoder(4, {_SIZES}); d.start(0, [1])", "d.step(x)"),
    "BeamSearch.step": (
        f"s = cd.BeamSearch(1, beam_width=4, {_SIZES}); s.start(0, [1])",
        "s.step(x)",
    ),
}


def table() -> Table:
    return Table(
        "First calls", "Wall-clock time in float16, each in a process with an empty cache."
    )


def cells(peers: bool) -> Iterator[Cell]:
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        for name, outcome in zip(_CALLS, pool.map(_time, _CALLS), strict=True):
            yield Cell(name, "first call", outcome)


@catch_errors
def _time(name: str) -> Outcome:
    setup, call = _CALLS[name]
    with tempfile.TemporaryDirectory() as cache:
        seconds = subprocess.check_output(
            [sys.executable, "-c", _SCRIPT.format(setup=setup, call=call)],
            cwd=Path(cupydecode.__file__).parents[1],
            env=os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
        )
    return Outcome(float(seconds) * 1e6)
