"""How an enabled model runs a call: on which loop and runner, and what it does if memory runs out.

Idle caches and a graph's larger buffers must never fail a call that plain ``generate`` fits. So the
prompt's pass is tried again without them. So is a whole call that has shown the caller nothing,
at last on transformers' own loop.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from ._loop import generate
from ._replay import graph_key as _shape
from ._replay.cache_transfer import halves, is_usual
from ._replay.call import Call
from ._replay.graph_runner import NO_MEMORY, StaticRunner
from ._replay.obstacle import NO_REMEDY, Obstacle
from ._replay.pool import Replays, any_held, release_all
from ._replay.reachable_code import inner_origin
from ._replay.runner import Runner
from ._replay.versions import CACHE
from ._rules import Rules, needs_torch

_DATA = (
    *(type(None), int, float, str, range, np.generic, np.ndarray, torch.Tensor),
    *(transformers.GenerationConfig, transformers.PreTrainedTokenizerBase),
)
_LEAVE_OUT = "Leave that out to get the graph"


@dataclasses.dataclass
class _Attempt:
    """One try at a call of ``generate``."""

    can_repeat: bool  # even after its loop has begun, since nothing of the caller's sees the steps
    is_last: bool = False  # then it must take no more memory than plain ``generate``
    has_begun: bool = False
    ran_our_loop: bool = False


_ATTEMPT: contextvars.ContextVar[_Attempt] = contextvars.ContextVar("attempt")


class State:
    def __init__(self, replays: Replays) -> None:
        self.replays = replays
        self._warned: set[str] = set()

    def generate(self, model: Any, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`plain` is the model's own ``generate``, which will call `loop`."""
        device = model.device
        if not self.replays.captures(device):
            return plain(model, *args, **kwargs)
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        seeds = generator and generator.get_state()
        # generate expands the fields of `encoder_outputs` in place.
        fields = [(each, dict(each)) for each in kwargs.values() if isinstance(each, dict)]
        token = _ATTEMPT.set(attempt := _Attempt(can_repeat=_is_data([args, kwargs])))
        try:
            while True:
                try:
                    return plain(model, *args, **kwargs)
                except torch.OutOfMemoryError:
                    took_more = release_all(device) or attempt.ran_our_loop
                    is_seen = attempt.has_begun and not attempt.can_repeat
                    if attempt.is_last or is_seen or not took_more:
                        raise
                torch.cuda.empty_cache()  # its blocks would fragment the next attempt's memory
                for given, before in fields:
                    for name, value in before.items():
                        given[name] = value
                if generator:
                    generator.set_state(seeds)
                _ATTEMPT.set(attempt := _Attempt(attempt.can_repeat, is_last=attempt.has_begun))
        finally:
            _ATTEMPT.reset(token)

    def loop(self, model: Any, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`plain` is the decoding loop that ``generate`` has chosen."""
        attempt = _ATTEMPT.get(None) or _Attempt(can_repeat=False)
        attempt.has_begun, self.replays.last_call = True, time.monotonic()
        attempt.can_repeat &= not kwargs.get("synced_gpus")  # the other ranks would not repeat
        if inner_origin(plain) != "transformers.generation.utils":
            cause, remedy = f"{type(model).__name__}, which has a loop of its own", NO_REMEDY
        elif why := self._needs_plain_loop(call := Call.of(model, *args, **kwargs), attempt):
            cause, remedy = why
        else:
            attempt.ran_our_loop = True
            return generate(call, _prefill, functools.partial(self._faster, call, attempt))
        self.replays.reason = f"transformers' own loop runs for {cause}. {remedy}."
        if not kwargs["generation_config"].is_assistant:  # the model that it assists has warned
            self._warn(f"runs transformers' own loop for {cause}. {remedy}.")
        if not attempt.can_repeat:
            self.replays.release(model.device)
        return plain(model, *args, **kwargs)

    def _faster(self, call: Call, attempt: _Attempt, eager: Runner, rules: Rules) -> Any:
        """A runner that takes over from the eager one after the prompt, or that one."""
        replays, device = self.replays, eager.logits.device
        on_obstacle = functools.partial(self._note_obstacle, attempt, device)
        if not replays.graph:
            replays.reason = "it was enabled with graph=False."
        elif not replays.captures(device):
            replays.reason = f"the model is on the {device.type}. Move it to a GPU to get a graph."
        drafts = 0
        try:
            if attempt.is_last:
                raise Obstacle(*NO_MEMORY)
            if _shape.drafts_asked(call):
                _shape.check_call(call, eager.cache)
                drafts = _shape.drafts_for(call, eager, rules)
        except Obstacle as obstacle:
            on_obstacle(obstacle)
            return eager
        if replays.captures(device) or drafts:
            return StaticRunner(replays, call, eager, rules, drafts, on_obstacle)
        return eager

    def _needs_plain_loop(self, call: Call, attempt: _Attempt) -> tuple[str, str] | None:
        """For what transformers' own loop must run, and what the caller can do about that."""
        if cause := call.foreign_mode():
            return cause, NO_REMEDY if cause.startswith("a model") else _LEAVE_OUT
        if call.config.prompt_lookup_num_tokens:
            if len(call.ids) > 1:  # which that loop refuses
                return None
            try:
                self._check_lookup(call)
            except Obstacle as obstacle:
                return f"prompt_lookup_num_tokens, because {obstacle.args[0]}", obstacle.args[1]
        return (f"this call, because {NO_MEMORY[0]}", NO_MEMORY[1]) if attempt.is_last else None

    def _check_lookup(self, call: Call) -> None:
        """The eager runner takes no drafts, so transformers' loop is faster than that."""
        replays, device = self.replays, call.model.device
        version = replays.version_of(call.model, device)
        replays.experts_for(version, 1, 1, _shape.drafts_asked(call))
        _shape.check_call(call, call.model_kwargs.get(CACHE))
        if not replays.captures(device) and needs_torch(call):
            raise Obstacle("each step needs torch, and there is no CUDA graph")

    def _note_obstacle(self, attempt: _Attempt, device: Any, obstacle: Obstacle) -> None:
        if not attempt.can_repeat:  # an eager step that runs out of memory cannot be undone
            self.replays.release(device)
        if self.replays.captures(device):
            self.replays.reason = str(obstacle)
            self._warn(f"runs the model without a CUDA graph, because {obstacle}")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"cupydecode.hf {message}", stacklevel=2)


def _is_data(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _DATA)


def _prefill(call: Call) -> Runner:
    device, cache = call.model.device, call.model_kwargs.get(CACHE)
    if not any_held(device):
        return Runner(call)
    if cache is None or is_usual(cache):
        undo = _checkpoint(call.model_kwargs, cache)
        with contextlib.suppress(torch.OutOfMemoryError):
            return Runner(call)
        undo()
    release_all(device)
    torch.cuda.empty_cache()
    return Runner(call)


def _checkpoint(model_kwargs: dict[str, Any], cache: Any) -> Callable[[], None]:
    """A function that puts back, once, what a pass over the prompt replaces."""
    caches = [] if cache is None else [cache, *halves(cache)]
    layers = [layer for half in caches[1:] for layer in half.layers]
    saved: list[Any] = [(each, dict(each)) for each in (model_kwargs, *map(vars, caches + layers))]
    for _, fields in saved[1:]:
        fields |= {name: fields[name].copy() for name in fields.keys() & {"layers", "is_updated"}}

    def undo() -> None:
        while saved:
            now, before = saved.pop()
            now.clear()
            now.update(before)

    return undo
