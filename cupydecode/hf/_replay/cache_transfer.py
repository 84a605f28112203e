"""Moves keys and values out of transformers' cache and back, without holding two copies."""

import contextlib
from typing import Any

import torch

from .cache import CacheTensor, FixedCache, tensor_attributes


class CacheTransfer:
    """Knows where each tensor of one DynamicCache lies now, so a move may fail at any point.

    A cache that the caller gave goes on showing the `length` positions that it has at the start.
    """

    def __init__(self, cache: Any, is_given: bool) -> None:
        self.length: int = cache.get_seq_length()
        self._is_given, self._attributes = is_given, tensor_attributes(cache)
        tensors = [getattr(layer, name) for layer, name in self._attributes]
        self.nbytes: int = sum(tensor.nbytes for tensor in tensors)
        self._tensors = [CacheTensor(tensor, self.length - tensor.shape[2]) for tensor in tensors]

    def move_into(self, cache: FixedCache) -> None:
        self._clear_attributes()
        try:
            cache.fill(self._tensors)
        finally:
            for (layer, name), moved in zip(self._attributes, self._tensors, strict=True):
                if self._is_given and not layer.is_sliding:
                    setattr(layer, name, moved.tensor[:, :, : self.length])

    def restore(self, end: int, device: Any) -> None:
        """Puts the positions up to `end` back into transformers' cache."""
        self._clear_attributes()
        with contextlib.suppress(torch.OutOfMemoryError):
            return self._copy_back(end, device)
        # A buffer is free only once all of its layers have left, so they go through the host.
        self._tensors = [CacheTensor(tensor.cpu(), first) for tensor, first in self._tensors]
        torch.cuda.empty_cache()
        self._copy_back(end, device)

    def _copy_back(self, end: int, device: Any) -> None:
        while self._tensors:
            layer, name = self._attributes[0]
            start = max(end - layer.sliding_window + 1, 0) if layer.is_sliding else 0
            setattr(layer, name, self._tensors[0].read(start, end).to(device))
            if layer.is_sliding:
                layer.cumulative_length = end
            del self._attributes[0], self._tensors[0]

    def _clear_attributes(self) -> None:
        for layer, name in self._attributes:
            # The caller's sliding layer keeps its tensors, since a ring buffer overwrites its own.
            if not (self._is_given and layer.is_sliding):
                setattr(layer, name, None)
