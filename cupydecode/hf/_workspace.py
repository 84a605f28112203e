"""The buffers that graphs of one shape read and write, and the forward pass over them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from ._attention import MANY_KEYS, PIECE
from ._cache import FixedCache, Layout
from ._versions import CACHE

LEAST_STEP = 256


class Shape(NamedTuple):
    """Calls that agree in this can share graphs."""

    rows: int
    width: int
    drafts: int
    pad_id: int
    max_length: int  # of the search
    own: tuple[Layout, ...]
    cross: tuple[Layout, ...]
    encoded: int  # room for the encoder's output
    constants: tuple[tuple[str, Any], ...]  # arguments of the forward pass
    positions: str  # the argument that takes them, if one does
    modes: tuple[Any, ...]  # torch's settings that a capture fixes


@dataclasses.dataclass
class Stage:
    """A cache of one size. Attention reads all of it, so a long answer moves through several."""

    cache: FixedCache
    mask: Any
    graphs: dict[str, Any] = dataclasses.field(default_factory=dict)  # None: only warmed up


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def room_for(count: int, step: int) -> int:
    """For keys that will not grow in number: whole steps, or whole pieces of attention."""
    return _rounded_up(count, step if count <= PIECE else PIECE)


def capacity_for(length: int) -> int:
    """In steps of `LEAST_STEP` positions, or of up to an eighth where that is more."""
    return _rounded_up(length, max(LEAST_STEP, 1 << max(length.bit_length() - 4, 0)))


class Workspace:
    def __init__(self, model: Any, shape: Shape, logits: Any, compile: bool) -> None:
        self.model, self.shape, self.device = model, shape, logits.device
        self.logits = logits.new_empty(logits.shape)
        self.search: Any = None
        self.stages: dict[int, Stage] = {}
        self.stage: Stage
        self._compile = compile
        # By row: the positions in the cache, and what to add to that for the next position id.
        self._lengths = logits.new_zeros(shape.rows, dtype=torch.int64)
        self._offsets = torch.zeros_like(self._lengths)
        self._cross = None
        if shape.cross:
            self._cross = FixedCache(shape.cross, shape.encoded, self._lengths)
            self._encoder_mask = logits.new_zeros((shape.rows, shape.encoded), dtype=torch.bool)

    @property
    def nbytes(self) -> int:
        caches = [self._cross, *(stage.cache for stage in self.stages.values())]
        search = self.shape.rows * self.shape.max_length * 32  # at most
        return search + int(self.logits.nbytes) + sum(each.nbytes for each in caches if each)

    def load(
        self, inputs: dict[str, Any], own: list[Any], cross: list[Any], length: int, room: int
    ) -> None:
        """Takes over a prompt of `length` positions, into a cache for at least `room`."""
        self._lengths.fill_(length)
        if name := self.shape.positions:
            self._offsets.copy_(inputs[name][:, -1] - length)
        self.stage = self._stage_for(room)
        self.stage.cache.fill(own, length)
        self.stage.mask.fill_(True)
        mask = inputs.get("decoder_attention_mask" if self._cross else "attention_mask")
        if mask is not None:
            self.stage.mask[:, : min(mask.shape[1], length)] = mask[:, :length]
        if self._cross:
            encoded = cross[0].shape[2]
            self._cross.fill(cross, encoded)
            # Whisper's mask is for the sound, and its decoder ignores it.
            mask = (
                None if self.model.config.model_type == "whisper" else inputs.get("attention_mask")
            )
            self._encoder_mask.fill_(False)[:, :encoded] = True if mask is None else mask

    def grow(self, room: int, keep: bool) -> None:
        """Moves to a larger cache. With `keep`, the smaller ones stay for later calls."""
        old = self.stage
        if not keep:
            self.stages.clear()
        self.stage = self._stage_for(room)
        self.stage.cache.fill(list(old.cache.tensors) if keep else old.cache.release())
        self.stage.mask.fill_(True)[:, : old.cache.capacity] = old.mask

    def forward(self, ids: Any) -> Any:
        """The logits after each of `ids`, `[rows, count]`. They count only after `move_on`."""
        cache, count = self.stage.cache, ids.shape[1]
        cache.aim(count)
        inputs = dict(self.shape.constants)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0
        if name := self.shape.positions:
            inputs[name] = (self._lengths + self._offsets)[:, None]
            if count > 1:
                inputs[name] = inputs[name] + torch.arange(count, device=self.device)
        if self._cross is None:
            inputs |= {"input_ids": ids, "attention_mask": self.stage.mask, CACHE: cache}
        else:
            # The cross-attention cache is full, so only the shape of the encoder's output is read.
            encoded = self.logits[:1, :1, None].expand(*self._encoder_mask.shape, 1)
            inputs |= {
                "decoder_input_ids": ids,
                "decoder_attention_mask": self.stage.mask,
                "attention_mask": self._encoder_mask,
                "encoder_outputs": BaseModelOutput(encoded),
                CACHE: _BothCaches(cache, self._cross),
            }
        if self._compile:  # once for all sizes of cache
            torch._dynamo.maybe_mark_dynamic(self.stage.mask, 1)
            for tensor in cache.tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 2)
        forward = _compiled() if self._compile else _logits
        # autocast frees the weights that it has cached, and a graph would go on reading them.
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return forward(self.model, inputs).to(self.logits.dtype)
        finally:
            torch.set_autocast_cache_enabled(caches)

    def move_on(self, counts: Any) -> None:
        self._lengths += counts

    def _stage_for(self, room: int) -> Stage:
        # Fewer keys take another route through attention, which would be a second compilation.
        capacity = capacity_for(max(room, MANY_KEYS) if self._compile else room)
        if capacity not in self.stages:
            mask = self._lengths.new_ones((self.shape.rows, capacity), dtype=torch.bool)
            self.stages[capacity] = Stage(FixedCache(self.shape.own, capacity, self._lengths), mask)
        return self.stages[capacity]


class _BothCaches(EncoderDecoderCache):  # type: ignore[misc]
    """The base class would read lengths from the device."""

    def __init__(self, own: FixedCache, cross: FixedCache) -> None:
        self.self_attention_cache, self.cross_attention_cache = own, cross
        self.is_updated = dict.fromkeys(range(len(cross)), True)


def _logits(model: Any, inputs: dict[str, Any]) -> Any:
    return model(**inputs, return_dict=True).logits


@functools.cache
def _compiled() -> Any:
    return torch.compile(_logits)
