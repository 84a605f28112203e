"""What an eager loop pays on the CPU for each call."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..checks import DrawCheck
from ..inputs import Source
from ..measure import measure
from ..ours import DECODER, time_decoder, time_sample
from ..results import Cell, Table
from ..tasks import TOP_K_TOP_P, Task
from ..timing import host_time


def table() -> Table:
    return Table(
        "Host time",
        "Wall-clock time to issue a call on 8 rows of float16, without `out=`. The yardstick is "
        "`torch.argmax`.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    import cupy

    logits = Source(dtype=torch.float16).logits(8)
    for library, convert in {"CuPy": cupy.from_dlpack, "torch": torch.as_tensor}.items():
        for name, job, timer, target in [
            ("Decoder.step", DECODER, time_decoder, 2.5),
            ("sample", TOP_K_TOP_P, time_sample, 4),
        ]:
            task = Task(job, logits, convert)
            ours = timer(task, DrawCheck(task), host_time)
            argmax = measure(lambda n, task=task: torch.argmax(task.logits(n), 1), clock=host_time)
            yield Cell(name, library, ours, argmax, target)
