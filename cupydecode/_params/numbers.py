"""Checks of single numbers. Each message names the argument."""

from __future__ import annotations

import numbers
import operator
import sys
from typing import Any

import numpy as np

# What `sample` and `SamplingParams` accept: floats bound a real parameter, and ints an integer one.
BOUNDS: dict[str, tuple[Any, Any]] = {
    "temperature": (0.0, sys.float_info.max),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "top_k": (-(2**63), 2**64 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "step": (0, 2**64 - 1),
}


def integer(value: Any, name: str, low: int, high: int) -> int:
    """`value` as an int from `low` to `high`, both included."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def real(value: Any, name: str, low: float, high: float) -> float:
    """`value` as a float from `low` to `high`, both included."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number: Any = value.item() if isinstance(value, np.generic) else value
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return float(value)
