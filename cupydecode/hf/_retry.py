"""Tries a prefill or a whole call again if memory runs out.

Idle caches and a graph's larger buffers must never fail a call that plain ``generate`` fits. So the
prefill is repeated without them. So is a whole call that has shown the caller nothing, and its last
attempt runs on transformers' own loop.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from ._grammar_processor import GrammarProcessor
from ._replay.cache_layers import is_supported, split_cache, states_of
from ._replay.call import CACHE, GenerateCall
from ._replay.pool import any_held, release_all
from ._replay.runner import EagerRunner

# Arguments of these types cannot see a call's steps, as a streamer, a processor or a cache can.
_PASSIVE = (
    *(type(None), int, float, str, range, np.generic, np.ndarray, torch.Tensor),
    *(transformers.GenerationConfig, transformers.PreTrainedTokenizerBase, GrammarProcessor),
)


@dataclasses.dataclass
class Attempt:
    """Describes one try at a call of ``generate``."""

    can_repeat: bool  # It may start again even after its loop has begun.
    is_last: bool = False  # It must take no more memory than plain generate.
    has_begun_loop: bool = False
    ran_our_loop: bool = False


ATTEMPT: contextvars.ContextVar[Attempt] = contextvars.ContextVar("attempt")


def with_retries(generate: Callable[[], Any], device: Any, args: Any, kwargs: Any) -> Any:
    """Returns `generate()`, which is a call of the model's method with `args` and `kwargs`."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
    random_state = generator and generator.get_state()
    # generate expands the fields of `encoder_outputs` in place, so a retry must put them back.
    fields = [(each, dict(each)) for each in kwargs.values() if isinstance(each, dict)]
    token = ATTEMPT.set(attempt := Attempt(can_repeat=_is_passive([args, kwargs])))
    try:
        while True:
            try:
                return generate()
            except torch.OutOfMemoryError:
                took_more_than_plain = release_all(device) or attempt.ran_our_loop
                was_seen = attempt.has_begun_loop and not attempt.can_repeat
                if attempt.is_last or was_seen or not took_more_than_plain:
                    raise
            torch.cuda.empty_cache()  # Cached blocks would fragment the next attempt's memory.
            for given, before in fields:
                for name, value in before.items():
                    given[name] = value
            if generator:
                generator.set_state(random_state)
            ATTEMPT.set(attempt := Attempt(attempt.can_repeat, is_last=attempt.has_begun_loop))
    finally:
        ATTEMPT.reset(token)


def _is_passive(value: Any) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_passive, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PASSIVE)


def prefill_with_retry(call: GenerateCall) -> EagerRunner:
    device, cache = call.model.device, call.model_kwargs.get(CACHE)
    if not any_held(device):
        return EagerRunner(call)
    if cache is None or is_supported(cache):  # Any other cache could not be rolled back.
        saved = []
        with contextlib.suppress(torch.OutOfMemoryError):
            saved = _save_attributes(call.model_kwargs, cache)
            return EagerRunner(call)
        _restore_attributes(saved)
    release_all(device)
    torch.cuda.empty_cache()
    return EagerRunner(call)


def _save_attributes(model_kwargs: Any, cache: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Pairs each dictionary whose entries a prefill replaces or updates with a copy of it."""
    caches = [] if cache is None else [cache, *split_cache(cache)]
    layers = [layer for part in caches[1:] for layer in part.layers]
    states = {id(each) for part in caches[1:] for each in states_of(part).values()}

    def copied(value: Any) -> Any:
        if type(value) is dict:
            return {key: copied(each) for key, each in value.items()}
        if type(value) is list:
            return value.copy()
        return value.clone() if id(value) in states else value

    saved = [(fields, copied(fields)) for fields in map(vars, caches + layers)]
    return [(model_kwargs, dict(model_kwargs)), *saved]


def _restore_attributes(saved: list[tuple[Any, dict[str, Any]]]) -> None:
    while saved:  # A copy that stayed in the list would keep its tensors alive.
        now, before = saved.pop()
        now.clear()
        now.update(before)
