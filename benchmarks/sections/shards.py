"""One rank's own work in `cupydecode.distributed`, and the bytes that it receives."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import cupydecode
from cupydecode import distributed

from ..checks import require
from ..inputs import DEVICE, VOCAB, Source
from ..measure import measure
from ..results import Cell, Table

_RANKS = 8
_SAMPLING = {
    "greedy": {"temperature": 0},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"top_p": 0.9},
}


class Recording:
    """Stands in for torch.distributed: each collective is one copy of what the ranks would send."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        """`function(rank)` makes the distributed call as that rank would."""
        self._function = function
        # Collectives are numbered within a call. `_inputs` is keyed by that number and the rank.
        self._inputs: dict[tuple[int, int], Tensor] = {}
        self._outputs: dict[int, Tensor] = {}
        self._recorded, self._rank, self._collective, self.received = False, 0, 0, 0
        # Every rank runs twice, since a second collective's input needs the first one's output.
        for rank in [*range(_RANKS), *range(_RANKS), 0]:
            self.call(rank)
        self._recorded = True

    def call(self, rank: int = 0) -> Any:
        self._rank = rank
        self._collective = self.received = 0
        with mock.patch.multiple(
            torch.distributed,
            get_rank=lambda _: rank,
            get_world_size=lambda _: _RANKS,
            all_gather_into_tensor=lambda out, mine, _: self._exchange(out, mine),
            all_to_all_single=lambda out, mine, _, sent, __: self._exchange(out, mine, sent),
        ):
            return self._function(rank)

    def _exchange(self, out: Tensor, mine: Tensor, sent: list[int] | None = None) -> None:
        self._collective += 1
        self.received += out.nbytes // _RANKS * (_RANKS - 1)
        if not self._recorded:
            self._inputs[self._collective, self._rank] = mine.clone()
            parts = [self._inputs.get((self._collective, rank), mine) for rank in range(_RANKS)]
            self._outputs[self._collective] = torch.cat(
                [p.split(sent)[self._rank] if sent else p for p in parts]
            )
        out.copy_(self._outputs[self._collective])


def table() -> Table:
    return Table(
        "Shards",
        f"Rank 0 of {_RANKS}, V = {VOCAB:,}, bfloat16, recorded logits, with one local copy for "
        "each collective. The yardstick is the plain call on whole rows. Each job has its own "
        "line, which names the bytes that the rank receives.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    step = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for batch in (1, 64, 1024):
        logits = Source().logits(batch)[0]
        tokens = logits.argmax(1)
        yield _cell("score", logits, "score", "logprobs", {"tokens": tokens})
        for name, filters in _SAMPLING.items():
            yield _cell(name, logits, "sample", "tokens", filters | {"seed": 0, "step": step})


def _cell(name: str, logits: Tensor, call: str, field: str, options: dict[str, Any]) -> Cell:
    shards = [each.contiguous() for each in logits.chunk(_RANKS, 1)]
    recording = Recording(lambda rank: getattr(distributed, call)(shards[rank], **options))

    def plain(_: int) -> Any:
        return getattr(cupydecode, call)(logits, **options)

    def check(result: Any) -> None:
        got, expected = (getattr(each, field).double() for each in (result, plain(0)))
        require(torch.allclose(got, expected, rtol=0, atol=1e-5), "it differs from the plain call")

    ours = measure(lambda _: recording.call(), check)
    return Cell(
        f"B={len(logits)}, {name}: {recording.received:,} bytes", "call", ours, measure(plain)
    )
