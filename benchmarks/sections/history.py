"""Penalties should cost little more after a long history than after a short one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..checks import DrawCheck
from ..inputs import Source
from ..ours import DECODER, DECODER_NOTE, time_decoder
from ..results import Cell, Outcome, Table
from ..tasks import Task

BATCHES = (1, 64)
_SHORT, _LONG = 512, 32_768


def table() -> Table:
    return Table("History", f"{DECODER_NOTE} The yardstick is the step after the short prompt.")


def cells(peers: bool) -> Iterator[Cell]:
    for batch in BATCHES:
        short = _time(batch, _SHORT)
        yield Cell(f"{_SHORT} tokens", f"B={batch}", short)
        yield Cell(f"{_LONG:,} tokens", f"B={batch}", _time(batch, _LONG), short, target=3)


def _time(batch: int, length: int) -> Outcome:
    task = Task(replace(DECODER, prompt_length=length), Source().logits(batch))
    return time_decoder(task, DrawCheck(task))
