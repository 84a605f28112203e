"""Checks of outputs. They accept any way of breaking ties, and rounding to bfloat16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .tasks import Filters, Task

_SLACK = 0.005  # a little over one rounding to bfloat16
_PENALTY_ROUNDING = 1e-5  # torch multiplies by a reciprocal, which can make equal scores differ.


class WrongOutput(Exception):
    pass


def require(holds: Any, problem: str) -> None:
    if not holds:
        raise WrongOutput(problem)


def require_close(got: Tensor, expected: Tensor, name: str) -> None:
    require(torch.allclose(got, expected, rtol=1e-4, atol=1e-3), f"{name} differ from torch's")


def require_ids(ids: Tensor, count: int, limit: int, name: str) -> None:
    """Call this before any gather, in which a bad index would corrupt the CUDA context."""
    require(ids.shape == (count,), f"{name} have shape {list(ids.shape)}")
    require(((ids >= 0) & (ids < limit)).all(), f"{name} are out of range")


def penalized(scores: Tensor, history: Tensor, penalty: float) -> Tensor:
    seen = scores.gather(1, history)
    return scores.scatter(1, history, torch.where(seen > 0, seen / penalty, seen * penalty))


def lowest_kept(scores: Tensor, filters: Filters) -> Tensor:
    """The lowest score that the per-row `filters` keep in each row, as `[B, 1]`."""
    temperature, top_k, top_p, min_p = (each[:, None] for each in filters)
    ranked = scores.sort(descending=True).values
    kth = ranked.gather(1, torch.where(temperature == 0, 0, top_k.long() - 1))
    kept = (ranked >= kth) & (ranked > -torch.inf)
    weights = ((ranked - ranked[:, :1]) / temperature.clamp(min=1e-6)).exp() * kept
    mass = weights.cumsum(1)
    kept &= mass - weights < (top_p + _SLACK) * mass[:, -1:]
    kept &= weights >= min_p * (1 - _SLACK)
    return ranked.gather(1, kept.sum(1, keepdim=True) - 1)


class DrawCheck:
    """Checks the draws from a task's first input. It sorts the logits once for all libraries."""

    def __init__(self, task: Task) -> None:
        self._task = task
        scores = task.masked(task.logits(0)).float()
        scores = penalized(scores, task.prompts, task.job.repetition_penalty)
        self._kept = scores >= lowest_kept(scores, task.row_filters) - _PENALTY_ROUNDING

    def __call__(self, drawn: Any) -> None:
        task, job = self._task, self._task.job
        tokens = torch.from_dlpack(drawn.tokens).long()
        require_ids(tokens, task.batch, task.vocab, "tokens")
        require(self._kept.gather(1, tokens[:, None]).all(), "a token is outside the kept set")
        if job.logprobs:
            logs = task.logits(0).log_softmax(1, dtype=torch.float32)
            require_close(drawn.logprobs, logs.gather(1, tokens[:, None])[:, 0], "logprobs")
            if job.top_logprobs:
                best = logs.topk(job.top_logprobs).values
                require_close(drawn.top_logprobs, best, "top logprobs")


class BeamCheck:
    """Follows a search from its start, and compares each step with torch's top-k."""

    def __init__(self, prompts: Tensor, width: int, params: Any) -> None:
        self._params = params
        self._history = prompts.repeat_interleave(width, dim=0)
        self._sums = torch.full((len(prompts), width), -torch.inf, device=prompts.device)
        self._sums[:, 0] = 0

    def __call__(self, logits: Tensor, tokens: Tensor, parents: Tensor) -> None:
        (requests, width), (rows, vocab) = self._sums.shape, logits.shape
        require_ids(tokens, rows, vocab, "tokens")
        require_ids(parents, rows, rows, "parents")
        owners = torch.arange(rows, device=parents.device) // width
        require((parents // width == owners).all(), "a parent belongs to another request")
        require(len((parents * vocab + tokens).unique()) == rows, "two beams are the same")
        sums = self._logprobs(logits) + self._sums.view(rows, 1)
        self._sums = sums[parents, tokens].view(requests, width)
        require_close(self._sums, sums.view(requests, -1).topk(width).values, "beam scores")
        self._history = torch.cat([self._history[parents], tokens[:, None]], dim=1)

    def _logprobs(self, logits: Tensor) -> Tensor:
        history, params = self._history, self._params
        logs = logits.log_softmax(1, dtype=torch.float32)
        logs = penalized(logs, history, params.repetition_penalty)
        if size := params.no_repeat_ngram_size:
            grams = history.unfold(1, size, 1)
            repeats = (grams[..., :-1] == grams[:, -1:, 1:]).all(2)
            logs.scatter_add_(1, grams[..., -1], torch.where(repeats, -torch.inf, 0.0))
        logs[:, list(params.end_ids)] = -torch.inf  # An end id never continues a live beam.
        return logs
