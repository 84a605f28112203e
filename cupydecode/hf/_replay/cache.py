"""The cache at fixed addresses that a graph uses.

Position p of a layer lies at index ``p % size``. A sliding-window layer is a ring buffer, and any
other is large enough never to wrap. Each row has its own length, since rows accept different
numbers of drafts, and the lengths stay on the device.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache

from ..._beam_search import reorder_beams
from . import CannotReplay, memory
from .cache_layers import STREAMS, LayerSpec, Positions, StateName, fixed_layer, tensor_specs
from .padding import pad_rows
from .states import FixedStates

# Layers share a buffer, so that one launch reorders them all. A buffer is at most this large, and
# a quarter of a large cache, which can therefore move into the next size one buffer at a time.
MAX_BUFFER_BYTES = 2**30


class CacheTensor(NamedTuple):
    """Holds one layer's keys or values, with position p at index ``(p - first) % size``."""

    tensor: Any
    first: int

    def read(self, rows: int, start: int, stop: int) -> Any:
        """Returns a copy of those positions. A ring buffer may have overwritten some."""
        return self.tensor[:rows, :, _wrapped(self.tensor, start - self.first, stop - self.first)]


class FixedCache(Cache):  # type: ignore[misc]
    """Has room for `positions.capacity` positions. `tensors` alternate keys and values."""

    def __init__(
        self, specs: tuple[LayerSpec, ...], positions: Positions, states: FixedStates, beams: int
    ) -> None:
        self._positions, self._shared, self._beams = positions, states, beams
        self.capacity, self.lengths = capacity, lengths = positions.capacity, positions.lengths
        self.tensors: list[Any] = []  # `fill` allocates them.
        self._buffers: list[Any] = []
        self._has_made_mask = False
        self._streams: dict[StateName, Any] = {}  # The first step pads them to their full size.
        self._shapes = [
            ((len(lengths), heads, min(ring_size or capacity, capacity), features), dtype)
            for heads, features, dtype, ring_size in tensor_specs(specs)
        ]
        size = self._bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._shapes)
        self.buffer_bytes = min(max(size // 4, 2 * memory.SPARE_BYTES), MAX_BUFFER_BYTES, size)
        super().__init__(layers=[fixed_layer(spec, positions) for spec in specs])
        self._with_keys = [each for each, s in zip(self.layers, specs, strict=True) if s.tensors]

    @property
    def nbytes(self) -> int:
        """Leaves out the states that it shares with other caches."""
        return int(self._bytes + sum(each.nbytes for each in self._streams.values()))

    @property
    def states(self) -> dict[StateName, Any]:
        return self._shared.tensors | self._streams

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.lengths if self._positions.is_uneven else self.lengths[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> Any:
        self._has_made_mask = True
        return super().get_mask_sizes(query_length, layer_idx)

    def begin_forward(self, count: int) -> None:
        """Tells each layer where the next forward pass must store its `count` tokens a row."""
        positions, self._has_made_mask = self.lengths[:, None], False
        if count > 1:
            positions = positions + torch.arange(count, device=positions.device)
        sizes = {layer.get_max_length() for layer in self._with_keys}
        indices = {size: positions if size == self.capacity else positions % size for size in sizes}
        for layer in self._with_keys:
            layer.indices, layer.written = indices[layer.get_max_length()], 0
        for name, state in self.states.items():
            name.set(self, state)

    def end_forward(self) -> None:
        """Copies back each state that the model has replaced and not updated in place."""
        if not self._has_made_mask:  # Nothing has then hidden the positions that are still empty.
            raise CannotReplay("it makes no causal mask from its cache")
        for layer in self.layers:
            layer.check_unchanged()
        for name, state in self.states.items():
            if (new := name.get(self)).shape != state.shape:
                self._streams[name] = new
            elif new is not state:
                name.set(self, state.copy_(new))

    def fill(self, sources: list[CacheTensor], states: dict[StateName, Any]) -> None:
        """Copies each source, which must fit, and frees it by putting its copy in the list."""
        for buffer in self._buffers:
            buffer.zero_()  # A NaN from an earlier call would come through the mask.
        for i, (source, first) in enumerate(sources):
            target, stop = self._tensor(i), first + source.shape[2]
            where = slice(first, stop) if stop <= target.shape[2] else _wrapped(target, first, stop)
            target[:, :, where] = pad_rows(source, len(target), self._beams)
            sources[i] = CacheTensor(target, 0)
        for i, layer in enumerate(self._with_keys):
            layer.keys, layer.values = self.tensors[2 * i : 2 * i + 2]
        self._fill_states(states)

    def reorder(self, parents: Any, start: int, stop: int) -> None:
        """Gives each beam its parent's states, and its positions from `start` to `stop`."""
        keys = [
            each if stop > each.shape[3] else each[:, :, :, start:stop] for each in self._buffers
        ]
        for buffer in keys + self._shared.buffers:
            reorder_beams(buffer.transpose(0, 1), parents, self._beams)
        for stream in self._streams.values():
            reorder_beams(stream, parents, self._beams)

    def _fill_states(self, sources: dict[StateName, Any]) -> None:
        self._shared.allocate()
        for name, source in sources.items():
            source = pad_rows(source, len(self.lengths), self._beams) if source.dim() else source
            if name.attribute != STREAMS:
                if source is not self._shared.tensors[name]:
                    self._shared.tensors[name].copy_(source)
            elif name in self._streams:
                self._streams[name].zero_()[:, : source.shape[1]] = source
            else:
                self._streams[name] = source.clone()

    def _tensor(self, index: int) -> Any:
        """Returns that tensor. At first use, allocates it in a buffer with others of its shape."""
        if not self.tensors:
            self.tensors = [None] * len(self._shapes)
        if self.tensors[index] is None:
            shape, dtype = kind = self._shapes[index]
            alike = (i for i in range(index, len(self._shapes)) if self._shapes[i] == kind)
            most = max(self.buffer_bytes // max(math.prod(shape) * dtype.itemsize, 1), 1)
            members = list(itertools.islice(alike, most))
            self._buffers.append(self.lengths.new_zeros((len(members), *shape), dtype=dtype))
            for member, part in zip(members, memory.parts_of(self._buffers[-1]), strict=True):
                self.tensors[member] = part
        return self.tensors[index]


def _wrapped(tensor: Any, start: int, stop: int) -> Any:
    return torch.arange(start, stop, device=tensor.device) % tensor.shape[2]
