"""Moves transformers' cache into a `FixedCache` and back, without two copies of its keys."""

import contextlib
from typing import Any

import torch

from .cache import CacheTensor, FixedCache
from .cache_layers import STREAMS, StateName, cache_length, layers_with_keys, states_of


class CacheTransfer:
    """Knows where each tensor of one DynamicCache lies now, so a move may fail at any point.

    A cache that the caller gave goes on showing the `length` positions that it has at the start.
    """

    def __init__(self, cache: Any, is_given: bool) -> None:
        self.length = cache_length(cache)
        self._cache, self._is_given = cache, is_given
        layers = layers_with_keys(cache)
        self._attributes = [(layer, name) for layer in layers for name in ("keys", "values")]
        tensors = [getattr(layer, name) for layer, name in self._attributes]
        self._rows = len(tensors[0])
        self.nbytes: int = sum(tensor.nbytes for tensor in tensors)
        self._tensors = [CacheTensor(tensor, self.length - tensor.shape[2]) for tensor in tensors]
        # These are the states from before a step that may yet fail. At other times there are none.
        self._backup = states_of(cache)
        self._devices = {name: state.device for name, state in self._backup.items()}
        self._holder: FixedCache | None = None  # The present states lie here.
        self._group_sizes: dict[StateName, int] = {}

    def move_into(self, cache: FixedCache) -> None:
        self._clear_attributes()
        backup, self._backup, self._holder = self._backup, self._states(), None
        try:
            cache.fill(self._tensors, self._backup)
            self._backup, self._holder = backup, cache
        finally:
            for (layer, name), moved in zip(self._attributes, self._tensors, strict=True):
                if self._is_given and not layer.is_sliding:
                    setattr(layer, name, moved.tensor[: self._rows, :, : self.length])

    def back_up_states(self) -> None:
        """Comes before a step that could fail halfway, when some states have already moved on."""
        if not self._backup:
            self._backup = {name: self._own_rows(each) for name, each in self._states().items()}

    def drop_backup(self) -> None:
        self._backup = {}

    def restore(self, end: int, device: Any) -> None:
        """Puts the positions up to `end`, and the present states, back into transformers' cache."""
        self._clear_attributes()
        states, self._backup, self._holder = self._states(), {}, None
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._copy_back(states, end, device)
        # A buffer is free only once all of its layers have left, so they go through the host.
        self._tensors = [CacheTensor(tensor.cpu(), first) for tensor, first in self._tensors]
        states = {name: state.cpu() for name, state in states.items()}
        torch.cuda.empty_cache()
        self._copy_back(states, end, device)

    def _states(self) -> dict[StateName, Any]:
        if self._holder is None:
            return self._backup
        for name in (each for each in self._devices if each.attribute == STREAMS):
            if size := self._holder.layers[name.layer].group_sizes.get(name.key):
                self._group_sizes[name] = size
        return self._backup or self._holder.states

    def _own_rows(self, state: Any) -> Any:
        """Returns a copy of the state, without the rows that pad the batch."""
        return (state[: self._rows] if state.dim() else state).clone()

    def _copy_back(self, states: dict[StateName, Any], end: int, device: Any) -> None:
        while self._tensors:
            layer, name = self._attributes[0]
            start = max(end - layer.sliding_window + 1, 0) if layer.is_sliding else 0
            setattr(layer, name, self._tensors[0].read(self._rows, start, end).to(device))
            if layer.is_sliding:
                layer.cumulative_length = end
            del self._attributes[0], self._tensors[0]
        for key in list(states):
            size = self._group_sizes.get(key)
            used = states[key][:, : -(-end // size)] if size else states[key]
            key.set(self._cache, self._own_rows(used).to(self._devices[key]))
            del states[key]

    def _clear_attributes(self) -> None:
        for layer, name in self._attributes:
            # The caller's sliding layer keeps its tensors, since a ring buffer overwrites its own.
            if not (self._is_given and layer.is_sliding):
                setattr(layer, name, None)
        if not self._is_given:
            for state in self._devices:
                state.set(self._cache, None)
