"""Check the arguments, which may be of any library and device, and copy them to NumPy."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import integers
from .._params import SamplingParams
from .._runtime import View, view
from ..reference.filters import Filters
from ..reference.logits import Ids, Row, as_float32


def read_logits(value: Any) -> Row:
    array = view(value, "logits")
    if array.kind == "?" and array.dtype.startswith("float"):  # This is float8 or a long double.
        held = array.array
        array = view(held.float() if hasattr(held, "float") else as_float32(held), "logits")
    if array.kind not in "fiu":
        raise TypeError(f"logits must hold real numbers, got {array.dtype}")
    row = as_float32(_one_row(array))
    if len(nans := np.flatnonzero(np.isnan(row))):
        raise ValueError(f"logits holds NaN for {name_tokens(nans)}, so it has no distribution")
    if not (row > -np.inf).any():
        raise ValueError("logits has no token above -inf, so it has no distribution")
    return row


def read_kept(value: Any, vocab_size: int) -> NDArray[np.bool_]:
    array = view(value, "kept")
    if array.kind != "b":
        raise TypeError(
            f"kept must hold booleans, got {array.dtype}; "
            "pass probabilities > 0, or filtered_logits > -inf"
        )
    if len(kept := _one_row(array)) != vocab_size:
        raise ValueError(f"kept must have the {vocab_size} columns of logits, got {len(kept)}")
    return kept


def read_tokens(value: Any, vocab_size: int) -> Ids:
    array = integers(value, "tokens")
    if array.shape not in ((array.size,), (array.size, 1), (1, array.size)):
        raise ValueError(f"tokens must have shape [n], [n, 1] or [1, n], got {list(array.shape)}")
    if not array.size:
        raise ValueError("tokens is empty; it must hold many draws from the row")
    tokens = array.values().ravel()
    if len(outside := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise ValueError(
            f"tokens must be ids from 0 to {vocab_size - 1}, got {name_tokens(np.unique(outside))}"
        )
    return tokens.astype(np.intp)


def read_filters(given: dict[str, Any], vocab_size: int) -> Filters:
    require_filter_names(given)
    return Filters.of(SamplingParams(**given)).normalised(vocab_size)


def require_filter_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in Filters._fields:
            raise TypeError(f"{name!r} is not a filter; expected one of {Filters._fields}")


def name_tokens(ids: NDArray[Any]) -> str:
    """Lists the first few ids for a message."""
    listed = ", ".join(map(str, ids[:6].tolist()))
    if len(ids) == 1:
        return f"token {listed}"
    return f"tokens {listed}" + (f" and {len(ids) - 6:,} more" if len(ids) > 6 else "")


def _one_row(array: View) -> NDArray[Any]:
    if array.shape not in ((array.size,), (1, array.size)):
        raise ValueError(
            f"{array.name} must be one row, of shape [V] or [1, V]; got {list(array.shape)}"
        )
    return array.values().ravel()
