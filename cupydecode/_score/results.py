"""What `score` returns."""

from dataclasses import dataclass
from typing import Any

from .._arguments.checks import integer
from .._arguments.results import Result, Shapes
from .._constants import MAX_TOP_LOGPROBS
from .._runtime import Shape
from .rows import FOR_GREEDY_ROWS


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
    _IF_BAD_PARAMETER = (
        f" (an id is past the vocabulary, or a temperature is not above 0: {FOR_GREEDY_ROWS})"
    )
    _OPTIONAL = ("status",)
    _MAY_REPLACE_PARAMETERS = False

    logprobs: Any = None
    status: Any = None
    ranks: Any = None
    entropy: Any = None
    top_tokens: Any = None
    top_logprobs: Any = None


def result_shapes(rows: Shape, tokens: Shape | None, ranks: Any, entropy: Any, top: Any) -> Shapes:
    """The shape of each field that `score` returns with these arguments."""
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
