"""Every FlashInfer route from logits to the same distribution. It has none for greedy.

Its "joint" order is left out: that takes top-p of the whole row, not of what top-k kept.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import flashinfer
import torch
from torch import Tensor

from ..tasks import Task
from . import Route

_CAKE_MAX_K = 1024
_offsets = itertools.count(step=1 << 30)  # Each call in a graph gets its own random numbers.


def routes(task: Task) -> dict[str, Route]:
    temperature, top_k, top_p, min_p = task.filters
    mixed = task.job.mixed
    if not mixed and temperature == 0:
        return {}

    def scaled(logits: Tensor) -> Tensor:
        if mixed:
            return logits / temperature[:, None]
        return logits if temperature == 1 else logits.float() / temperature

    softmaxes = {
        "softmax": lambda logits: flashinfer.softmax(logits, temperature),
        "torch.softmax": lambda logits: scaled(logits).softmax(1, dtype=torch.float32),
    }
    # These dictionaries map the part of a sampler's name before "sampling_from_" to its arguments.
    from_logits: dict[str, tuple[Any, ...]] = {}
    if mixed or top_k:
        from_logits = {"top_k_top_p_": (top_k, top_p)}
        from_probs = dict(from_logits)
        if not mixed and top_p == 1:
            from_probs["top_k_"] = (top_k,)
    elif top_p < 1:
        from_probs = {"top_p_": (top_p,)}
    elif min_p:
        from_probs = {"min_p_": (min_p,)}
    else:
        from_logits = from_probs = {"": ()}

    found: dict[str, Route] = {}
    for prefix, args in from_logits.items():
        found |= _variants("", scaled, f"{prefix}sampling_from_logits", args)
    for name, softmax in softmaxes.items():
        for prefix, args in from_probs.items():
            found |= _variants(f"{name} + ", softmax, f"{prefix}sampling_from_probs", args)
        if not mixed and 0 < top_k <= _CAKE_MAX_K:
            found[f"{name} + cake_sampling"] = partial(_cake, softmax, top_k, top_p)
    return found


def _variants(
    lead: str, prepare: Callable[[Tensor], Tensor], sampler: str, args: tuple[Any, ...]
) -> dict[str, Route]:
    def route(logits: Tensor, deterministic: bool) -> Tensor:
        return getattr(flashinfer.sampling, sampler)(
            prepare(logits), *args, deterministic=deterministic, seed=1, offset=next(_offsets)
        )

    return {
        lead + sampler: partial(route, deterministic=True),
        f"{lead}{sampler}, deterministic=False": partial(route, deterministic=False),
    }


def _cake(softmax: Callable[[Tensor], Tensor], top_k: int, top_p: float, logits: Tensor) -> Tensor:
    from flashinfer import cake_sampling  # Older releases lack it.

    probs = softmax(logits)
    if (route := cake_sampling.cake_sampling_route(probs, top_k)) != "pipeline":
        raise RuntimeError(f"cake_sampling would silently take another route: {route}")
    return cake_sampling.top_k_top_p_sampling_from_probs(
        probs, top_k, top_p, philox_seed=1, philox_offset=next(_offsets)
    )
