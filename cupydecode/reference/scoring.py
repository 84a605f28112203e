"""The definition of `score` and of its gradient, a row at a time.

`scores` is a row of logits after its mask, or a shard of one. Ids count from its first column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Status
from .logits import Ids, Row, as_float32, best_first, log_weights, row_status

Reals = NDArray[np.float64]


class Softmax(NamedTuple):
    """The three numbers from which a row's logprobs, entropy and gradient follow."""

    best: float
    log_total: float  # The log of the sum of exp((x - best) / temperature).
    entropy: float  # In nats.

    @staticmethod
    def of(scores: Row, temperature: float) -> Softmax:
        logs = log_weights(scores, temperature)
        weights = np.exp(logs)
        total = weights.sum()
        entropy_sum = weights @ np.where(weights > 0, -logs, 0)  # An impossible token adds nothing.
        return Softmax(float(scores.max()), np.log(total), np.log(total) + entropy_sum / total)

    def logprobs(self, scores: Row, temperature: float) -> Row:
        logs = log_weights(np.append(np.float32(self.best), scores), temperature)[1:]
        return as_float32(logs) - np.float32(self.log_total)


class RowScore(NamedTuple):
    status: Status
    softmax: Softmax
    logprobs: Row
    ranks: Ids
    top_tokens: Ids
    top_logprobs: Row

    @property
    def entropy(self) -> float:
        return self.softmax.entropy


def is_padding(ids: Ids) -> bool:
    return bool(len(ids) and (ids < 0).all())


def pick(scores: Row, ids: Ids) -> Row:
    """The scores of `ids`, and -inf for those outside the row."""
    picked = np.full(len(ids), -np.inf, np.float32)
    inside = (ids >= 0) & (ids < len(scores))
    picked[inside] = scores[ids[inside]]
    return picked


def count_ahead(scores: Row, ids: Ids, picked: Row) -> Ids:
    """How many possible tokens come before each id, whose score is given."""
    # Complex numbers sort by their real part first: a higher score, then a lower id.
    reaching = np.flatnonzero((scores > -np.inf) & (scores >= picked.min(initial=np.inf)))
    return np.sort(1j * reaching - scores[reaching]).searchsorted(1j * ids - picked)


def blank(status: Status, ids: Ids, top: int) -> RowScore:
    """The results of a row that has a bad status, or is padding."""
    fill = np.nan if status else 0
    logprobs, nothing = as_float32(np.where(ids < 0, 0, fill)), np.full(top, fill - np.inf, "f")
    return RowScore(status, Softmax(0, fill, fill), logprobs, 0 * ids, np.full(top, -1), nothing)


def report(
    softmax: Softmax, temperature: float, ids: Ids, picked: Row, ahead: Ids, best: Ids, top: Row
) -> RowScore:
    """A row's results.

    `picked` holds the scores of `ids`, and `ahead` counts the better tokens for each. `best` holds
    the best ids, and `top` their scores.
    """
    logprobs = np.where(ids < 0, 0, softmax.logprobs(picked, temperature))
    ranks = np.where(ids < 0, 0, 1 + ahead)
    return RowScore(Status.OK, softmax, logprobs, ranks, best, softmax.logprobs(top, temperature))


def best_ids(scores: Row, count: int) -> Ids:
    """The best `count` ids, padded with -1."""
    best = best_first(scores, count) if count else np.empty(0, np.intp)
    return np.append(best, np.full(count - len(best), -1))


def score_row(scores: Row, temperature: float, ids: Ids, ranked: bool, top: int) -> RowScore:
    if is_padding(ids):
        return blank(Status.OK, ids, top)
    if status := row_status(scores):
        return blank(status, ids, top)
    picked, best = pick(scores, ids), best_ids(scores, top)
    ahead = count_ahead(scores, ids, picked) if ranked else 0 * ids
    softmax = Softmax.of(scores, temperature)
    return report(softmax, temperature, ids, picked, ahead, best, pick(scores, best))


def gradient(
    scores: Row, softmax: Softmax, temperature: float, ids: Ids, weights: Reals, of_entropy: float
) -> Reals:
    """The gradient of ``weights @ logprobs[ids] + of_entropy * entropy`` in `scores`."""
    logs = softmax.logprobs(scores, temperature).astype(np.float64)
    with np.errstate(invalid="ignore"):  # The weights may be infinite.
        surprise = np.where(logs > -np.inf, logs + softmax.entropy, 0)
        result = -np.exp(logs) * (weights.sum() + of_entropy * surprise)
        inside = (ids >= 0) & (ids < len(scores))
        np.add.at(result, ids[inside], weights[inside])
    return np.asarray(result / temperature)
