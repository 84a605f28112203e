"""`score` and its gradient, compared with one read of the logits."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import cupydecode

from ..checks import require
from ..floor import time_floor
from ..inputs import DEVICE, VOCAB, Source, recorded, resized
from ..measure import measure
from ..peers.scorers import Scorer, scorers
from ..results import Cell, Outcome, Table


class Job(NamedTuple):
    name: str
    target: float
    entropy: bool = False
    top: int = 0
    likely: bool = True
    backward: bool = False


_LOGPROB = Job("logprob", 1.15)
_JOBS = (
    _LOGPROB,
    Job("with entropy", 1.35, entropy=True),
    Job("with rank and top 5, likely tokens", 2, top=5),
    Job("with rank and top 5, random tokens", 2, top=5, likely=False),
    Job("forward and backward, with entropy", 1.15, entropy=True, backward=True),
)
_CHECKED_ROWS = 32


def table() -> Table:
    return Table(
        "Scoring",
        f"V = {VOCAB:,}, bfloat16, recorded logits. The yardstick is the floor, plus a copy of the "
        "logits for the backward pass. Up to 64 rows, it is `sample` with a temperature.",
        every_peer=True,
    )


def cells(peers: bool) -> Iterator[Cell]:
    for rows in (1, 8, 64):
        inputs = Source().logits(rows)
        ours = _time(_LOGPROB, inputs, functools.partial(_ours, _LOGPROB))
        yield Cell(_LOGPROB.name, f"{rows} rows", ours, _time_sample(inputs), 1)
    for rows in (1024, 8192):
        # One input is too large for any cache. Liger needs a spare row in memory after it.
        logits = resized(recorded(), VOCAB).repeat(rows // 32 + 1, 1)[:rows]
        floor = time_floor([logits])
        for job in _JOBS:
            ours = _time(job, [logits], functools.partial(_ours, job))
            others = scorers(job.entropy, job.top) if peers else {}
            times = {name: {name: _time(job, [logits], each)} for name, each in others.items()}
            yardstick = _plus_a_copy(floor, logits) if job.backward else floor
            yield Cell(job.name, f"{rows} rows", ours, yardstick, job.target, times)


def _ours(job: Job, logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    asked = {"entropy": job.entropy, "ranks": bool(job.top), "top_logprobs": job.top}
    result = cupydecode.score(logits, tokens, **asked)
    return result.logprobs, result.entropy


def _time(job: Job, inputs: list[Tensor], scorer: Scorer) -> Outcome:
    rows = len(inputs[0])
    if job.likely:
        tokens = [cupydecode.sample(each, seed=0).tokens for each in inputs]
    else:
        tokens = list(torch.randint(VOCAB, (len(inputs), rows), device=DEVICE))
    weights = torch.ones(2, rows, device=DEVICE).unbind()

    def call(number: int) -> Tensor:
        logits, ids = inputs[number % len(inputs)], tokens[number % len(inputs)]
        if not job.backward:
            return scorer(logits, ids)[0]
        logits = logits.detach().requires_grad_()
        return torch.autograd.grad(scorer(logits, ids), logits, weights)[0]

    def check(got: Tensor) -> None:
        exact = inputs[0][-_CHECKED_ROWS:].double().requires_grad_()
        logs = exact.log_softmax(1)
        expected = logs.gather(1, tokens[0][-_CHECKED_ROWS:, None])[:, 0]
        if job.backward:
            (expected,) = torch.autograd.grad(expected.sum() - (logs.exp() * logs).sum(), exact)
        close = torch.allclose(got[-_CHECKED_ROWS:].double(), expected, rtol=1e-2, atol=1e-3)
        require(close, "the result differs from float64's")

    return measure(call, check)


def _time_sample(inputs: list[Tensor]) -> Outcome:
    step = torch.zeros((), dtype=torch.int64, device=DEVICE)
    return measure(
        lambda n: cupydecode.sample(inputs[n % len(inputs)], temperature=0.8, seed=n, step=step)
    )


def _plus_a_copy(floor: Outcome, logits: Tensor) -> Outcome:
    out = torch.empty_like(logits)
    copy = measure(lambda _: out.copy_(logits))
    if error := floor.error or copy.error:
        return Outcome(error=error)
    return Outcome(floor.micros + copy.micros, back_to_back=floor.back_to_back + copy.back_to_back)
