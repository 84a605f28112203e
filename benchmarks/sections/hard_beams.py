"""The widest beam search on the inputs that take longest, compared with ordinary inputs."""

from __future__ import annotations

from collections.abc import Iterator

from ..inputs import VOCAB, Source
from ..results import Cell, Table
from .beams import noisy_logits, time_search

_WIDTH = 1024


def table() -> Table:
    return Table(
        "Hard beam searches",
        f"One request of {_WIDTH:,} beams. The yardstick is its step on recorded logits plus "
        "noise. Likely end ids are as likely as each row's best token.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    for vocab in (8192, VOCAB):
        column, logits = f"V={vocab:,}", noisy_logits(_WIDTH, vocab)
        plain = time_search(logits, _WIDTH, {})
        for count in (4, 64):
            ends = list(range(100, vocab, vocab // 64))[:count]
            for rows in logits:
                rows[:, ends] = rows.amax(1, keepdim=True)
            # A high length penalty keeps the search from stopping early.
            options = {"end_ids": ends, "early_stopping": "never", "length_penalty": 10.0}
            yield Cell(
                f"{count} likely end ids", column, time_search(logits, _WIDTH, options), plain, 3
            )
        for kind in ("all equal", "two values"):
            tied = Source(kind, vocab).logits(_WIDTH)
            yield Cell(kind, column, time_search(tied, _WIDTH, {}), plain, 3)
