"""Temperature, top-k, top-p and min-p as one value."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ._constants import MAX_TEMPERATURE

_FLOAT32 = np.finfo(np.float32)


class Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def valid(self) -> bool:
        return 0 <= self.temperature < np.inf and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1

    def normalised(self, vocab_size: int) -> Filters:
        """Rounded to float32, with top-k 1 for every kind of greedy, and 0 when it is off."""
        temperature, top_p, min_p = (
            float(np.float32(min(value, MAX_TEMPERATURE)))
            for value in (self.temperature, self.top_p, self.min_p)
        )
        if min(temperature, top_p) < _FLOAT32.tiny or self.top_k == 1:
            return Filters(top_k=1)
        top_k = self.top_k if 0 < self.top_k < vocab_size else 0
        return Filters(temperature, top_k, top_p, min_p if min_p >= _FLOAT32.tiny else 0.0)
