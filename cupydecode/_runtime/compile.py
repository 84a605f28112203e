"""Send the calls that torch.compile meets to their custom ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .tracing import dynamo_is_loaded, untraced

P = ParamSpec("P")
R = TypeVar("R")


def _is_compiling() -> bool:
    import torch

    return bool(torch.compiler.is_compiling())


def compilable(function: Callable[P, R]) -> Callable[P, R]:
    """While torch traces a call on tensors, `function` gives way to its twin in `_torch`."""
    eager, name = untraced(function), function.__qualname__

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if dynamo_is_loaded() and _is_compiling():
            from .._torch import twins

            twin: Any = twins.twin(name, args, kwargs)
            if twin is not None:
                return twin(*args, **kwargs)  # type: ignore[no-any-return]
        return eager(*args, **kwargs)

    return call
