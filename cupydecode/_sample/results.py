"""What `sample` returns, and the arrays that a call fills."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from .._arguments.checks import apart, apart_or_same, integer
from .._arguments.results import DTYPES, Result, target
from .._constants import LOGPROB_MODES, MAX_TOP_LOGPROBS
from .._runtime import Shape, View
from .batch import aligned

FIELDS = ("tokens", "status", "logprobs", "ranks", "top_tokens", "top_logprobs")
Report = tuple[str | None, int, int]  # logprobs, top_logprobs and invalid_token


@dataclass(eq=False, repr=False)
class Sample(Result):
    """The result of `sample`, for logits of shape `[..., V]`. Fields not asked for are None.

    Attributes
    ----------
    tokens : int64 [...]
    status : int32 [...]
        A `Status` for each row.
    logprobs : float32 [...]
        Of each token; -inf for a row with a bad status.
    ranks : int32 [...]
        1 for the row's best token; 0 for a row with a bad status.
    top_tokens, top_logprobs : int64 and float32 [..., n]
        The best n, best first, padded with -1 and -inf.

    Examples
    --------
    >>> import numpy as np
    >>> sample(np.array([[0.0, 1], [np.nan, 0]]), temperature=0)
    Sample(tokens=[1, -1], status=[0, 1])
    """

    _FAILURE = "sample found no token"

    tokens: Any
    status: Any = None
    logprobs: Any = None
    ranks: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None


def read_report(logprobs: Any, top_logprobs: Any, invalid_token: Any) -> Report:
    if logprobs is not None and not (isinstance(logprobs, str) and logprobs in LOGPROB_MODES):
        raise ValueError(f"logprobs must be one of {tuple(LOGPROB_MODES)}, got {logprobs!r}")
    top = integer(top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not logprobs:
        raise ValueError('top_logprobs needs logprobs="raw" or "filtered"')
    return logprobs, top, integer(invalid_token, "invalid_token", -(2**63), 2**63 - 1)


def result_arrays(arguments: dict[str, Any], report: Report, out: Sample | None) -> dict[str, Any]:
    """The arrays to fill, or None, in the order of `Sample`."""
    if out is not None and not isinstance(out, Sample):
        raise TypeError(f"out must be a Sample, such as Sample(tokens), got {type(out).__name__}")
    logits = arguments["logits"]
    results: dict[str, Any] = dict.fromkeys(FIELDS)
    for name, shape in _cached_shapes(logits.shape, report[0], report[1]).items():
        if out is None:
            results[name] = logits.place.result(shape, DTYPES[name], name)
        elif (given := getattr(out, name)) is not None:
            results[name] = target(logits, given, name, shape)
        elif name not in ("status", "ranks"):
            raise ValueError(f"out.{name} is None, but this call returns {name}")
    if out is not None:
        _check_apart(results, arguments)
    return results


def result_shapes(logits: Shape, logprobs: str | None, top: int) -> dict[str, Shape]:
    names, rows = FIELDS[: 6 if top else 4 if logprobs else 2], logits[:-1]
    return {name: (*rows, top) if name.startswith("top") else rows for name in names}


_cached_shapes = functools.lru_cache(maxsize=256)(result_shapes)


def _check_apart(results: dict[str, View | None], arguments: dict[str, Any]) -> None:
    """A row's result may replace its own parameter, which it has read by then, and nothing else."""
    written = [array for array in results.values() if array]
    parameters = [array for array in list(arguments.values())[2:] if type(array) is View]
    for index, result in enumerate(written):
        apart(result, arguments["logits"], arguments["bitmask"], *written[:index])
        for array in parameters:
            if result.overlaps(array):
                apart_or_same(result, aligned(array, arguments["logits"].shape[:-1]))
