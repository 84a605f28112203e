"""The kinds of cache layer that a graph supports, and the cache at fixed addresses that it uses.

Position p of a layer lies at index ``p % size``. A sliding-window layer is a ring buffer, and any
other is large enough never to wrap. Each row has its own length, since rows accept different
numbers of drafts, and the lengths stay on the device.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from ..._beam_search import reorder_beams
from . import memory

# A graph supports these layers of a DynamicCache, which keep their tensors in these attributes.
# In a `FixedCache`, a `_KeyValueLayer` takes the place of each. `FixedCache` and
# `check_cache_is_unreachable` also assume that a layer holds keys and values.
LAYER_TENSORS = {DynamicLayer: ("keys", "values"), DynamicSlidingWindowLayer: ("keys", "values")}
# Layers share a buffer, so that one launch reorders them all. A buffer is at most this large, and
# a quarter of a large cache, which can therefore move into the next size one buffer at a time.
MAX_BUFFER_BYTES = 2**30


class TensorSpec(NamedTuple):
    """Describes one layer's keys, or its values."""

    heads: int
    features: int
    dtype: Any
    ring_size: int  # This is 0 unless the layer has a sliding window.


class CacheTensor(NamedTuple):
    """Holds one layer's keys or values, with position p at index ``(p - first) % size``."""

    tensor: Any
    first: int

    def read(self, start: int, stop: int) -> Any:
        """Returns a copy of those positions. A ring buffer may have overwritten some."""
        return self.tensor[:, :, _wrapped(self.tensor, start - self.first, stop - self.first)]


def split_cache(cache: Any) -> list[Any]:
    """Returns the cache of self-attention, and then that of cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def is_supported(cache: Any) -> bool:
    """Says whether the cache has only supported layers, whose tensors each step replaces."""
    return all(
        type(part) is DynamicCache
        and not part.offloading
        and {*map(type, part.layers)} <= LAYER_TENSORS.keys()
        and not any(getattr(layer, "record_past", False) for layer in part.layers)
        for part in split_cache(cache)
    )


def tensor_attributes(cache: Any) -> list[tuple[Any, str]]:
    """Lists the layer and the attribute that hold each tensor of a supported DynamicCache."""
    layers = (layer for layer in cache.layers if layer.is_initialized)
    return [(layer, name) for layer in layers for name in LAYER_TENSORS[type(layer)]]


def tensor_specs(cache: Any, drafts: int) -> tuple[TensorSpec, ...]:
    specs = []
    for layer, name in tensor_attributes(cache):
        # A ring buffer also has room for the drafts, and for the step that the loop runs ahead.
        ring_size = memory.aligned(layer.sliding_window + drafts + 1, 16) if layer.is_sliding else 0
        tensor = getattr(layer, name)
        specs.append(TensorSpec(tensor.shape[1], tensor.shape[3], tensor.dtype, ring_size))
    return tuple(specs)


def position_bytes(specs: tuple[TensorSpec, ...], rows: int) -> int:
    return rows * sum(int(each.heads * each.features * each.dtype.itemsize) for each in specs)


class FixedCache(Cache):  # type: ignore[misc]
    """Has room for `capacity` positions. `specs` and `tensors` alternate keys and values."""

    def __init__(self, specs: tuple[TensorSpec, ...], capacity: int, lengths: Any) -> None:
        self.capacity, self.lengths = capacity, lengths
        self.tensors: list[Any] = []  # `fill` allocates them.
        self._buffers: list[Any] = []
        self._shapes = [
            ((len(lengths), heads, min(ring_size or capacity, capacity), features), dtype)
            for heads, features, dtype, ring_size in specs
        ]
        size = self.nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._shapes)
        self.buffer_bytes = min(max(size // 4, 2 * memory.SPARE_BYTES), MAX_BUFFER_BYTES, size)
        rows = torch.arange(len(lengths), device=lengths.device)[:, None]
        super().__init__(layers=[_KeyValueLayer(spec, lengths, rows) for spec in specs[::2]])

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.lengths

    def set_write_indices(self, count: int) -> None:
        """Tells each layer where the next forward pass must store its `count` tokens a row."""
        positions = self.lengths[:, None]
        if count > 1:
            positions = positions + torch.arange(count, device=positions.device)
        sizes = {layer.get_max_length() for layer in self.layers}
        indices = {size: positions if size == self.capacity else positions % size for size in sizes}
        for layer in self.layers:
            layer.indices = indices[layer.get_max_length()]

    def fill(self, sources: list[CacheTensor]) -> None:
        """Copies each source, which must fit, and frees it by putting its copy in the list."""
        for buffer in self._buffers:
            buffer.zero_()  # A NaN from an earlier call would come through the mask.
        for i, (source, first) in enumerate(sources):
            target, stop = self._tensor(i), first + source.shape[2]
            where = slice(first, stop) if stop <= target.shape[2] else _wrapped(target, first, stop)
            target[:, :, where] = source
            sources[i] = CacheTensor(target, 0)
        for i, layer in enumerate(self.layers):
            layer.keys, layer.values = self.tensors[2 * i : 2 * i + 2]

    def reorder(self, parents: Any, width: int, start: int, stop: int) -> None:
        """Gives each beam its parent's positions from `start` to `stop`, where they differ."""
        for buffer in self._buffers:
            used = buffer if stop > buffer.shape[3] else buffer[:, :, :, start:stop]
            reorder_beams(used.transpose(0, 1), parents, width)

    def _tensor(self, index: int) -> Any:
        """Returns that tensor. At first use, allocates it in a buffer with others of its shape."""
        if not self.tensors:
            self.tensors = [None] * len(self._shapes)
        if self.tensors[index] is None:
            shape, dtype = kind = self._shapes[index]
            alike = (i for i in range(index, len(self._shapes)) if self._shapes[i] == kind)
            most = max(self.buffer_bytes // (math.prod(shape) * dtype.itemsize), 1)
            members = list(itertools.islice(alike, most))
            self._buffers.append(self.lengths.new_zeros((len(members), *shape), dtype=dtype))
            for member, part in zip(members, self._buffers[-1], strict=True):
                # torch.compile would copy the whole buffer to write into a view of it.
                self.tensors[member] = torch.from_dlpack(part)
        return self.tensors[index]


class _KeyValueLayer(CacheLayerMixin):  # type: ignore[misc]
    """Holds one layer. A reference to its cache would be a cycle, and delay freeing the memory."""

    is_compileable = True

    def __init__(self, spec: TensorSpec, lengths: Any, rows: Any) -> None:
        super().__init__()
        self._lengths, self._rows = lengths, rows
        self.indices: Any = None  # `update` stores the new tokens here.
        self.is_sliding, self.is_initialized = spec.ring_size > 0, True

    def lazy_initialization(self, keys: Any, values: Any) -> None:
        """Does nothing, since `FixedCache.fill` allocates."""

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys[self._rows, :, self.indices] = keys.transpose(1, 2).to(self.keys.dtype)
        self.values[self._rows, :, self.indices] = values.transpose(1, 2).to(self.values.dtype)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self._lengths[0]

    def get_max_length(self) -> Any:
        return self.keys.shape[2]


def _wrapped(tensor: Any, start: int, stop: int) -> Any:
    return torch.arange(start, stop, device=tensor.device) % tensor.shape[2]
