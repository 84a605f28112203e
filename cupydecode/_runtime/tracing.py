"""Keep torch.compile out of the public calls, whose addresses and caches it cannot follow."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """Under torch.compile, `function` is one graph break, and runs as it does anywhere else."""
    disabled: Callable[P, R] | None = None

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal disabled
        if "torch._dynamo" not in sys.modules:  # loading it would take seconds
            return function(*args, **kwargs)
        if disabled is None:
            disabled = _disable(function, call)
        return disabled(*args, **kwargs)

    return call


def _disable(function: Callable[P, R], wrapper: Any) -> Any:
    import torch

    # After the break, the wrapper would be compiled as a frame of its own for each new argument.
    torch._dynamo.eval_frame.skip_code(wrapper.__code__)
    return torch.compiler.disable(function)
