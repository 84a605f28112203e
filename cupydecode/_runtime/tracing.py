"""The decorators of the public calls, which make them work under torch.compile and in graphs."""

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
    """Marks a public call. Under torch.compile, which cannot trace it, it is one graph break.

    If a CUDA graph captures the call, that graph keeps the call's arrays alive.
    """
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        run = function
        if dynamo_is_loaded():  # Loading it would take seconds.
            run = disabled = disabled or _disable(function, call)
        result = run(*args, **kwargs)
        if CAPTURED:
            keep_call(args, kwargs, result)
        return result

    return call


def compilable(function: Callable[P, R]) -> Callable[P, R]:
    """As `untraced`, but torch.compile traces a custom op for a call on tensors, with no break."""
    with_break, name = untraced(function), function.__qualname__
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        run = function
        if dynamo_is_loaded():
            if _is_compiling():
                from .._torch import dispatch

                traceable: Callable[P, R] | None = dispatch.traceable(name, args, kwargs)
                return (with_break if traceable is None else traceable)(*args, **kwargs)
            run = disabled = disabled or _disable(function, with_break)
        result = run(*args, **kwargs)  # Going through `with_break` would take longer.
        if CAPTURED:
            keep_call(args, kwargs, result)
        return result

    return call


def _is_compiling() -> bool:
    import torch

    return bool(torch.compiler.is_compiling())


def _disable(function: Any, wrapper: Any) -> Any:
    import torch

    # After the break, the wrapper would be compiled as a frame of its own for each new argument.
    torch._dynamo.eval_frame.skip_code(wrapper.__code__)
    return torch.compiler.disable(function)
