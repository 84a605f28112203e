"""A step on the small vocabularies of speech models, which have a row for each codebook."""

from __future__ import annotations

from collections.abc import Iterator

from ..cases import Case, step, time_case
from ..inputs import Source
from ..results import Cell, Table

BATCHES = (9, 72, 256)
_SETTINGS = {
    "no filter": {},
    "top-k 45": {"top_k": 45},
    "top-k 45, a window": {"top_k": 45, "repetition_penalty": 1.1, "penalty_window": 20},
}


def table() -> Table:
    return Table(
        "Small vocabularies",
        "Decoder.step on Gaussian bfloat16 logits. The window is a repetition penalty of 1.1 on "
        "the last 20 ids.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    for vocab in (1028, 2051, 4096):
        for name, options in _SETTINGS.items():
            for batch in BATCHES:
                logits = Source("Gaussian", vocab=vocab).logits(batch)
                ours = time_case(Case(name, step, options), logits)
                yield Cell(f"V={vocab:,}: {name}", f"B={batch}", ours)
