"""What every library is asked to do. A job is some settings, and a task is a job with inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .inputs import sparse_mask, zipf_ids


class Filters(NamedTuple):
    """The arguments of `sample`: numbers, or tensors with a value for each row."""

    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0


@dataclass(frozen=True)
class Job:
    name: str
    settings: tuple[Filters, ...]  # The rows of a batch cycle through these.
    allowed: int = 0  # how many tokens a bitmask lets through; 0 for no mask
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_length: int = 0
    repetition_penalty: float = 1.0

    @property
    def mixed(self) -> bool:
        return len(self.settings) > 1


GREEDY = Job("greedy", (Filters(temperature=0.0),))
TOP_K_TOP_P = Job("top-k 50, top-p 0.9", (Filters(top_k=50, top_p=0.9),))
TOP_P = Job("top-p 0.9", (Filters(top_p=0.9),))


class Task:
    """`convert` turns a tensor into the kind of array that cupydecode is given."""

    def __init__(
        self, job: Job, logits: list[Tensor], convert: Callable[[Tensor], Any] = lambda x: x
    ) -> None:
        self.job = job
        self.convert = convert
        self._logits = logits
        self._own_logits = [convert(each) for each in logits]
        self.batch, self.vocab = logits[0].shape
        self.prompts = zipf_ids(self.batch, job.prompt_length, self.vocab)
        self.bitmask = self.banned = None
        if job.allowed:
            self.bitmask, self.banned = sparse_mask(self.batch, self.vocab, job.allowed)
        self.filters = self.row_filters if job.mixed else job.settings[0]

    def logits(self, number: int) -> Tensor:
        return self._logits[number % len(self._logits)]

    def own_logits(self, number: int) -> Any:
        return self._own_logits[number % len(self._own_logits)]

    def masked(self, logits: Tensor) -> Tensor:
        return logits if self.banned is None else logits.masked_fill(self.banned, -torch.inf)

    @functools.cached_property
    def row_filters(self) -> Filters:
        """The filters as `[B]` tensors. A top-k of 0 becomes V, as the other libraries require."""
        settings = [each._replace(top_k=each.top_k or self.vocab) for each in self.job.settings]
        table = torch.tensor(settings, device=self.logits(0).device)
        rows = table.repeat(self.batch, 1)[: self.batch]
        temperature, top_k, top_p, min_p = rows.T.contiguous()
        return Filters(temperature, top_k.int(), top_p, min_p)


class Drawn(NamedTuple):
    """What a peer returns, under the names that `Sample` uses."""

    tokens: Tensor
    logprobs: Tensor | None = None
    top_logprobs: Tensor | None = None
