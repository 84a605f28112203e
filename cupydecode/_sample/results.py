"""What `sample` returns."""

import functools
from dataclasses import dataclass
from typing import Any

from .._arguments.results import Result, Shapes
from .._constants import LOGPROB_MODES, MAX_TOP_LOGPROBS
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


class Outputs:
    """The checked arguments of `sample` that say what it returns."""

    def __init__(self, logprobs: Any, top_logprobs: Any, invalid_token: Any) -> None:
        self.logprobs = None if logprobs is None else readers.logprobs(logprobs, "logprobs")
        self.top_logprobs = readers.integer(top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise ValueError('top_logprobs needs logprobs="raw" or "filtered"')
        self.invalid_token = readers.integer(invalid_token, "invalid_token", -(2**63), 2**63 - 1)
        self.kernel_fields = {
            "logprobs_mode": LOGPROB_MODES[self.logprobs],
            "top_count": self.top_logprobs,
            "invalid_token": self.invalid_token,
        }

    def shapes(self, rows: Shape) -> Shapes:
        shapes = {"tokens": rows, "status": rows}
        if self.logprobs:
            shapes["logprobs"] = shapes["ranks"] = rows
        if self.top_logprobs:
            shapes["top_tokens"] = shapes["top_logprobs"] = (*rows, self.top_logprobs)
        return shapes


_cached_outputs = functools.lru_cache(maxsize=256)(Outputs)
_PLAIN = {type(None), bool, str}


def read_outputs(logprobs: Any, top_logprobs: Any, invalid_token: Any) -> Outputs:
    can_cache = type(top_logprobs) is type(invalid_token) is int and type(logprobs) in _PLAIN
    return (_cached_outputs if can_cache else Outputs)(logprobs, top_logprobs, invalid_token)
