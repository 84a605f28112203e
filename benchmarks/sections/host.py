"""The CPU time that each call costs a loop without CUDA graphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import cupydecode

from ..checks import DrawCheck
from ..inputs import Source
from ..measure import measure
from ..ours import DECODER, time_decoder, time_sample
from ..results import Cell, Outcome, Table
from ..tasks import TOP_K_TOP_P, Task
from ..timing import MAX_CALLS, Call, host_time


def table() -> Table:
    return Table(
        "Host time",
        "Wall-clock time to issue a call on 8 rows of float16, with top-k 50, top-p 0.9 and no "
        "`out=`. The rows with a new value each call have V = 1,024. The yardstick is "
        "`torch.argmax`.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    import cupy

    logits = Source(dtype=torch.float16).logits(8)

    def beside_argmax(name: str, library: str, ours: Outcome, target: float) -> Cell:
        argmax = measure(lambda n: torch.argmax(logits[n % len(logits)], 1), clock=host_time)
        return Cell(name, library, ours, argmax, target)

    for library, convert in {"CuPy": cupy.from_dlpack, "torch": torch.as_tensor}.items():
        for name, job, timer in [
            ("Decoder.step", DECODER, time_decoder),
            ("sample", TOP_K_TOP_P, time_sample),
        ]:
            task = Task(job, logits, convert)
            yield beside_argmax(name, library, timer(task, DrawCheck(task), host_time), 2.5)
        for name, call in _changing_calls(convert).items():
            yield beside_argmax(name, library, measure(call, clock=host_time), 5)


def _changing_calls(convert: Callable[[Tensor], Any]) -> dict[str, Call]:
    """Functions that pass `sample` different arguments on every call."""
    rows = Source(vocab=1024, dtype=torch.float16).logits(MAX_CALLS)[0]
    batches = [convert(rows[:size]) for size in range(1, MAX_CALLS + 1)]
    sizes, numbers = itertools.cycle(batches), itertools.count()
    options = {"top_k": 50, "top_p": 0.9, "seed": 1}
    return {
        "sample, a new batch size each call": lambda n: cupydecode.sample(
            next(sizes), step=n, **options
        ),
        "sample, a new temperature each call": lambda n: cupydecode.sample(
            batches[7], temperature=0.5 + next(numbers) / 1e4, step=n, **options
        ),
    }
