"""The definition of `sample` and `probabilities`, a row at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import CHUNK, PROPOSALS, SHORT_LIST, SLAB, TILES, Status
from .logits import Ids, Row, as_float32, best_first, log_softmax, log_weights
from .noise import Noise

_FLOAT32 = np.finfo(np.float32)
_LANES = 32


class Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def valid(self) -> bool:
        return 0 <= self.temperature < np.inf and 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1

    def settled(self, vocab_size: int) -> Filters:
        """Rounded to float32, with top-k 1 for every kind of greedy, and 0 when it is off."""
        temperature, top_p, min_p = (
            float(np.float32(min(value, float(_FLOAT32.max))))
            for value in (self.temperature, self.top_p, self.min_p)
        )
        if min(temperature, top_p) < _FLOAT32.tiny or self.top_k == 1:
            return Filters(top_k=1)
        top_k = self.top_k if 0 < self.top_k < vocab_size else 0
        return Filters(temperature, top_k, top_p, min_p if min_p >= _FLOAT32.tiny else 0.0)


class RowSample(NamedTuple):
    """The defaults are what a row without a token reports."""

    status: Status
    token: int = -1
    logprob: float = -np.inf
    rank: int = 0
    top_tokens: Ids = np.empty(0, np.intp)  # not padded
    top_logprobs: Row = np.empty(0, np.float32)


def row_status(scores: Row, filters: Filters) -> Status:
    if not filters.valid():
        return Status.BAD_PARAMETER
    if np.isnan(scores).any():
        return Status.NAN_LOGITS
    return Status.OK if (scores > -np.inf).any() else Status.NO_CANDIDATE


def filtered(scores: Row, filters: Filters) -> Row:
    """`scores`, with -inf for each token that the settled `filters` drop."""
    logs = log_weights(scores, filters.temperature)
    keep = logs >= np.log(filters.min_p) if filters.min_p else logs > -np.inf
    if filters.top_k or filters.top_p < 1:
        order = best_first(scores, filters.top_k or None)
        if filters.top_p < 1:
            mass = np.exp(logs[order]).cumsum()
            # Undoes top_p's rounding to float32, so that 0.1 of ten equal tokens is one token.
            order = order[: mass.searchsorted(mass[-1] * filters.top_p * (1 - 2**-22)) + 1]
        keep &= np.isin(np.arange(len(scores)), order, kind="table")
    return np.where(keep, scores, -np.inf)


def probabilities_row(scores: Row, filters: Filters) -> Row:
    if row_status(scores, filters):
        return np.zeros_like(scores)
    filters = filters.settled(len(scores))
    weights = np.exp(log_weights(filtered(scores, filters), filters.temperature))
    return as_float32(weights / weights.sum())


def propose(weights: NDArray[np.float64], noise: Noise, attempt: int) -> int:
    """A draw from the unfiltered row in three small races: a tile, a share of it, a token.

    In a race, the runner with the largest weight over an Exp(1) variate wins, which happens with
    probability proportional to its weight. kernels/row/shares.cuh shows how ids are grouped.
    """
    slabs = -(-len(weights) // SLAB)
    tiles, folds = min(slabs, TILES), -(-slabs // TILES)
    shape = (folds, tiles, SLAB // CHUNK // _LANES, _LANES, CHUNK)
    grid = np.concatenate([weights, np.zeros(folds * tiles * SLAB - len(weights))]).reshape(shape)
    race = 1 + 3 * attempt
    # One block of random bits serves a lane's share and its token in the first slab.
    share_times, token_times = noise(race + 1, 4 * np.arange(_LANES) + np.arange(2)[:, None])
    token_times = np.append(token_times, noise(race + 2, np.arange(_LANES, folds * _LANES)))

    tile = np.argmax(grid.sum(axis=(0, 2, 3, 4)) / noise(race, np.arange(tiles)))
    lane = np.argmax(grid[:, tile].sum(axis=(0, 1, 3)) / share_times)
    share = grid[:, tile, :, lane]
    winner = np.argmax(share.ravel() / token_times)
    fold, chunk, offset = np.unravel_index(winner, share.shape)
    return int(np.ravel_multi_index((fold, tile, chunk, lane, offset), shape))


def draw(scores: Row, kept: Row, filters: Filters, noise: Noise) -> int:
    """The first proposal that is kept or, failing that, the winner among the kept tokens."""
    weights = np.exp(log_weights(scores, filters.temperature))
    if not 0 < filters.top_k <= SHORT_LIST:
        for attempt in range(PROPOSALS):
            if kept[token := propose(weights, noise, attempt)] > -np.inf:
                return token
    ids = np.flatnonzero(kept > -np.inf)
    return int(ids[np.argmax(weights[ids] / noise(0, ids))])


def sample_row(
    logits: Row,
    scores: Row,
    filters: Filters,
    noise: Noise,
    logprobs: str | None = None,
    top_logprobs: int = 0,
) -> RowSample:
    """Draw from `scores`, which is `logits` after any bias, penalties and masks."""
    if status := row_status(scores, filters):
        return RowSample(status)
    filters = filters.settled(len(scores))
    if filters.top_k == 1 and logprobs != "filtered":
        token = int(scores.argmax())
    else:
        kept = filtered(scores, filters)
        token = draw(scores, kept, filters, noise)
    if logprobs is None:
        return RowSample(status, token)

    row, temperature = (logits, 1.0) if logprobs == "raw" else (kept, filters.temperature)
    logs = log_softmax(row, temperature)
    rank = 1 + (row[:token] >= row[token]).sum() + (row[token:] > row[token]).sum()
    top = best_first(row, top_logprobs) if top_logprobs else np.empty(0, np.intp)
    return RowSample(status, token, float(logs[token]), int(rank), top, logs[top])
