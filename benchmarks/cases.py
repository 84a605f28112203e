"""Check a call of cupydecode against NumPy, and compare its time with one read of the logits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cupydecode

from .checks import require
from .floor import time_floor
from .inputs import PROMPT_LENGTH, Source, sparse_mask, zipf_ids
from .measure import catch_errors, measure
from .ours import stepper
from .results import Cell, Outcome
from .timing import MAX_CALLS, Call

BATCHES = (1, 64, 1024)
_CHECKED_ROWS = 2

# A caller builds the function to be timed, which returns tokens or probabilities.
Caller = Callable[["Case", "Inputs"], Call]


class Case(NamedTuple):
    name: str
    caller: Caller
    options: dict[str, Any]  # the keyword arguments of the call, or of SamplingParams
    source: Source = Source()
    allowed: int = 0  # how many tokens a bitmask lets through; 0 for no mask
    prompt_length: int = PROMPT_LENGTH


class Inputs(NamedTuple):
    logits: list[Tensor]
    bitmask: Tensor | None
    prompts: Tensor

    def at(self, number: int) -> Tensor:
        return self.logits[number % len(self.logits)]

    def first_rows_on_host(self) -> Inputs:
        logits, bitmask, prompts = (
            None if each is None else each[:_CHECKED_ROWS].cpu() for each in (self.at(0), *self[1:])
        )
        return Inputs([logits], bitmask, prompts)


def sample(case: Case, inputs: Inputs) -> Call:
    seeds = torch.arange(len(inputs.prompts), device=inputs.prompts.device)
    options = case.options | {"seed": seeds, "bitmask": inputs.bitmask}
    return lambda n: cupydecode.sample(inputs.at(n), step=n, **options).tokens


def probabilities(case: Case, inputs: Inputs) -> Call:
    return lambda n: cupydecode.probabilities(inputs.at(n), bitmask=inputs.bitmask, **case.options)


def step(case: Case, inputs: Inputs) -> Call:
    """Besides a request's fields, the options may set `top_logprobs`, or `slots` to pass slots."""
    (batch, vocab), options = inputs.at(0).shape, dict(case.options)
    settings = {"top_logprobs": options.pop("top_logprobs", 0)}
    if "stop_strings" in options:
        settings["token_bytes"] = [b" %x" % token for token in range(vocab)]
    decoder = cupydecode.Decoder(
        batch,
        vocab_size=vocab,
        max_length=case.prompt_length + MAX_CALLS,
        like=inputs.at(0),
        **settings,
    )
    slots = torch.arange(batch).to(inputs.prompts.device) if options.pop("slots", False) else None
    return stepper(
        decoder,
        inputs.prompts,
        cupydecode.SamplingParams(**options),
        lambda n: decoder.step(inputs.at(n), bitmask=inputs.bitmask, slots=slots),
    )


@catch_errors
def time_case(case: Case, logits: list[Tensor]) -> Outcome:
    batch, vocab = logits[0].shape
    bitmask = sparse_mask(batch, vocab, case.allowed)[0] if case.allowed else None
    inputs = Inputs(logits, bitmask, zipf_ids(batch, case.prompt_length, vocab))
    expected = case.caller(case, inputs.first_rows_on_host())(0)

    def check(output: Tensor) -> None:
        got = output[:_CHECKED_ROWS].cpu()
        same = torch.allclose(got, expected, 1e-4) if got.ndim > 1 else torch.equal(got, expected)
        require(same, "the first rows differ from NumPy's")

    call = case.caller(case, inputs)
    outcome = measure(call, check)
    require(not getattr(call, "finished", list)(), "a request ended while it was being timed")
    return outcome


def cells(cases: Iterable[Case], targets: Iterable[float]) -> Iterator[Cell]:
    """`targets` has the longest time allowed at each batch size, as a multiple of the floor."""
    floors = {batch: time_floor(Source().logits(batch)) for batch in BATCHES}
    for case in cases:
        for batch, target in zip(BATCHES, targets, strict=True):
            ours = time_case(case, case.source.logits(batch))
            yield Cell(case.name, f"B={batch}", ours, floors[batch], target)
