"""The common sampling jobs, compared with one read of the logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ..checks import DrawCheck
from ..floor import time_floor
from ..inputs import PROMPT_LENGTH, VOCAB, Source
from ..ours import DECODER, DECODER_NOTE, time_decoder, time_sample
from ..peers import COMPILING, LIBRARIES, time_peers
from ..results import Cell, Table
from ..tasks import GREEDY, TOP_K_TOP_P, TOP_P, Filters, Job, Task

BATCHES = (1, 8, 64, 256, 1024)

# A target is the longest back-to-back time allowed at a batch size, as a multiple of the floor.
_TARGETS = {
    Source(): {
        GREEDY: (1.2, 1.15, 1.3, 1.15, 1.1),
        Job("temperature 0.8", (Filters(temperature=0.8),)): (1.55, 1.6, 1.6, 1.3, 1.2),
        TOP_K_TOP_P: (2.5, 2.5, 2.0, 1.35, 1.3),
        TOP_P: (3.0, 3.0, 2.5, 1.7, 1.5),
        DECODER: (3.5, 3.5, 2.3, 1.7, 1.3),
    },
    Source("Gaussian"): {
        dataclasses.replace(job, name=f"Gaussian: {job.name}"): (None,) * len(BATCHES)
        for job in (TOP_K_TOP_P, TOP_P)
    },
}


def table() -> Table:
    return Table(
        "Sampling",
        f"V = {VOCAB:,}, bfloat16, recorded or standard Gaussian logits. The yardstick is the "
        f"floor, one read of the logits. {DECODER_NOTE} Its prompts have {PROMPT_LENGTH} tokens; "
        "transformers applies no frequency penalty and keeps no history.",
        every_peer=True,
    )


def cells(peers: bool) -> Iterator[Cell]:
    for source, jobs in _TARGETS.items():
        for column, batch in enumerate(BATCHES):
            logits = source.logits(batch)
            floor = time_floor(logits)
            for job, targets in jobs.items():
                task = Task(job, logits)
                check = DrawCheck(task)
                if job is DECODER:
                    ours, libraries = time_decoder(task, check), ("transformers",)
                else:
                    ours, libraries = time_sample(task, check), LIBRARIES + COMPILING
                others = time_peers(task, check, libraries) if peers else {}
                yield Cell(job.name, f"B={batch}", ours, floor, targets[column], others)
