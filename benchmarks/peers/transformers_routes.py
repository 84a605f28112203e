"""What `generate` does with the logits: float32, its processors, then multinomial."""

from __future__ import annotations

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ..tasks import Filters, Task
from . import Route


def routes(task: Task) -> dict[str, Route]:
    groups = [_route(task, filters) for filters in task.job.settings[: task.batch]]

    def by_group(logits: Tensor) -> Tensor:
        """A processor has one value for all rows, so the rows of each setting run separately."""
        tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
        for first, route in enumerate(groups):
            tokens[first :: len(groups)] = route(logits[first :: len(groups)])
        return tokens

    return {"processors": by_group if len(groups) > 1 else groups[0]}


def _route(task: Task, filters: Filters) -> Route:
    options = [
        (RepetitionPenaltyLogitsProcessor, task.job.repetition_penalty, 1),
        (TemperatureLogitsWarper, filters.temperature or 1, 1),
        (TopKLogitsWarper, filters.top_k, 0),
        (TopPLogitsWarper, filters.top_p, 1),
        (MinPLogitsWarper, filters.min_p, 0),
    ]
    processors = [kind(value) for kind, value, off in options if value != off]

    def route(logits: Tensor) -> Tensor:
        scores = logits.float()
        for processor in processors:
            scores = processor(task.prompts, scores)
        if filters.temperature == 0:
            return scores.argmax(1)
        return torch.multinomial(scores.softmax(1), 1)[:, 0]

    return route
