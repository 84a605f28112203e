"""The kinds of cache layer that a graph supports, and their counterparts at fixed addresses.

A layer may hold keys and values, states, both or neither. A state is any other tensor of the layer,
such as a recurrent state, a convolution's last inputs or a stream of compressed keys. transformers'
own code updates the states, so a counterpart inherits from the layer's class.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, EncoderDecoderCache, cache_utils

from ... import layers
from . import CannotReplay, kernel_limits, memory

_KEYS_ALONE = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_OTHER_KINDS = """LinearAttentionLayer LinearAttentionAndFullAttentionLayer DummyLayer
    LinearAttentionAndSlidingWindowAttentionLayer DynamicCompressedLayer
    DynamicSlidingWindowCompressedLayer"""
LAYER_KINDS = {*_KEYS_ALONE, *filter(None, map(vars(cache_utils).get, _OTHER_KINDS.split()))}
# This attribute has the only states that grow with the text. Their second axis is its groups.
STREAMS = "compressed_states"
# Once our kernel has written to a layer's keys, they have their rows' lengths in this attribute.
LENGTHS = "_cupydecode_lengths"
_KEY_ATTRIBUTES = {"keys", "values", "cumulative_length", "_sliding_window_tensor"}


class TensorSpec(NamedTuple):
    """Describes one layer's keys, or its values."""

    heads: int
    features: int
    dtype: Any
    ring_size: int  # This is 0 unless the layer has a sliding window.


class StateSpec(NamedTuple):
    shape: tuple[int, ...] | None  # This leaves out the rows. A counter, which has none, has None.
    dtype: Any


class LayerSpec(NamedTuple):
    """Describes a layer. Equal specs can share a counterpart, and so its graphs."""

    kind: Any
    tensors: tuple[TensorSpec, ...]  # These are its keys and its values, if it has them.
    attributes: tuple[tuple[str, Any], ...]  # These are all others, as `_describe` gives them.


class _Items(tuple[tuple[Any, Any], ...]):
    """Stands for a dictionary in a `LayerSpec`."""


class StateName(NamedTuple):
    layer: int
    attribute: str
    key: Any  # This is None unless the attribute is a dictionary of states.

    def get(self, cache: Any) -> Any:
        value = getattr(cache.layers[self.layer], self.attribute)
        return value if self.key is None else value[self.key]

    def set(self, cache: Any, state: Any) -> None:
        if self.key is None:
            setattr(cache.layers[self.layer], self.attribute, state)
        else:
            getattr(cache.layers[self.layer], self.attribute)[self.key] = state


def split_cache(cache: Any) -> list[Any]:
    """Returns the cache of self-attention, and then that of cross-attention if there is one."""
    if type(cache) is EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def is_supported(cache: Any) -> bool:
    return all(
        type(part) is DynamicCache
        and not part.offloading
        and {*map(type, part.layers)} <= LAYER_KINDS
        and not any(getattr(layer, "record_past", False) for layer in part.layers)
        for part in split_cache(cache)
    )


def layers_with_keys(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]


def cache_length(cache: Any) -> int:
    """Counts the positions in a cache that has keys. A layer of states counts on the device."""
    return int(layers_with_keys(cache)[0].get_seq_length())


def states_of(cache: Any) -> dict[StateName, Any]:
    each_layer = enumerate(cache.layers)
    attributes = [
        (i, _attributes(layer)) for i, layer in each_layer if type(layer) not in _KEYS_ALONE
    ]
    return {name: each for name, each in _entries(attributes) if torch.is_tensor(each)}


def layer_specs(cache: Any, drafts: int) -> tuple[LayerSpec, ...]:
    specs = []
    for layer in cache.layers:
        tensors: tuple[TensorSpec, ...] = ()
        if getattr(layer, "keys", None) is not None:
            # A ring buffer also has room for the drafts, and for the step that the loop runs ahead.
            ring = memory.aligned(layer.sliding_window + drafts + 1, 16) if layer.is_sliding else 0
            pair = layer.keys, layer.values
            tensors = tuple(TensorSpec(t.shape[1], t.shape[3], t.dtype, ring) for t in pair)
        is_plain = tensors and type(layer) in _KEYS_ALONE
        attributes = () if is_plain else _attributes(layer)
        described = tuple((name, _describe(name, value)) for name, value in attributes)
        specs.append(LayerSpec(type(layer), tensors, described))
    return tuple(specs)


def tensor_specs(specs: tuple[LayerSpec, ...]) -> list[TensorSpec]:
    return [tensor for layer in specs for tensor in layer.tensors]


def state_specs(specs: tuple[LayerSpec, ...]) -> dict[StateName, StateSpec]:
    entries = _entries([(i, layer.attributes) for i, layer in enumerate(specs)])
    return {name: each for name, each in entries if isinstance(each, StateSpec)}


