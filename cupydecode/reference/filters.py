"""The filters, which narrow a row's distribution before a token is drawn from it."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from .._constants import MAX_TEMPERATURE
from .._params import SamplingParams
from .._params.readers import FLOAT32_TINY
from .logits import Row, best_first, log_weights

_FLOAT32S = struct.Struct("3f")


class Filters(NamedTuple):
    """Each field is the parameter of `SamplingParams` with that name. The defaults keep all."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @staticmethod
    def of(params: SamplingParams) -> Filters:
        return Filters(*[getattr(params, name) for name in Filters._fields])

    def normalised(self, vocab_size: int) -> Filters:
        """Rounded to float32, with top-k 1 for every kind of greedy, and 0 when it is off."""
        given = min(self.temperature, MAX_TEMPERATURE), self.top_p, self.min_p
        temperature, top_p, min_p = _FLOAT32S.unpack(_FLOAT32S.pack(*given))
        # The GPU flushes subnormal numbers to 0.
        if temperature < FLOAT32_TINY or top_p < FLOAT32_TINY or self.top_k == 1:
            return Filters(top_k=1)
        top_k = self.top_k if 0 < self.top_k < vocab_size else 0
        return Filters(temperature, top_k, top_p, min_p if min_p >= FLOAT32_TINY else 0.0)


def filtered(scores: Row, filters: Filters) -> Row:
    """`scores`, with -inf for each token that the normalised `filters` drop."""
    logs = log_weights(scores, filters.temperature)
    keep = logs >= np.log(filters.min_p) if filters.min_p else logs > -np.inf
    if filters.top_k or filters.top_p < 1:
        order = best_first(scores, filters.top_k or None)
        if filters.top_p < 1:
            mass = np.exp(logs[order]).cumsum()
            # Undoes top_p's rounding to float32, so that 0.1 of ten equal tokens is one token.
            order = order[: mass.searchsorted(mass[-1] * filters.top_p * (1 - 2**-22)) + 1]
        keep &= np.isin(np.arange(len(scores)), order, kind="table")
    return np.where(keep, scores, -np.inf)
