"""The buffers that graphs read and write, and the forward pass over them."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ..._constants import MAX_LENGTH
from ..._runtime import arrays_in
from . import attention, memory
from .cache import FixedCache
from .cache_layers import LayerSpec, Positions, position_bytes
from .call import CACHE
from .fused import Fusion
from .graph_key import GraphKey
from .graphs import GraphRecorder
from .padding import pad_rows
from .states import FixedStates
from .step_inputs import as_arguments, encoder_mask

T = TypeVar("T")
_USUAL_LENGTH = 2048  # A sampler gets this much room if it is cheap, so that most calls share one.
_SAMPLER_ID_BYTES = 48  # A sampler takes at most this much for each position of each row.


class SamplerState:
    """Keeps a call's `Decoder` or `BeamSearch` for later calls that have the same `key`.

    A call needs this for its first token, and a workspace only for its second. Graphs know the
    sampler by its addresses, so each workspace belongs to one sampler.
    """

    def __init__(self, key: Hashable, rows: int, device: Any) -> None:
        self.key, self._rows, self.device = key, rows, device
        self.workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()
        self.owner: weakref.ref[object] | None = None  # It is weak, so an interrupted call lets go.
        self.nbytes = self._length = 0
        self._state: Any = None

    @property
    def is_free(self) -> bool:
        return self.owner is None or self.owner() is None

    def allocate(self, make: Callable[[int], T], length: int) -> T:
        """Returns a state for `length` ids. A smaller one is replaced, and loses its graphs."""
        if length > self._length:
            for workspace in list(self.workspaces):
                for bucket in workspace.buckets.values():
                    bucket.graphs.clear()
            cheap = memory.SPARE_BYTES // (self._rows * _SAMPLER_ID_BYTES)
            length = max(1 << (length - 1).bit_length(), min(cheap, _USUAL_LENGTH))
            self._state = make(length := min(length, MAX_LENGTH))
            storages = {each.untyped_storage() for each in arrays_in(self._state)}
            self._length, self.nbytes = length, sum(map(len, storages))
        return self._state  # type: ignore[no-any-return]


class ModelCopy(NamedTuple):
    model: Any  # This is from `copy_for_capture`.
    fusion: Fusion | None  # This is None if it runs on torch's kernels alone.


class Bucket(NamedTuple):
    """Holds a cache of one size. Attention reads all of it, so a long answer uses several sizes."""

    cache: FixedCache
    mask: Any
    graphs: dict[str, Callable[[], None] | None]  # None means warmed up, but not yet captured.


class Workspace:
    """Holds the model's buffers and graphs for one `GraphKey`. `bucket` is the one in use."""

    def __init__(
        self, copy: ModelCopy, key: GraphKey, sampler: SamplerState, logits: Any, compile: bool
    ) -> None:
        self.model, self.fusion = copy
        self.key, self.sampler, self.device = key, sampler, logits.device
        sampler.workspaces.add(self)
        self.logits = logits.new_empty((key.rows, logits.shape[1]))
        self.draft_logits = logits.new_empty(0)
        self.recorder = GraphRecorder(self.device)
        self.buckets: dict[int, Bucket] = {}
        self.bucket: Bucket
        self._compile = compile
        # A row has `lengths` positions in the cache. Its next position id is that plus `_offsets`.
        self.lengths = logits.new_zeros(key.rows, dtype=torch.int64)
        self._offsets = self.lengths.new_zeros((*key.position_axes, key.rows))
        self.states = FixedStates(key.self_attention, self.lengths)
        self._is_padded = False
        self._cross = None
        if key.cross_attention:
            self._cross_mask = logits.new_zeros((key.rows, key.encoder_capacity), dtype=torch.bool)
            self._cross = self._new_cache(key.cross_attention, self._cross_mask)

    @property
    def nbytes(self) -> int:
        parts = [self.logits, self.draft_logits, self.recorder]
        parts += [self.lengths, self._offsets, self.states]
        parts += [self._cross, self._cross_mask] if self._cross else []
        parts += [each for bucket in self.buckets.values() for each in (bucket.cache, bucket.mask)]
        return sum(int(each.nbytes) for each in parts)

    def start(
        self, inputs: Any, rows: int, lengths: list[int], room: int, limit: int
    ) -> list[FixedCache]:
        """Prepares for a prompt, and returns the caches that its keys and values must move into.

        `lengths` counts the prompt's positions in each cache. Self-attention's cache comes first.
        It gets at least `room` positions now, and will never need more than `limit`.
        """

        def padded(tensor: Any) -> Any:
            """Takes a tensor whose last axis but one has all of the call's rows, or one for all."""
            tensor = tensor.expand(*tensor.shape[:-2], rows, -1)
            return pad_rows(tensor, self.key.rows, self.key.beams, axis=-2)

        length, *encoded = lengths
        self._is_padded = rows < self.key.rows
        self.lengths.fill_(length)
        if name := self.key.position_argument:
            self._offsets.copy_(padded(inputs[name])[..., -1] - length)
        self.bucket = self._bucket_for(room, limit)
        self.bucket.mask.fill_(True)
        mask = inputs.get("decoder_attention_mask" if self._cross else "attention_mask")
        if mask is not None:
            self.bucket.mask[:, : min(mask.shape[1], length)] = padded(mask[:, :length])
        if self._cross is None:
            return [self.bucket.cache]
        mask = encoder_mask(inputs, self.model.config)
        self._cross_mask.fill_(False)[:, : encoded[0]] = True if mask is None else padded(mask)
        return [self.bucket.cache, self._cross]

    def grow(self, room: int, limit: int, keep: bool) -> None:
        """Changes to a larger cache, which is yet to be filled. With `keep`, the old one stays."""
        old = self.bucket
        self.bucket = self._bucket_for(room, limit)
        self.bucket.mask.fill_(True)[:, : old.cache.capacity] = old.mask
        if not keep:
            del self.buckets[old.cache.capacity]

    def forward(self, ids: Any) -> Any:
        """Returns the logits after each of `ids`, `[rows, n]`. Add to `lengths` to keep the ids."""
        cache, count = self.bucket.cache, ids.shape[1]
        cache.begin_forward(count)
        inputs = as_arguments(self.key.constants)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0
        if name := self.key.position_argument:
            inputs[name] = (self.lengths + self._offsets)[..., None]
            if count > 1:
                inputs[name] = inputs[name] + torch.arange(count, device=self.device)
        if self._cross is None:
            inputs |= {"input_ids": ids, "attention_mask": self.bucket.mask, CACHE: cache}
        else:
            # The cross-attention cache is full, so only the shape of the encoder's output is read.
            encoded = self.logits[:1, :1, None].expand(
                *self._cross_mask.shape, self.key.encoder_width
            )
            inputs |= {
                "decoder_input_ids": ids,
                "decoder_attention_mask": self.bucket.mask,
                "attention_mask": self._cross_mask,
                "encoder_outputs": _EncoderOutput(encoded, attention_mask=self._cross_mask),
                CACHE: _FixedEncoderDecoderCache(cache, self._cross),
            }
        if self._compile:  # With dynamic sizes, one compilation serves every bucket.
            torch._dynamo.maybe_mark_dynamic(self.bucket.mask, 1)
            for tensor in cache.tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 2)
        forward = _compiled() if self._compile else _logits
        # autocast frees the weights that it has cached, and a graph would go on reading them.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            logits = forward(self.model, inputs)
        finally:
            torch.set_autocast_cache_enabled(was_caching)
        cache.end_forward()
        return logits.to(self.logits.dtype)

    def keep_draft_logits(self, logits: Any) -> None:
        """The first call, which is never captured, allocates `draft_logits`."""
        if self.draft_logits.numel():
            self.draft_logits.copy_(logits)
        else:
            self.draft_logits = logits.clone()

    def _bucket_for(self, room: int, limit: int) -> Bucket:
        specs, rows, capacity_for = self.key.self_attention, self.key.rows, memory.capacity_for
        if self._compile:
            # Fewer keys take another route through attention, which would be a second compilation.
            room = max(room, attention.MIN_KEYS_TO_SPLIT)
            capacity = capacity_for(room)
        else:
            size = position_bytes(specs, rows)
            # Less memory is spare if there are extra rows. So it is for a first cache, which a
            # short call keeps beside the next call's prefill.
            parts = 4 if self._is_padded or not self.buckets else 2
            capacity = min(capacity_for(room, size, parts), capacity_for(limit, size, parts=8))
        # Reading a kept cache that is a little too large costs less than a capture.
        largest = capacity_for(room + memory.GROWTH_STEP)
        capacity = min((each for each in self.buckets if room <= each <= largest), default=capacity)
        if capacity not in self.buckets:
            mask = self.lengths.new_ones((rows, capacity), dtype=torch.bool)
            self.buckets[capacity] = Bucket(self._new_cache(specs, mask), mask, {})
        return self.buckets[capacity]

    def _new_cache(self, specs: tuple[LayerSpec, ...], mask: Any) -> FixedCache:
        key = self.key
        is_uneven = key.drafts > 0 and key.rows > 1
        positions = Positions(self.lengths, mask, is_uneven, is_fused=self.fusion is not None)
        states = self.states if specs is key.self_attention else FixedStates(specs, self.lengths)
        return FixedCache(specs, positions, states, key.beams)


@dataclasses.dataclass
class _EncoderOutput(BaseModelOutput):  # type: ignore[misc]
    """Also has the mask that an encoder gives if it shortens its input, as Moonshine's does."""

    attention_mask: Any = None


class _FixedEncoderDecoderCache(EncoderDecoderCache):  # type: ignore[misc]
    """Skips the base class's constructor, which would read lengths back from the device."""

    def __init__(self, self_attention: FixedCache, cross_attention: FixedCache) -> None:
        self.self_attention_cache, self.cross_attention_cache = self_attention, cross_attention
        self.is_updated = dict.fromkeys(range(len(cross_attention)), True)


def _logits(model: Any, inputs: dict[str, Any]) -> Any:
    return model(**inputs, return_dict=True).logits


_compiled = functools.cache(lambda: torch.compile(_logits))
