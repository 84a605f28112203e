"""Plain torch, doing no more than the filters need."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..tasks import Filters, Task
from . import Route


def routes(task: Task) -> dict[str, Route]:
    filters = task.filters
    if task.job.mixed:
        return {"sort": functools.partial(_by_row, filters)}
    if filters.temperature == 0:
        return {"argmax": lambda logits: logits.argmax(1)}
    if filters.top_k or filters.top_p < 1:
        return {"topk" if filters.top_k else "sort": functools.partial(_ranked, filters)}
    return {"softmax": functools.partial(_unranked, filters)}


def _unranked(filters: Filters, logits: Tensor) -> Tensor:
    probs = _softmax(logits, filters.temperature)
    if filters.min_p:
        probs *= probs >= filters.min_p * probs.amax(1, keepdim=True)
    return _multinomial(probs)


def _ranked(filters: Filters, logits: Tensor) -> Tensor:
    if filters.top_k:
        values, ids = logits.topk(filters.top_k, sorted=filters.top_p < 1)
    else:
        values, ids = logits.sort(descending=True)
    probs = _softmax(values, filters.temperature)
    if filters.top_p < 1:
        probs = _nucleus(probs, filters.top_p)
    return ids.gather(1, _multinomial(probs)[:, None])[:, 0]


def _by_row(filters: Filters, logits: Tensor) -> Tensor:
    values, ids = logits.sort(descending=True)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    values = values.masked_fill(ranks >= filters.top_k[:, None], -torch.inf)
    probs = _nucleus((values / filters.temperature[:, None]).softmax(1), filters.top_p[:, None])
    return ids.gather(1, _multinomial(probs)[:, None])[:, 0]


def _softmax(logits: Tensor, temperature: float) -> Tensor:
    scaled = logits if temperature == 1 else logits.float() / temperature
    return scaled.softmax(1, dtype=torch.float32)


def _nucleus(probs: Tensor, top_p: float | Tensor) -> Tensor:
    return probs.masked_fill(probs.cumsum(1) - probs >= top_p, 0)


def _multinomial(weights: Tensor) -> Tensor:
    """torch.multinomial's algorithm, without the passes that validate its input."""
    return weights.div_(torch.empty_like(weights).exponential_()).argmax(1)
