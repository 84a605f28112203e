"""Check a contender, then time it. What it raises becomes part of the results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from .results import Outcome
from .timing import Call, device_time

P = ParamSpec("P")


def summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


def reported(timer: Callable[P, Outcome]) -> Callable[P, Outcome]:
    @functools.wraps(timer)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Outcome:
        try:
            return timer(*args, **kwargs)
        except Exception as error:
            return Outcome(error=summary(error))

    return guarded


@reported
def measure(
    call: Call,
    check: Callable[[Any], None] | None = None,
    clock: Callable[[Call], Outcome] = device_time,
) -> Outcome:
    """`check` sees what call 0 returns. That call also compiles and allocates."""
    output = call(0)
    if check:
        check(output)
    return clock(call)
