"""The buffers that graphs of one shape read and write, and the forward pass over them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from . import graphs as _graphs
from . import memory as _memory
from .attention import MANY_KEYS
from .cache import FixedCache, position_bytes
from .graph_key import Shape
from .memory import capacity_for
from .search_state import SearchState
from .versions import CACHE


@dataclasses.dataclass
class Stage:
    """A cache of one size. Attention reads all of it, so a long answer moves through several."""

    cache: FixedCache
    mask: Any
    graphs: dict[str, Any] = dataclasses.field(default_factory=dict)  # None: only warmed up


class Workspace:
    def __init__(
        self, model: Any, shape: Shape, search: SearchState, logits: Any, compile: bool
    ) -> None:
        self.model, self.shape, self.search, self.device = model, shape, search, logits.device
        search.workspaces.add(self)
        self.logits = logits.new_empty(logits.shape)
        self.recorder = _graphs.Recorder(self.device)
        self.stages: dict[int, Stage] = {}
        self.stage: Stage
        self._compile = compile
        # By row: the positions in the cache, and what to add to that for the next position id.
        self.lengths = logits.new_zeros(shape.rows, dtype=torch.int64)
        self._offsets = torch.zeros_like(self.lengths)
        self._cross = None
        if shape.cross:
            self._cross = FixedCache(shape.cross, shape.encoded, self.lengths)
            self._encoder_mask = logits.new_zeros((shape.rows, shape.encoded), dtype=torch.bool)

    @property
    def nbytes(self) -> int:
        parts = [self.logits, self.recorder, self.lengths, self._offsets]
        parts += [self._cross, self._encoder_mask] if self._cross else []
        parts += [each for stage in self.stages.values() for each in (stage.cache, stage.mask)]
        return sum(int(each.nbytes) for each in parts)

    def drop_graphs(self) -> None:
        for stage in self.stages.values():
            stage.graphs.clear()

    def load(
        self, inputs: dict[str, Any], lengths: list[int], room: int, limit: int
    ) -> list[FixedCache]:
        """Prepares for a prompt, and returns the caches that its keys and values must move into.

        `lengths` count the positions in each. The first gets `room`, and never needs over `limit`.
        """
        length, *encoded = lengths
        self.lengths.fill_(length)
        if name := self.shape.positions:
            self._offsets.copy_(inputs[name][:, -1] - length)
        self.stage = self._stage_for(room, limit)
        self.stage.mask.fill_(True)
        mask = inputs.get("decoder_attention_mask" if self._cross else "attention_mask")
        if mask is not None:
            self.stage.mask[:, : min(mask.shape[1], length)] = mask[:, :length]
        if self._cross is None:
            return [self.stage.cache]
        # Whisper's mask is for the sound, and its decoder ignores it.
        mask = None if self.model.config.model_type == "whisper" else inputs.get("attention_mask")
        self._encoder_mask.fill_(False)[:, : encoded[0]] = True if mask is None else mask
        return [self.stage.cache, self._cross]

    def grow(self, room: int, limit: int, keep: bool) -> None:
        """Changes to a larger cache, which is yet to be filled. With `keep`, the old one stays."""
        old = self.stage
        self.stage = self._stage_for(room, limit)
        self.stage.mask.fill_(True)[:, : old.cache.capacity] = old.mask
        if not keep:
            del self.stages[old.cache.capacity]

    def forward(self, ids: Any) -> Any:
        """The logits after each of `ids`, `[rows, count]`. They count only after `move_on`."""
        cache, count = self.stage.cache, ids.shape[1]
        cache.aim(count)
        inputs = dict(self.shape.constants)
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = 0
        if name := self.shape.positions:
            inputs[name] = (self.lengths + self._offsets)[:, None]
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
        self.lengths += counts

    def _stage_for(self, room: int, limit: int) -> Stage:
        if self._compile:
            # Fewer keys take another route through attention, which would be a second compilation.
            room = max(room, MANY_KEYS)
            capacity = capacity_for(room)
        else:
            size = position_bytes(self.shape.own, self.shape.rows)
            capacity = min(capacity_for(room, size), capacity_for(limit, size, parts=8))
        most = capacity_for(room + _memory.LEAST_STEP)  # reading these costs less than a capture
        capacity = min((each for each in self.stages if room <= each <= most), default=capacity)
        if capacity not in self.stages:
            mask = self.lengths.new_ones((self.shape.rows, capacity), dtype=torch.bool)
            self.stages[capacity] = Stage(FixedCache(self.shape.own, capacity, self.lengths), mask)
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
