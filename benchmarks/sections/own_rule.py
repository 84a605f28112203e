"""`Decoder.edit`, and a step with given tokens, compared with a float32 copy of the logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

import cupydecode

from ..cases import BATCHES, Case, Inputs, time_case
from ..inputs import PROMPT_LENGTH, VOCAB, Source
from ..measure import measure
from ..ours import stepper
from ..results import Cell, Table
from ..timing import MAX_CALLS, Call

_PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}


def _calling(method: str, case: Case, inputs: Inputs, **arguments: Any) -> Call:
    (batch, vocab), length = inputs.at(0).shape, case.prompt_length + MAX_CALLS
    decoder = cupydecode.Decoder(batch, vocab_size=vocab, max_length=length, like=inputs.at(0))
    call = getattr(decoder, method)
    params = cupydecode.SamplingParams(**case.options)
    return stepper(decoder, inputs.prompts, params, lambda n: call(inputs.at(n), **arguments))


def edit(case: Case, inputs: Inputs) -> Call:
    return _calling("edit", case, inputs, bitmask=inputs.bitmask)


def step_with_tokens(case: Case, inputs: Inputs) -> Call:
    return _calling("step", case, inputs, tokens=inputs.prompts[:, 0])


_CASES = (
    Case("edit", edit, _PENALTIES),
    Case("edit, half allowed", edit, _PENALTIES, allowed=VOCAB // 2),
    Case("edit, 4k prompt, DRY", edit, _PENALTIES | {"dry_multiplier": 0.8}, prompt_length=4096),
    Case("edit, V=50,257", edit, _PENALTIES, Source(vocab=50_257)),
    Case("edit, float32", edit, _PENALTIES, Source(dtype=torch.float32)),
    Case("step with tokens", step_with_tokens, _PENALTIES),
)


def table() -> Table:
    return Table(
        "A rule of your own",
        f"V = {VOCAB:,}, recorded bfloat16 logits and prompts of {PROMPT_LENGTH} tokens, unless "
        "the row says otherwise. Every request has repetition and frequency penalties. The "
        "yardstick is torch's float32 copy of the logits.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    for case in _CASES:
        for batch in BATCHES:
            logits = case.source.logits(batch)
            copy = measure(lambda n, of=logits: of[n % len(of)].to(torch.float32, copy=True))
            target = 1.5 if batch >= 64 else None
            yield Cell(case.name, f"B={batch}", time_case(case, logits), copy, target)