def position_bytes(specs: tuple[LayerSpec, ...], rows: int) -> int:
    return rows * sum(int(t.heads * t.features * t.dtype.itemsize) for t in tensor_specs(specs))


def _attributes(layer: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(layer).items() if name not in _KEY_ATTRIBUTES]


def _entries(numbered: list[tuple[int, Any]]) -> Iterator[tuple[StateName, Any]]:
    """Takes the attributes of numbered layers, and gives a dictionary's values one by one."""
    for index, attributes in numbered:
        for name, value in attributes:
            items = value.items() if isinstance(value, dict) else value
            for key, each in items if isinstance(value, (dict, _Items)) else [(None, value)]:
                yield StateName(index, name, key), each


def _describe(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return _Items((key, _describe(name, each)) for key, each in value.items())
    if not torch.is_tensor(value):
        return value
    shape = tuple(value.shape[2 if name == STREAMS else 1 :])
    return StateSpec(shape if value.dim() else None, value.dtype)


class Positions:
    """Holds what a cache's layers share. A reference to the cache itself would delay freeing it."""

    def __init__(self, lengths: Any, mask: Any, is_uneven: bool, is_fused: bool) -> None:
        self.lengths, self._mask, self.is_uneven, self.is_fused = lengths, mask, is_uneven, is_fused
        self.rows = torch.arange(len(lengths), device=lengths.device)[:, None]

    @property
    def capacity(self) -> Any:
        return self._mask.shape[1]  # For torch.compile, a size can be dynamic and a number cannot.

    def common_length(self) -> Any:
        if self.is_uneven:
            raise CannotReplay("it takes one length for all rows, and drafts make them uneven")
        return self.lengths[0]


class _FixedLayer:
    """Comes before the class of transformers' layer among a counterpart's bases."""

    def __init__(self, spec: LayerSpec, positions: Positions) -> None:
        self._spec, self._positions = spec, positions
        self.keys: Any = None  # `FixedCache.fill` sets the keys, the values and the states.
        self.values: Any = None
        self.written = 0  # This forward pass has stored so many tokens a row.
        for name, value in spec.attributes:
            setattr(self, name, dict(value) if isinstance(value, _Items) else value)

    def get_seq_length(self) -> Any:
        length = self._positions.common_length()
        return length + self.written if self.written else length

    def check_unchanged(self) -> None:
        """A replay would not repeat a change to a flag or to the shape of a state."""
        for name, before in self._spec.attributes:
            if _describe(name, getattr(self, name)) != before:
                raise CannotReplay(f"a step changes {name} in a layer of its cache")


class _FixedKeysLayer(_FixedLayer):
    is_initialized = True
    indices: Any = None  # `update` stores the new tokens here. Cross-attention has no such place.

    def __init__(self, spec: LayerSpec, positions: Positions) -> None:
        super().__init__(spec, positions)
        self.group_sizes: dict[str, int] = {}  # Each stream has an entry for so many positions.

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        if self.indices is None:
            raise CannotReplay("a step computes the keys of its cross-attention anew")
        key, value, cached = keys.transpose(1, 2), values.transpose(1, 2), (self.keys, self.values)
        if (
            self._positions.is_fused
            and kernel_limits.are_alike(key, value, *cached)
            and kernel_limits.are_heads(key, value)
            and keys.shape[:2] == values.shape[:2] == self.keys.shape[:2]
        ):
            self.store(None, key, value, None, None)
        else:
            rows, self.written = self._positions.rows, keys.shape[2]
            self.keys[rows, :, self.indices] = key.to(self.keys.dtype)
            self.values[rows, :, self.indices] = value.to(self.values.dtype)
        return cached

    def store(self, query: Any, key: Any, value: Any, cos: Any, sin: Any, **norms: Any) -> Any:
        """Does `update` in `layers.rotate_and_store`, and returns the query."""
        self.written, lengths = key.shape[1], self._positions.lengths
        setattr(self.keys, LENGTHS, lengths)
        cache = self.keys, self.values, lengths
        return layers.rotate_and_store(query, key, value, cos, sin, *cache, **norms, ring=True)

    def update_compressed_states(
        self, states: Any, mask: Any, count: int, group_size: int, name: str, *others: Any
    ) -> Any:
        self.group_sizes[name] = group_size
        return self._spec.kind.update_compressed_states(
            self, states, mask, count, group_size, name, *others
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """transformers sizes what it indexes by position by their sum, so that is the capacity."""
        return self.get_max_length(), self._positions.capacity - self.get_max_length()

    def get_max_length(self) -> Any:
        return self.keys.shape[2]


def fixed_layer(spec: LayerSpec, positions: Positions) -> Any:
    return _fixed_class(spec.kind, bool(spec.tensors))(spec, positions)


@functools.cache
def _fixed_class(kind: Any, has_keys: bool) -> Any:
    bases = _FixedKeysLayer if has_keys else _FixedLayer, kind
    return type(kind)(f"Fixed{kind.__name__}", bases, {"is_compileable": True})
