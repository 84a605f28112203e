"""What every operation means by a row of logits: its order, its mask and its softmax."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import Status

Row = NDArray[np.float32]
Ids = NDArray[np.intp]


def as_float32(logits: NDArray[Any]) -> Row:
    with np.errstate(over="ignore"):
        return logits.astype(np.float32, copy=False)


def allowed(mask: NDArray[Any], vocab_size: int) -> NDArray[np.bool_]:
    """The tokens that one row of a grammar mask allows. The row holds booleans or 32-bit words."""
    if mask.dtype == bool:
        return mask[:vocab_size].copy()
    bits = np.zeros(vocab_size, bool)
    unpacked = np.unpackbits(mask.astype("<u4").view(np.uint8), bitorder="little")[:vocab_size]
    bits[: len(unpacked)] = unpacked
    return bits


def row_status(scores: Row) -> Status:
    if np.isnan(scores).any():
        return Status.NAN_LOGITS
    return Status.OK if (scores > -np.inf).any() else Status.NO_CANDIDATE


def best_first(scores: Row, count: int | None = None) -> Ids:
    """The best `count` ids: higher score first, then lower id. NaN and -inf are left out."""
    ids = np.flatnonzero(scores > -np.inf)
    if count is not None and 0 < count < len(ids):
        ids = ids[scores[ids] >= np.partition(scores[ids], -count)[-count]]
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def log_weights(scores: Row, temperature: float = 1.0) -> NDArray[np.float64]:
    """Unnormalised log-probabilities: 0 for the best token, even at +inf, and -inf for NaN."""
    best = np.fmax.reduce(scores)
    with np.errstate(invalid="ignore", over="ignore"):
        # Half the difference cannot overflow.
        below = (scores / 2 - best / 2).astype(np.float64) / (temperature / 2)
    return np.where(scores == best, 0.0, np.fmax(below, -np.inf))


def log_softmax(scores: Row, temperature: float = 1.0) -> Row:
    """The row must have a score above -inf."""
    logs = log_weights(scores, temperature)
    return as_float32(logs) - np.float32(np.log(np.exp(logs).sum()))
