"""What `sample` returns."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._arguments.results import Result, Shapes
from .._constants import MAX_TOP_LOGPROBS
from .._params import readers
from .._runtime import Shape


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
    _IF_BAD_PARAMETER = " (an array on the GPU gave them a filter or a step that is out of bounds)"
    _OPTIONAL = "status", "ranks"
    _MAY_REPLACE_PARAMETERS = True  # The kernel has read a row's parameters before it writes.

    tokens: Any
    status: Any = None
    logprobs: Any = None
    ranks: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None


class Outputs(NamedTuple):
    """The arguments of `sample` that say what it returns."""

    logprobs: str | None = None
    top_logprobs: int = 0
    invalid_token: int = -1

    def shapes(self, rows: Shape) -> Shapes:
        shapes = {"tokens": rows, "status": rows}
        if self.logprobs:
            shapes["logprobs"] = shapes["ranks"] = rows
        if self.top_logprobs:
            shapes["top_tokens"] = shapes["top_logprobs"] = (*rows, self.top_logprobs)
        return shapes


def read_outputs(logprobs: Any, top_logprobs: Any, invalid_token: Any) -> Outputs:
    can_cache = type(top_logprobs) is type(invalid_token) is int and type(logprobs) in _PLAIN
    return (_read_cached if can_cache else _read)(logprobs, top_logprobs, invalid_token)


def _read(logprobs: Any, top_logprobs: Any, invalid_token: Any) -> Outputs:
    logprobs = None if logprobs is None else readers.logprobs(logprobs, "logprobs")
    top = readers.integer(top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top and not logprobs:
        raise ValueError('top_logprobs needs logprobs="raw" or "filtered"')
    invalid_token = readers.integer(invalid_token, "invalid_token", -(2**63), 2**63 - 1)
    return Outputs(logprobs, top, invalid_token)


_read_cached = functools.lru_cache(maxsize=256)(_read)
_PLAIN = {type(None), bool, str}
