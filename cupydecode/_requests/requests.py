"""Requests as `start` and `start_many` are given them, checked before any slot changes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import integers
from .._grammar import Matcher
from .._params.table import P
from ..reference.thinking import Thinking

_NO_IDS = np.empty(0, np.int32)
_EXACT_IN_INT64 = frozenset(np.dtype(code) for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4"))
_INT32_END = 2**31


@dataclass(slots=True)
class Request(Generic[P]):
    slot: int
    params: P
    max_new: int  # The most tokens that it may generate, `output` included.
    first: int  # Where its prompt starts in `Requests.ids`. Its output follows the prompt.
    prompt_length: int
    output: NDArray[Any]
    seed: int = 0  # This is the seed of `params` in 64 bits, or a new one if that is None.
    thinking: Thinking | None = None  # This is the state after the prompt.
    matcher: Matcher | None = None  # It has followed `output`.


@dataclass(slots=True)
class Requests(Generic[P]):
    each: list[Request[P]]
    ids: NDArray[np.int32]

    def prompt(self, request: Request[P]) -> NDArray[np.int32]:
        return self.ids[request.first :][: request.prompt_length]


def id_row(value: Any, name: str) -> NDArray[Any]:
    """`[n]` or `[1, n]` integers as `[n]` on the host."""
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype in _EXACT_IN_INT64:
        return value
    ids = integers(value, name)
    if not ids.shape or ids.shape[:-1] not in ((), (1,)):
        raise ValueError(f"{name} must have shape [n] or [1, n], got {list(ids.shape)}")
    row = ids.values().ravel()
    if ids.dtype == "uint64":
        _check_range(row, name, 0, _INT32_END, "an id must fit int32")
    return row


def output_row(value: Any, vocab_size: int) -> NDArray[Any]:
    if value is None or (type(value) is tuple and not value):
        return _NO_IDS
    row = id_row(value, "output_ids")
    rule = f"with this vocab_size, an id must be from 0 to {vocab_size - 1}"
    _check_range(row, "output_ids", 0, vocab_size, rule)
    return row.astype(np.int32)  # It is kept, so it must be a copy.


def joined_ids(rows: list[NDArray[Any]]) -> NDArray[np.int32] | None:
    """The rows end to end, or None if an id does not fit int32. One test covers all requests."""
    wide = np.concatenate(rows, dtype=np.int64, casting="unsafe") if rows[1:] else rows[0]
    ids = wide.astype(np.int32)
    return None if np.count_nonzero(ids != wide) else ids


def check_prompt(prompt: NDArray[Any]) -> None:
    _check_range(
        prompt.astype(np.int64), "prompt_ids", -_INT32_END, _INT32_END, "an id must fit int32"
    )


def one_per_request(values: Any, name: str, count: int | None = None) -> list[Any]:
    """An argument of `start_many` as a list. An array is read from a GPU once, not row by row."""
    if getattr(values, "shape", ()) and str(values.dtype) != "object":
        values = integers(values, name).values()
    elif not isinstance(values, Iterable) or isinstance(values, (str, bytes, Mapping)):
        raise TypeError(f"{name} must have an entry for each request, got {type(values).__name__}")
    entries = list(values)
    if count is not None and len(entries) != count:
        raise ValueError(f"{name} must have an entry for each of {count} slots, got {len(entries)}")
    return entries


def _check_range(ids: NDArray[Any], name: str, low: int, end: int, rule: str) -> None:
    if (bad := np.flatnonzero((ids < low) | (ids >= end))).size:
        raise ValueError(f"{name}[{bad[0]}] is {ids[bad[0]]}; {rule}")
