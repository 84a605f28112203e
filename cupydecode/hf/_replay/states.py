"""A cache's states of constant size, at fixed addresses. All sizes of a cache share them."""

import math
from collections import defaultdict
from typing import Any

from . import memory
from .cache_layers import STREAMS, LayerSpec, StateName, StateSpec, state_specs


class FixedStates:
    """States of one shape share a buffer, so that one launch reorders them all."""

    def __init__(self, specs: tuple[LayerSpec, ...], lengths: Any) -> None:
        self._lengths = lengths
        self._names: dict[tuple[Any, Any], list[StateName]] = defaultdict(list)
        for name, spec in state_specs(specs).items():
            if name.attribute != STREAMS:
                self._names[self._shape(spec), spec.dtype].append(name)
        self.nbytes: int = sum(
            len(names) * math.prod(shape) * dtype.itemsize
            for (shape, dtype), names in self._names.items()
        )
        self.tensors: dict[StateName, Any] = {}  # `allocate` makes them.
        self.buffers: list[Any] = []  # These have a state's rows on their second axis.

    def allocate(self) -> None:
        for (shape, dtype), names in self._names.items():
            if names[0] not in self.tensors:
                buffer = self._lengths.new_zeros((len(names), *shape), dtype=dtype)
                self.buffers += [buffer] if shape else []
                self.tensors.update(zip(names, memory.parts_of(buffer), strict=True))

    def _shape(self, spec: StateSpec) -> tuple[int, ...]:
        return () if spec.shape is None else (len(self._lengths), *spec.shape)
