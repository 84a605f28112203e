"""Move keys and values out of transformers' cache and back, without holding two copies."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .cache import FixedCache, Span


def halves(cache: Any) -> list[Any]:
    """The cache of self-attention, and then that of cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def filled_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if layer.is_initialized]


def is_usual(cache: Any) -> bool:
    """Whether it holds only keys and values, in tensors that each step replaces."""
    return all(
        type(half) is DynamicCache
        and not half.offloading
        and {*map(type, half.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}
        and not any(getattr(layer, "record_past", False) for layer in half.layers)
        for half in halves(cache)
    )


class Handover:
    """The tensors of one `DynamicCache`, wherever each lies now. A move may fail at any point.

    A cache that the caller gave goes on showing the `length` positions that it has now.
    """

    def __init__(self, cache: Any, is_given: bool) -> None:
        self.length: int = cache.get_seq_length()
        self._is_given = is_given
        self._slots = [(each, name) for each in filled_layers(cache) for name in ("keys", "values")]
        tensors = [getattr(*slot) for slot in self._slots]
        self.nbytes: int = sum(tensor.nbytes for tensor in tensors)
        self._spans = [Span(tensor, self.length - tensor.shape[2]) for tensor in tensors]

    def move_into(self, cache: FixedCache) -> None:
        self._let_go()
        try:
            cache.fill(self._spans)
        finally:
            for (layer, name), span in zip(self._slots, self._spans, strict=True):
                if self._is_given and not layer.is_sliding:
                    setattr(layer, name, span.tensor[:, :, : self.length])

    def give_back(self, end: int, device: Any) -> None:
        """Puts the positions up to `end` into transformers' cache."""
        self._let_go()
        try:
            self._copy_back(end, device)
            return
        except torch.OutOfMemoryError:
            pass
        # Several layers share an allocation, which is free only once all of them have left.
        self._spans = [Span(tensor.cpu(), first) for tensor, first in self._spans]
        torch.cuda.empty_cache()
        self._copy_back(end, device)

    def _copy_back(self, end: int, device: Any) -> None:
        while self._spans:
            layer, name = self._slots[0]
            start = max(end - layer.sliding_window + 1, 0) if layer.is_sliding else 0
            setattr(layer, name, self._spans[0].read(start, end).to(device))
            if layer.is_sliding:
                layer.cumulative_length = end
            del self._slots[0], self._spans[0]

    def _let_go(self) -> None:
        for layer, name in self._slots:
            if not (self._is_given and layer.is_sliding):  # a ring would overwrite what it shows
                setattr(layer, name, None)
