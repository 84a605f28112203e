"""Time cupydecode's `sample` and `Decoder.step` on a sampling task."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

import cupydecode

from .checks import DrawCheck, require
from .inputs import PROMPT_LENGTH
from .measure import catch_errors, measure
from .results import Outcome
from .tasks import TOP_K_TOP_P, Drawn, Task
from .timing import MAX_CALLS, Call, device_time

DECODER = dataclasses.replace(
    TOP_K_TOP_P,
    name="Decoder.step",
    logprobs=True,
    prompt_length=PROMPT_LENGTH,
    repetition_penalty=1.1,
)
DECODER_NOTE = (
    "Decoder.step has top-k 50, top-p 0.9, repetition and frequency penalties and a raw logprob."
)


@catch_errors
def time_sample(
    task: Task, check: DrawCheck, clock: Callable[[Call], Outcome] = device_time
) -> Outcome:
    options = task.filters._asdict() | {
        "seed": task.convert(torch.arange(task.batch, device=task.prompts.device)),
        "bitmask": task.bitmask,
        "logprobs": "raw" if task.job.logprobs else None,
        "top_logprobs": task.job.top_logprobs,
    }
    return measure(lambda n: cupydecode.sample(task.own_logits(n), step=n, **options), check, clock)


def stepper(decoder: Any, prompts: torch.Tensor, params: Any, step: Call) -> Call:
    """Start a request in each slot, and return `step` with a `restart()` that does so again."""
    ids = prompts.cpu().numpy()

    def restart() -> None:
        for slot, prompt in enumerate(ids):
            decoder.start(slot, prompt, dataclasses.replace(params, seed=slot))

    step.restart, step.finished = restart, decoder.finished
    restart()
    return step


@catch_errors
def time_decoder(
    task: Task, check: DrawCheck, clock: Callable[[Call], Outcome] = device_time
) -> Outcome:
    decoder = cupydecode.Decoder(
        task.batch,
        vocab_size=task.vocab,
        max_length=task.job.prompt_length + MAX_CALLS,
        like=task.own_logits(0),
    )
    params = cupydecode.SamplingParams(
        **task.filters._asdict(),
        repetition_penalty=task.job.repetition_penalty,
        frequency_penalty=0.1,
        logprobs="raw",
    )
    call = stepper(decoder, task.prompts, params, lambda n: decoder.step(task.own_logits(n)))

    def check_step(tokens: Any) -> None:
        check(Drawn(tokens, torch.from_dlpack(decoder.state.logprobs)[:, 0]))

    outcome = measure(call, check_step, clock)
    require(not decoder.finished(), "a request ended while it was being timed")
    return outcome
