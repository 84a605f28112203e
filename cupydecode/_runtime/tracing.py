"""What surrounds every public call."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .references import CAPTURED, keep_call

P = ParamSpec("P")
R = TypeVar("R")


def dynamo_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


# This is `torch.compiler.assume_constant_result`, without the import. If torch traced the function,
# it would touch every module, and fail when a lazy one such as CuPy's `cupyx` imports more.
dynamo_is_loaded._dynamo_marked_constant = True  # type: ignore[attr-defined]


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a public call, whose addresses and caches torch.compile cannot follow.

    There it is one graph break. If a CUDA graph captures the call, that graph keeps its memory.
    """
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        if not dynamo_is_loaded():  # loading it would take seconds
            result = function(*args, **kwargs)
        else:
            disabled = disabled or _disable(function, call)
            result = disabled(*args, **kwargs)
        if CAPTURED:
            keep_call(args, kwargs, result)
        return result

    return call


def _disable(function: Callable[P, R], wrapper: Any) -> Any:
    import torch

    # After the break, the wrapper would be compiled as a frame of its own for each new argument.
    torch._dynamo.eval_frame.skip_code(wrapper.__code__)
    return torch.compiler.disable(function)
