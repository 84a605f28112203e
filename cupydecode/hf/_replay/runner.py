"""Step a model eagerly, through the same calls as plain ``generate``."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import EncoderDecoderCache
from transformers.generation.utils import ALL_CACHE_NAMES

from .call import Call
from .eligibility import MODEL_TYPES

T = TypeVar("T")


class Runner:
    """A model with its cache, and the `logits` that follow the sequences so far."""

    drafts = 0  # how many it can score beside each token

    def __init__(self, call: Call) -> None:
        model, config = self._model, self._config = call.model, call.config
        self._call, self._kwargs, self._ids = call, call.model_kwargs, call.ids
        self._forward = model
        # The same choices as plain generate, so that the logits are the same to the bit.
        self._is_compiled = call.width == 1 and model._valid_auto_compile_criteria(
            self._kwargs, config
        )
        if self._is_compiled:
            self._forward = model.get_compiled_call(config.compile_config)
        text = model.config.get_text_config(decoder=True)
        limits = ("max_target_positions", "max_position_embeddings")
        self.positions: int = next(filter(None, (getattr(text, k, 0) for k in limits)), 2**62)
        self.cache_is_given = getattr(self.cache, "_is_user_defined", False)
        self.cache_is_seen = self.cache_is_given or bool(config.return_dict_in_generate)
        self._embedded = 0  # positions that the prompt's embeddings take beyond its ids
        if (embeds := self._kwargs.get("inputs_embeds")) is not None:
            self._embedded = embeds.shape[1]
        self._take(model._prefill(call.ids, config, self._kwargs))

    @property
    def cache(self) -> Any:
        return self._kwargs.get(self._cache_name())

    def keep(self, make: Callable[[int], T], length: int) -> T:
        """The search's state, for at least `length` ids."""
        return make(length)

    def decoding(self) -> Any:
        """The context in which to call `advance`."""
        if self._call.width == 1 and hasattr(self._model, "_optimize_model_for_decode"):
            return self._model._optimize_model_for_decode()
        return contextlib.nullcontext()

    def may_overrun(self) -> bool:
        """Whether one `advance` too many would go unnoticed, and would save more than it costs.

        Unless the forward pass is compiled, Python sets the pace, and the GPU waits in any case.
        """
        if not self._is_compiled or self._call.model.config.model_type not in MODEL_TYPES:
            return False
        noticed = self.cache_is_seen or self._call.synced_gpus
        return not noticed and self._embedded + self._ids.shape[1] < self.positions

    def advance(self, tokens: Any, parents: Any, then: Callable[[Any], None] | None) -> None:
        """Append `tokens` to the sequences, or to those in `parents`, and run the model.

        `then` is called with the new logits.
        """
        ids = self._ids
        if parents is not None:
            ids = ids.index_select(0, parents.to(ids.device))
            self._reorder_cache(parents)
        self._ids = torch.cat([ids, tokens.to(ids.device)[:, None]], dim=1)
        self._take(self._forward(**self._inputs(self._ids), return_dict=True))
        if then:
            then(self.logits)

    def agree(self, count: int) -> None:
        """In the cache, each request's beams have the same first `count` new tokens."""

    def next_inputs(self) -> Any:
        """The arguments of the next forward pass, with any ids."""
        return self._inputs(torch.nn.functional.pad(self._ids, (0, 1)))

    def skip(self, count: int) -> None:
        """Another runner has added `count` positions to the cache. Their ids are not read again."""
        self._ids = torch.nn.functional.pad(self._ids, (0, count))
        for _ in range(count):
            self._update({})

    def finish(self, steps: int) -> None:
        """The longest sequence has `steps` new tokens."""

    def _inputs(self, ids: Any) -> Any:
        return self._model.prepare_inputs_for_generation(
            ids, next_sequence_length=1 if self._kwargs["use_cache"] else None, **self._kwargs
        )

    def _take(self, outputs: Any) -> None:
        self.logits = outputs.logits[:, -1]
        if outputs.logits.shape[1] > 1:  # a view would keep the whole prompt's logits alive
            self.logits = self.logits.clone()
        if self.logits.dtype == torch.float64:
            self.logits = self.logits.float()
        self.layers = {k: v for k, v in outputs.items() if k.endswith(("attentions", "_states"))}
        self._update(outputs)

    def _update(self, outputs: Any) -> None:
        self._kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self._kwargs, is_encoder_decoder=self._model.config.is_encoder_decoder
        )

    def _cache_name(self) -> str:
        return next((name for name in ALL_CACHE_NAMES if name in self._kwargs), "")

    def _reorder_cache(self, parents: Any) -> None:
        if (cache := self.cache) is None:
            return
        if hasattr(self._model, "_reorder_cache"):
            self._kwargs[self._cache_name()] = self._model._reorder_cache(cache, parents)
        elif type(cache) is EncoderDecoderCache:
            # A request's beams have equal cross-attention entries, so those stay where they are.
            cache.self_attention_cache.reorder_cache(parents)
        elif hasattr(cache, "reorder_cache"):
            cache.reorder_cache(parents)
        else:
            raise ValueError(f"beam search cannot reorder a {type(cache).__name__}")
