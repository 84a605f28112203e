"""What `score` returns, and the arrays that a call fills."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._arguments.checks import apart, integer
from .._arguments.results import DTYPES, Result, target
from .._constants import MAX_TOP_LOGPROBS
from .._runtime import Shape, View
from .rows import Rows

FIELDS = ("logprobs", "status", "ranks", "entropy", "top_tokens", "top_logprobs")
Shapes = dict[str, Shape]
Arrays = dict[str, View | None]


@dataclass(eq=False, repr=False)
class Score(Result):
    """The result of `score`, for logits of shape `[..., V]`. Fields not asked for are None.

    Attributes
    ----------
    logprobs : float32, shaped like `tokens`
        0 for a negative id, and otherwise NaN in a row with a bad status.
    status : int32 [...]
        A `Status` for each row.
    ranks : int32, shaped like `tokens`
        1 for the row's best token; 0 for a negative id, and in a row with a bad status.
    entropy : float32 [...]
        In nats.
    top_tokens, top_logprobs : int64 and float32 [..., n]
        The best n, best first, padded with -1 and -inf.

    Examples
    --------
    >>> import numpy as np
    >>> score(np.array([[0.0, 0], [np.nan, 0]]), [1, 1])
    Score(logprobs=[-0.6931, nan], status=[0, 1])
    """

    _FAILURE = "score met bad rows"

    logprobs: Any = None
    status: Any = None
    ranks: Any = None
    entropy: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None


def result_shapes(rows: Shape, tokens: Shape | None, ranks: Any, entropy: Any, top: Any) -> Shapes:
    """Of the fields that a call returns."""
    if ranks not in (False, True) or entropy not in (False, True):
        raise TypeError(f"ranks and entropy must be True or False, got {ranks!r} and {entropy!r}")
    shapes = {}
    if tokens is not None:
        shapes["logprobs"] = tokens
    if ranks:
        if tokens is None:
            raise ValueError("ranks=True needs tokens to rank")
        shapes["ranks"] = tokens
    if entropy:
        shapes["entropy"] = rows
    if count := integer(top, "top_logprobs", 0, MAX_TOP_LOGPROBS):
        shapes["top_tokens"] = shapes["top_logprobs"] = (*rows, count)
    return shapes | {"status": rows}


def result_arrays(rows: Rows, shapes: Shapes, out: Score | None = None) -> Arrays:
    """New arrays or those of `out`, and None for each other field."""
    arrays: Arrays = dict.fromkeys(FIELDS)
    if out is None:
        for name, shape in shapes.items():
            arrays[name] = rows.logits.place.result(shape, DTYPES[name], name)
        return arrays
    if not isinstance(out, Score):
        raise TypeError(f"out must be a Score, such as Score(logprobs), got {type(out).__name__}")
    read = rows.logits, rows.tokens, rows.bitmask, rows.temperatures
    for name, shape in shapes.items():
        if (given := getattr(out, name)) is not None:
            array = target(rows.logits, given, name, shape)
            apart(array, *read, *arrays.values())
            arrays[name] = array
        elif name != "status":
            raise ValueError(f"out.{name} is None, but this call returns {name}")
    return arrays
