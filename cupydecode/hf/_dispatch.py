"""Chooses the loop and the runner for each call of an enabled model, and tells the user why."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

from .._constants import MAX_DRAFTS
from . import _loop, _precompile
from ._replay import LEAVE_OUT, NO_MEMORY, NO_REMEDY, CannotReplay, cudnn, eligibility, trust
from ._replay.cache_layers import cache_length, split_cache, states_of
from ._replay.call import CACHE, GenerateCall
from ._replay.graph_runner import GraphRunner, StepPlan, check_replayable
from ._replay.pool import Settings, WorkspacePool
from ._replay.reachable_code import is_from_generation_mixin
from ._replay.runner import EagerRunner, Runner
from ._retry import ATTEMPT, Attempt, prefill_with_retry, with_retries
from ._rules import Rules, needs_torch


class Dispatcher:
    """An enabled model has one. `generate` and `loop` wrap `plain`, the model's own method."""

    def __init__(self, settings: Settings) -> None:
        self.pool = WorkspacePool(settings)
        # This says why the last call did not replay, and is None if it did.
        self.reason: str | None = "generate has not been called yet."
        self.last_call_time = 0.0
        self._warned: set[str] = set()

    def precompile(self, model: Any, has_beams: bool = False) -> None:
        _precompile.start(model.device, model.dtype, self.pool.settings.fuses, has_beams)

    def generate(self, plain: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        with cudnn.paused_for_prompt(model, args, kwargs):
            if self.pool.can_capture(device := model.device):
                return with_retries(lambda: plain(model, *args, **kwargs), device, args, kwargs)
            return plain(model, *args, **kwargs)

    def loop(self, plain: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        attempt = ATTEMPT.get(None) or Attempt(can_repeat=False)
        attempt.has_begun_loop, self.last_call_time = True, time.monotonic()
        attempt.can_repeat &= not kwargs.get("synced_gpus")  # The other ranks would not repeat.
        if not is_from_generation_mixin(plain):
            cause, remedy = f"{type(model).__name__}, which has a loop of its own", NO_REMEDY
        elif why := self._why_plain_loop(call := GenerateCall(model, *args, **kwargs), attempt):
            cause, remedy = why
        else:
            attempt.ran_our_loop = True
            self.precompile(model, has_beams=call.num_beams > 1)
            choose_runner = functools.partial(self._choose_runner, call, attempt)
            return _loop.generate(call, prefill_with_retry, choose_runner)
        self.reason = f"transformers' own loop runs for {cause}. {remedy}."
        if not kwargs["generation_config"].is_assistant:  # A draft model gives no warning.
            self._warn(f"runs transformers' own loop for {cause}. {remedy}.")
        if not attempt.can_repeat:
            self.pool.release(model.device)
        return plain(model, *args, **kwargs)

    def _why_plain_loop(self, call: GenerateCall, attempt: Attempt) -> tuple[str, str] | None:
        """Says for what transformers' own loop must run, and what the user can do about it."""
        if cause := call.unsupported_options():
            return cause, NO_REMEDY if cause.startswith("a model") else LEAVE_OUT
        if call.config.prompt_lookup_num_tokens:
            if len(call.ids) > 1:  # transformers' loop refuses prompt lookup for a batch.
                return None
            try:
                self._check_lookup(call)
            except CannotReplay as refusal:
                return f"prompt_lookup_num_tokens, because {refusal.args[0]}", refusal.args[1]
        return (f"this call, because {NO_MEMORY[0]}", NO_MEMORY[1]) if attempt.is_last else None

    def _check_lookup(self, call: GenerateCall) -> None:
        """Raises if lookup cannot use a `GraphRunner`.

        The eager runner takes no drafts, so transformers' loop is then faster.
        """
        version = check_replayable(self.pool, call.model, call.model.device)
        if can_capture := self.pool.can_capture(version.device):
            eligibility.choose_experts(version.experts_module, 1, 1, _drafts_asked(call))
        eligibility.check_call(call, call.model_kwargs.get(CACHE))
        if not can_capture and needs_torch(call):
            raise CannotReplay("each step needs torch, and there is no CUDA graph")

    def _choose_runner(
        self, call: GenerateCall, attempt: Attempt, eager: EagerRunner, rules: Rules
    ) -> Runner:
        pool, device, drafts = self.pool, eager.logits.device, 0
        on_fallback = functools.partial(self._on_fallback, attempt, device)
        if not pool.settings.graph:
            self.reason = "it was enabled with graph=False."
        elif not pool.can_capture(device):
            self.reason = f"the model is on the {device.type}. Move it to a GPU to get a graph."
        try:
            if attempt.is_last:
                raise CannotReplay(*NO_MEMORY)
            if _drafts_asked(call):
                eligibility.check_call(call, eager.cache)
                eligibility.check_filled_cache(call, eager.cache)
                drafts = _usable_drafts(call, eager, rules)
        except CannotReplay as refusal:
            on_fallback(refusal)
            return eager
        if not (pool.can_capture(device) or drafts):  # Drafts need a GraphRunner even on the CPU.
            return eager
        plan = StepPlan(
            drafts,
            rules.min_steps,
            sampler_settings=(rules.input_pad_id, rules.grammar_tokens),
            captures_verify=not rules.grammar_tokens,
            user_code=rules.user_code,
        )
        return GraphRunner(pool, call, eager, plan, self._set_reason, on_fallback)

    def _set_reason(self, reason: str | None) -> None:
        self.reason = reason

    def _on_fallback(self, attempt: Attempt, device: Any, refusal: CannotReplay) -> None:
        if not attempt.can_repeat:  # An eager step that runs out of memory cannot be undone.
            self.pool.release(device)
        if self.pool.can_capture(device):
            self.reason = str(refusal)
            self._warn(f"runs the model without a CUDA graph, because {refusal}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"cupydecode.hf {message}", stacklevel=2)


def _drafts_asked(call: GenerateCall) -> int:
    return min(int(call.config.prompt_lookup_num_tokens or 0), MAX_DRAFTS)


def _usable_drafts(call: GenerateCall, eager: EagerRunner, rules: Rules) -> int:
    """Drafts never change the output, so a call that cannot use them goes without."""
    config, count = call.model.config, _drafts_asked(call)
    torch_sees_steps = rules.needs_scores or call.wants("logits") or call.criteria.in_torch
    if torch_sees_steps or call.num_beams > 1 or rules.masked_step > 0:
        return 0
    # Drafts make rows uneven. An encoder-decoder and a caller both expect a rectangular cache.
    if len(call.ids) > 1 and (config.is_encoder_decoder or eager.cache_is_visible):
        return 0
    cache, support = split_cache(eager.cache)[0], trust.support(call.model)
    if states_of(cache) or not (support and support.drafts):  # No state can forget a draft.
        return 0
    # A draft must not pass the end of a table of positions, or the length where longrope switches.
    is_rotary = hasattr(config.get_text_config(decoder=True), "rope_parameters")
    limit = eager.longrope_switch or (math.inf if is_rotary else eager.max_positions)
    return count if cache_length(cache) + rules.max_new_tokens + count <= limit else 0
