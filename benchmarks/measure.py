"""Check a call's output, then time it. An exception is recorded in the results, not raised."""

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


def catch_errors(timer: Callable[P, Outcome]) -> Callable[P, Outcome]:
    """Make `timer` return an `Outcome` with an error where it would raise."""

    @functools.wraps(timer)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> Outcome:
        try:
            return timer(*args, **kwargs)
        except Exception as error:
            return Outcome(error=summary(error))

    return guarded


@catch_errors
def measure(
    call: Call,
    check: Callable[[Any], None] | None = None,
    clock: Callable[[Call], Outcome] = device_time,
) -> Outcome:
    """Time `call`, after one untimed call that warms it up and whose output goes to `check`."""
    output = call(0)
    if check:
        check(output)
    return clock(call)
