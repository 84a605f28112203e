"""Step a transformers model. This relies on its private methods, which bounds the version."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from transformers import EncoderDecoderCache
from transformers.generation.utils import ALL_CACHE_NAMES


class Runner:
    """A model with its cache, and the `logits` that follow the sequences `ids`."""

    def __init__(self, model: Any, ids: Any, config: Any, model_kwargs: dict[str, Any]) -> None:
        self._model, self._config, self._kwargs = model, config, model_kwargs
        self._forward = model
        # The same choices as plain generate, so that the logits are the same to the bit.
        if config.num_beams == 1 and model._valid_auto_compile_criteria(model_kwargs, config):
            self._forward = model.get_compiled_call(config.compile_config)
        text = model.config.get_text_config(decoder=True)
        self._positions = getattr(text, "max_position_embeddings", None) or config.max_length
        self._cache_is_seen = config.return_dict_in_generate or getattr(
            self.cache, "_is_user_defined", False
        )
        self.ids = ids
        self._embedded = 0  # positions that the prompt's embeddings take beyond its ids
        if (embeds := model_kwargs.get("inputs_embeds")) is not None:
            self._embedded = embeds.shape[1]
        self._take(model._prefill(ids, config, model_kwargs))

    @property
    def cache(self) -> Any:
        return self._kwargs.get(self._cache_name())

    def decoding(self) -> Any:
        """The context in which to call `advance`."""
        if self._config.num_beams > 1:
            return contextlib.nullcontext()
        return self._model._optimize_model_for_decode()

    def may_overrun(self) -> bool:
        """Whether one `advance` too many would go unnoticed."""
        return not self._cache_is_seen and self._embedded + self.ids.shape[1] < self._positions

    def advance(self, tokens: Any, parents: Any = None) -> None:
        """Append `tokens` to the sequences, or to the sequences `parents`, and run the model."""
        ids = self.ids
        if parents is not None:
            ids = ids.index_select(0, parents.to(ids.device))
            self._reorder_cache(parents)
        self.ids = torch.cat([ids, tokens.to(ids.device)[:, None]], dim=1)
        inputs = self._model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=1 if self._kwargs["use_cache"] else None, **self._kwargs
        )
        self._take(self._forward(**inputs, return_dict=True))

    def _take(self, outputs: Any) -> None:
        self.logits = outputs.logits[:, -1]
        if outputs.logits.shape[1] > 1:  # a view would keep the whole prompt's logits alive
            self.logits = self.logits.clone()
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
