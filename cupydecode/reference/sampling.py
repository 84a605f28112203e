"""The definition of `sample` and `probabilities`, a row at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import CHUNK, PROPOSALS, SHORT_LIST, SLAB, TILES, Status
from .filters import Filters, filtered
from .logits import Ids, Row, as_float32, best_first, log_softmax, log_weights, row_status
from .noise import Noise

_LANES = 32


class RowSample(NamedTuple):
    """The defaults are what a row without a token reports."""

    status: Status
    token: int = -1
    logprob: float = -np.inf
    rank: int = 0
    top_tokens: Ids = np.empty(0, np.intp)  # This is not padded.
    top_logprobs: Row = np.empty(0, np.float32)


def probabilities_row(scores: Row, filters: Filters) -> Row:
    if row_status(scores):
        return np.zeros_like(scores)
    filters = filters.normalised(len(scores))
    weights = np.exp(log_weights(filtered(scores, filters), filters.temperature))
    return as_float32(weights / weights.sum())


def propose(weights: NDArray[np.float64], noise: Noise, attempt: int) -> int:
    """A draw from the unfiltered row in three small races: a tile, a share of it, a token.

    In a race, the entrant with the largest weight over an Exp(1) variate wins, which happens with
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
    if status := row_status(scores):
        return RowSample(status)
    filters = filters.normalised(len(scores))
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
