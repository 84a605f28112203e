"""What the loop asks of a model, and the runner that does it just as plain ``generate`` does."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from transformers import EncoderDecoderCache
from transformers.generation.utils import ALL_CACHE_NAMES

from . import trust
from .call import CACHE, GenerateCall
from .step_inputs import PROMPT_ONLY

T = TypeVar("T")
SampleFunction = Callable[[Any], None]  # It takes logits, and writes tokens to its own buffers.


class BeamOrder(NamedTuple):
    parents: Any  # For each beam, this is the row that it continues.
    common_prefix: int  # Each request's beams have this many first new tokens alike in the cache.


class Runner(Protocol):
    """Runs a model's forward passes.

    A runner may capture the functions that it is given, and replay them in later calls. So they
    may use no memory but their arguments and what `allocate` has returned. A graph also holds the
    address of the `tokens` of `step`, which must be the same tensor from `allocate` at every step.
    """

    logits: Any  # The next token's logits. They are stale after a step that was given `sample`.
    drafts: int  # `speculate` scores this many drafts after each row's last token.
    rows: int  # The sampler must have this many. Those past the call's repeat its last request.

    def allocate(self, make: Callable[[int], T], length: int) -> T:
        """Returns the sampler's state, `make(n)` with `n >= length`, perhaps an earlier call's."""

    def decoding(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context in which all steps must run."""

    def can_run_ahead(self) -> bool:
        """Says whether to queue a step that may prove needless: it must pay and leave no trace."""

    def step(self, tokens: Any, order: BeamOrder | None, sample: SampleFunction | None) -> None:
        """Reorders any beams, runs the model on `tokens`, and passes the logits to any `sample`."""

    def speculate(self, draft: Callable[[], Any], verify: Callable[[Any], Any]) -> bool:
        """Runs the model on `draft()`, and keeps `verify(logits)` of each row's ids.

        Returns False, with nothing done, if the call runs eagerly. Use `step` then.
        """
        return False

    def set_confirmed_length(self, count: int) -> None:
        """Notes that the longest row has fed the model `count` new tokens, before any run-ahead."""
        return None

    def finish(self, steps: int) -> None:
        """Ends a call with `steps` new tokens, and leaves transformers' cache as it must be."""
        return None


class EagerRunner(Runner):
    """Calls the model as plain ``generate`` does. Making one runs the prefill."""

    drafts = 0

    def __init__(self, call: GenerateCall) -> None:
        model, config = call.model, call.config
        self._call, self._kwargs = call, call.model_kwargs
        self.ids, self.rows = call.ids, len(call.ids)  # The model has been given these ids.
        # Plain generate makes the same choice, so the logits are the same to the bit.
        compiles = call.num_beams == 1 and model._valid_auto_compile_criteria(self._kwargs, config)
        self._model, self._is_compiled = model, compiles
        self._forward = model.get_compiled_call(config.compile_config) if compiles else model
        text = model.config.get_text_config(decoder=True)
        limits = ("max_target_positions", "max_position_embeddings")
        self.max_positions: int = next(filter(None, (getattr(text, k, 0) for k in limits)), 2**62)
        self.cache_is_given = getattr(self.cache, "_is_user_defined", False)
        self.cache_is_visible = self.cache_is_given or bool(config.return_dict_in_generate)
        # A prompt of embeddings takes positions that its ids do not count.
        embeds = self._kwargs.get("inputs_embeds")
        self._embedded_length = 0 if embeds is None else embeds.shape[1]
        self._read_outputs(model._prefill(call.ids, config, self._kwargs))

    @property
    def cache(self) -> Any:
        return self._kwargs.get(self._cache_name())

    @property
    def longrope_switch(self) -> int:
        """Past this length, longrope turns by other angles, and Phi-3 computes its cache anew."""
        config = self._model.config.get_text_config(decoder=True)
        name = "original_max_position_embeddings"
        rope = getattr(config, "rope_parameters", None) or {}
        return int(vars(config).get(name) or ("longrope" in str(rope) and rope.get(name)) or 0)

    def allocate(self, make: Callable[[int], T], length: int) -> T:
        return make(length)

    def decoding(self) -> Any:
        if self._call.num_beams == 1 and hasattr(self._model, "_optimize_model_for_decode"):
            return self._model._optimize_model_for_decode()
        return contextlib.nullcontext()

    def can_run_ahead(self) -> bool:
        # Unless the forward pass is compiled, Python sets the pace, and the GPU waits in any case.
        if not self._is_compiled or not trust.support(self._model):
            return False
        leaves_trace = self.cache_is_visible or self._call.synced_gpus
        return not leaves_trace and self._embedded_length + self.ids.shape[1] < self.max_positions

    def step(
        self, tokens: Any, order: BeamOrder | None, sample: SampleFunction | None, ids: Any = None
    ) -> None:
        """`ids` has the whole sequences, `tokens` included, if `skip` has left some out."""
        if order:
            self._reorder_cache(order.parents[: self.rows])
        self.ids = self.extended(self.ids, tokens, order) if ids is None else ids
        self._read_outputs(self._forward(**self._inputs(self.ids), return_dict=True))
        if sample:
            sample(self.logits)

    def extended(self, ids: Any, tokens: Any, order: BeamOrder | None) -> Any:
        """Returns `ids` after a step. `tokens` and `order` may have rows that pad the batch."""
        if order:
            ids = ids.index_select(0, order.parents[: self.rows].to(ids.device))
        return torch.cat([ids, tokens[: self.rows, None].to(ids.device)], dim=1)

    def next_inputs(self) -> dict[str, Any]:
        """Returns the arguments of the next forward pass, less the tokens and the cache."""
        inputs = self._inputs(torch.nn.functional.pad(self.ids, (0, 1)))
        dropped = (CACHE, "input_ids", "decoder_input_ids", *PROMPT_ONLY)
        return {k: v for k, v in inputs.items() if v is not None and k not in dropped}

    def skip(self, count: int) -> None:
        """Notes that another runner has cached `count` positions, whose ids are unknown."""
        self.ids = torch.nn.functional.pad(self.ids, (0, count))
        for _ in range(count):
            self._update_kwargs({})

    def _inputs(self, ids: Any) -> Any:
        return self._model.prepare_inputs_for_generation(
            ids, next_sequence_length=1 if self._kwargs["use_cache"] else None, **self._kwargs
        )

    def _read_outputs(self, outputs: Any) -> None:
        self.logits = outputs.logits[:, -1]
        if outputs.logits.shape[1] > 1:  # A view would keep the whole prompt's logits alive.
            self.logits = self.logits.clone()
        if self.logits.dtype == torch.float64:
            self.logits = self.logits.float()
        self.by_layer = {k: v for k, v in outputs.items() if k.endswith(("attentions", "_states"))}
        self._update_kwargs(outputs)

    def _update_kwargs(self, outputs: Any) -> None:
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
