"""A whole beam search step, compared with only the selection of candidates in torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import cupydecode

from ..checks import BeamCheck, require
from ..inputs import PROMPT_LENGTH, VOCAB, Source, zipf_ids
from ..measure import catch_errors, measure
from ..results import Cell, Outcome, Table
from ..timing import MAX_CALLS

_WARM_STEPS = 6  # After this many steps, every beam is live and their scores differ.
_PENALTIES = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3}

# Each case has the requests, the beam width, the vocabulary, the parameters and a target speed-up.
CASES = (
    (1, 4, VOCAB, {}, 8),
    (32, 4, VOCAB, {}, 10),
    (32, 4, VOCAB, _PENALTIES, None),
    (1, 64, VOCAB, {}, None),
    (1, 8, 8192, {}, None),
    (1, 64, 8192, {}, None),
    (1, 512, 8192, {}, 4),
    (1, 1024, 8192, {}, None),
)


def table() -> Table:
    return Table(
        "Beam search",
        "Requests x beams, on recorded bfloat16 logits plus noise, with every beam live. The "
        "yardstick is `log_softmax` + add + `topk` in torch. Penalties are repetition and 3-gram "
        f"blocking, over a {PROMPT_LENGTH}-token prompt and a few hundred generated tokens.",
        as_speedup=True,
    )


def cells(peers: bool) -> Iterator[Cell]:
    for requests, width, vocab, options, speedup in CASES:
        logits = noisy_logits(requests * width, vocab)
        yield Cell(
            f"{requests} x {width}, V={vocab:,}" + (", penalties" if options else ""),
            "step",
            time_search(logits, width, options),
            _time_torch(logits, width),
            speedup and 1 / speedup,
        )


def noisy_logits(rows: int, vocab: int) -> list[Tensor]:
    """Without noise, the beams of a wide search would share a few recorded rows, and tie."""
    return [each + 0.25 * torch.randn_like(each) for each in Source(vocab=vocab).logits(rows)]


@catch_errors
def time_search(logits: list[Tensor], width: int, options: dict[str, Any]) -> Outcome:
    rows, vocab = logits[0].shape
    search = cupydecode.BeamSearch(
        rows // width,
        beam_width=width,
        vocab_size=vocab,
        max_length=PROMPT_LENGTH + MAX_CALLS,
        like=logits[0],
    )
    # The default end id is too unlikely to end a search.
    params = cupydecode.BeamParams(**{"end_ids": vocab - 1} | options)
    prompts = zipf_ids(rows // width, PROMPT_LENGTH, vocab)
    for slot, prompt in enumerate(prompts.cpu().numpy()):
        search.start(slot, prompt, params)

    def step(number: int) -> tuple[Tensor, Tensor]:
        return search.step(logits[number % len(logits)])

    check = BeamCheck(prompts, width, params)
    for number in range(_WARM_STEPS):
        check(logits[number % len(logits)], *step(number))
    outcome = measure(step)
    require(not search.finished(), "a search ended while it was being timed")
    return outcome


def _time_torch(logits: list[Tensor], width: int) -> Outcome:
    rows = len(logits[0])
    sums = -torch.rand(rows, 1, device=logits[0].device)

    def select(number: int) -> Any:
        logs = logits[number % len(logits)].log_softmax(1, dtype=torch.float32)
        return (logs + sums).view(rows // width, -1).topk(2 * width)

    return measure(select)
