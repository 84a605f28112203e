"""Keys and values at fixed addresses, with every count on the device.

Position p of a layer lies in slot ``p % size``. A sliding-window layer is a ring, and any other is
large enough never to wrap. Each row has its own length, as accepted drafts require.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from ..._beam_search import reorder_beams
from . import memory as _memory

# Layers share an allocation, so that one launch reorders them all. It is at most this large, and a
# quarter of a large cache, which can therefore move into the next size a piece at a time.
SLAB_BYTES = 2**30


class Layout(NamedTuple):
    """Of one layer's keys, or of its values."""

    heads: int
    features: int
    dtype: Any
    ring: int  # its size if it is one, or 0


class Span(NamedTuple):
    """A layer's keys or values, with position p in slot ``(p - first) % size``."""

    tensor: Any
    first: int

    def read(self, start: int, stop: int) -> Any:
        """A copy of those positions. A ring may have overwritten some."""
        return self.tensor[:, :, _slots(self.tensor, start - self.first, stop - self.first)]


def position_bytes(layouts: tuple[Layout, ...], rows: int) -> int:
    return rows * sum(int(each.heads * each.features * each.dtype.itemsize) for each in layouts)


class FixedCache(Cache):  # type: ignore[misc]
    """Room for `capacity` positions. `layouts` and `tensors` alternate keys and values."""

    layers: list[Any]

    def __init__(self, layouts: tuple[Layout, ...], capacity: int, lengths: Any) -> None:
        self.capacity, self.lengths = capacity, lengths
        self.tensors: list[Any] = []
        self._slabs: list[Any] = []
        self._shapes = [
            ((len(lengths), heads, min(ring or capacity, capacity), features), dtype)
            for heads, features, dtype, ring in layouts
        ]
        self.nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._shapes)
        self.slab_bytes = min(
            max(self.nbytes // 4, 2 * _memory.SPARE_BYTES), SLAB_BYTES, self.nbytes
        )
        self.rows = torch.arange(len(lengths), device=lengths.device)[:, None]
        super().__init__(layers=[_Layer(self, each.ring > 0) for each in layouts[::2]])

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.lengths

    def aim(self, count: int) -> None:
        """Comes before a forward pass over `count` tokens a row."""
        positions = self.lengths[:, None]
        if count > 1:
            positions = positions + torch.arange(count, device=positions.device)
        sizes = {layer.get_max_length() for layer in self.layers}
        slots = {size: positions if size == self.capacity else positions % size for size in sizes}
        for layer in self.layers:
            layer.slots = slots[layer.get_max_length()]

    def fill(self, spans: list[Span]) -> None:
        """Copies each span, which must fit, and at once replaces it in the list with its copy."""
        for slab in self._slabs:
            slab.zero_()  # a NaN from an earlier call would come through the mask
        for index, (source, first) in enumerate(spans):
            target, stop = self._tensor(index), first + source.shape[2]
            slots = slice(first, stop) if stop <= target.shape[2] else _slots(target, first, stop)
            target[:, :, slots] = source
            spans[index] = Span(target, 0)
        for layer, keys, values in zip(
            self.layers, self.tensors[::2], self.tensors[1::2], strict=True
        ):
            layer.keys, layer.values = keys, values

    def reorder(self, parents: Any, width: int, start: int, stop: int) -> None:
        """Beams differ only in the positions from `start` to `stop`."""
        for slab in self._slabs:
            used = slab if stop > slab.shape[3] else slab[:, :, :, start:stop]
            reorder_beams(used.transpose(0, 1), parents, width)

    def _tensor(self, index: int) -> Any:
        if not self.tensors:
            self.tensors = [None] * len(self._shapes)
        if self.tensors[index] is None:
            shape, dtype = kind = self._shapes[index]
            alike = (i for i in range(index, len(self._shapes)) if self._shapes[i] == kind)
            most = max(self.slab_bytes // (math.prod(shape) * dtype.itemsize), 1)
            members = list(itertools.islice(alike, most))
            self._slabs.append(self.lengths.new_zeros((len(members), *shape), dtype=dtype))
            for member, part in zip(members, self._slabs[-1], strict=True):
                # torch.compile would copy the whole slab to write into a view of it.
                self.tensors[member] = torch.from_dlpack(part)
        return self.tensors[index]


class _Layer(CacheLayerMixin):  # type: ignore[misc]
    is_compileable = True

    def __init__(self, cache: FixedCache, is_sliding: bool) -> None:
        super().__init__()
        # Not the cache itself, since a cycle would keep its memory until a collection.
        self._lengths, self._rows = cache.lengths, cache.rows
        self.slots: Any = None  # where the new tokens go
        self.is_sliding, self.is_initialized = is_sliding, True

    def lazy_initialization(self, keys: Any, values: Any) -> None:
        """`FixedCache.fill` allocates."""

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys[self._rows, :, self.slots] = keys.transpose(1, 2).to(self.keys.dtype)
        self.values[self._rows, :, self.slots] = values.transpose(1, 2).to(self.values.dtype)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._lengths[0]

    def get_max_length(self) -> Any:
        return self.keys.shape[2]


def _slots(tensor: Any, start: int, stop: int) -> Any:
    return torch.arange(start, stop, device=tensor.device) % tensor.shape[2]
