"""Temperature, top-k, top-p and min-p as one value."""

from __future__ import annotations

import functools
import math
import struct
from typing import Any, NamedTuple

from .._constants import MAX_TEMPERATURE
from .._runtime import Packed, pack

_SMALLEST = 2.0**-126  # normal float32
_LOG2_E = 1.4426950216293335  # as a float32
_FLOATS = struct.Struct("3f")


class Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def valid(self) -> bool:
        return 0 <= self.temperature < math.inf and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1

    def normalised(self, vocab_size: int) -> Filters:
        """Rounded to float32, with top-k 1 for every kind of greedy, and 0 when it is off."""
        temperature, top_p, min_p = _FLOATS.unpack(
            _FLOATS.pack(min(self.temperature, MAX_TEMPERATURE), self.top_p, self.min_p)
        )
        if min(temperature, top_p) < _SMALLEST or self.top_k == 1:
            return Filters(top_k=1)
        top_k = self.top_k if 0 < self.top_k < vocab_size else 0
        return Filters(temperature, top_k, top_p, min_p if min_p >= _SMALLEST else 0.0)


@functools.lru_cache(maxsize=1024)
def pack_filters(given: tuple[Any, ...], vocab_size: int) -> Packed:
    """Valid `Filters`, bit for bit as `Filters::normalised` in the kernels would make them."""
    temperature, top_k, top_p, min_p = Filters(*given).normalised(vocab_size)
    return pack(
        "Filters",
        temperature=temperature,
        scale=_LOG2_E / temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        valid=True,
    )
