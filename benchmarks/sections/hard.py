"""The logits and filters that take longest, compared with one read of the logits."""

from __future__ import annotations

from collections.abc import Iterator

from .. import cases
from ..cases import Case, sample
from ..inputs import SYNTHETIC, VOCAB, Source
from ..results import Cell, Table

FILTERS = {
    "top-k 128": {"top_k": 128},
    "top-p 0.0001": {"top_p": 1e-4},
    "top-p 0.3": {"top_p": 0.3},
    "temperature 1.5, top-p 0.99": {"temperature": 1.5, "top_p": 0.99},
    "top-k 20,000, top-p 0.9": {"top_k": 20_000, "top_p": 0.9},
    "top-k 100,000, top-p 0.99": {"top_k": 100_000, "top_p": 0.99},
}
_LOGPROBS = {"logprobs": "filtered", "top_logprobs": 20}


def table() -> Table:
    return Table(
        "Hard inputs",
        f"`sample` with filtered logprobs and the best 20 tokens. V = {VOCAB:,}, bfloat16. The "
        "yardstick is the floor.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    every = [
        Case(f"{kind}: {name}", sample, filters | _LOGPROBS, Source(kind))
        for kind in ("recorded", *SYNTHETIC)
        for name, filters in FILTERS.items()
    ]
    yield from cases.cells(every, (40, 25, 12))
