"""The floor: the time that floor.cu takes to read bfloat16 logits once."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .measure import measure
from .results import Outcome


def time_floor(logits: list[Tensor]) -> Outcome:
    batch, vocab = logits[0].shape
    out = torch.empty(batch, device=logits[0].device)
    grid = max(1, min(vocab // 16384, 264 // batch)), batch

    def call(number: int) -> None:
        rows = logits[number % len(logits)]
        args = np.uint64(rows.data_ptr()), np.int32(vocab // 8), np.uint64(out.data_ptr())
        _kernel()(grid, (512,), args)

    return measure(call)


@functools.cache
def _kernel() -> Any:
    import cupy

    return cupy.RawKernel(Path(__file__).with_name("floor.cu").read_text(), "read_sumexp")
