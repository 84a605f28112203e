"""Other shapes, dtypes and filters, compared with the fastest other library."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..checks import DrawCheck
from ..inputs import VOCAB, Source
from ..ours import time_sample
from ..peers import time_peers
from ..results import Cell, Table
from ..tasks import GREEDY, TOP_K_TOP_P, TOP_P, Filters, Job, Task

BATCHES = (1, 64, 1024)

_SOURCES = {
    **{f"V={vocab:,}": Source(vocab=vocab) for vocab in (1024, 32_000, 50_257, 151_936, 262_144)},
    "float16": Source(dtype=torch.float16),
    "float32": Source(dtype=torch.float32),
    "all equal": Source("all equal"),
}
_MIXED = (
    Filters(0.7, top_k=50, top_p=0.9),
    Filters(top_k=1),
    Filters(1.2),
    Filters(top_p=0.95),
    Filters(0.8, top_k=1000),
)
_SETTINGS = (
    Job("temperature 1.5, top-p 0.99", (Filters(1.5, top_p=0.99),)),
    Job("top-k 1,000, no top-p", (Filters(top_k=1000),)),
    Job("top-k 20,000, no top-p", (Filters(top_k=20_000),)),
    Job("min-p 0.05", (Filters(min_p=0.05),)),
    replace(
        TOP_K_TOP_P, name=f"20 raw top logprobs: {TOP_K_TOP_P.name}", logprobs=True, top_logprobs=20
    ),
    *(
        replace(job, name=f"10 tokens allowed: {job.name}", allowed=10)
        for job in (TOP_K_TOP_P, TOP_P)
    ),
    Job("mixed settings", _MIXED),
)


def table() -> Table:
    return Table(
        "Other shapes and filters",
        f"Recorded bfloat16 logits and V = {VOCAB:,}, unless the row says otherwise. Each row "
        "names all of its filters. With mixed settings, a batch's rows cycle through five sets.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    cases = [
        (source, replace(job, name=f"{label}: {job.name}"))
        for label, source in _SOURCES.items()
        for job in (GREEDY, TOP_K_TOP_P, TOP_P)
    ]
    for source, job in cases + [(Source(), job) for job in _SETTINGS]:
        for batch in BATCHES:
            task = Task(job, source.logits(batch))
            check = DrawCheck(task)
            ours = time_sample(task, check)
            yield Cell(job.name, f"B={batch}", ours, peers=time_peers(task, check) if peers else {})
