"""How a row's results follow from a summary of each of its shards."""

from typing import Any, NamedTuple

import numpy as np

from .._constants import Status
from . import scoring
from .filters import Filters, filtered
from .logits import Ids, Row, log_weights, row_status
from .noise import Noise
from .sampling import RowSample


class Summary(NamedTuple):
    """Named like a Score's fields, but with scores in place of log-probabilities."""

    status: Status
    softmax: scoring.Softmax
    logprobs: Row
    top_tokens: Ids
    top_logprobs: Row
    width: int

    @property
    def entropy(self) -> float:
        return self.softmax.entropy


def summarise(
    scores: Row, first: int, width: int, temperature: float, ids: Ids, top: int
) -> Summary:
    """The summary of one row of the shard that starts at the id `first`."""
    padding = scoring.is_padding(ids)
    status = Status.OK if padding else row_status(scores)
    if padding or status:
        blank = scoring.blank(status, ids, top)
        return Summary(status, blank.softmax, blank.logprobs, *blank[-2:], width)
    best, softmax = scoring.best_ids(scores, top), scoring.Softmax.of(scores, temperature)
    picked, top_scores = scoring.pick(scores, ids - first), scoring.pick(scores, best)
    return Summary(status, softmax, picked, np.where(best < 0, -1, first + best), top_scores, width)


# Below, `parts` is a structured array: a Summary for each shard of a row.


def merged_status(parts: Any) -> Status:
    if (parts["width"] != parts["width"][0]).any():
        return Status.BAD_PARAMETER
    order = Status.BAD_PARAMETER, Status.NAN_LOGITS, Status.OK, Status.NO_CANDIDATE
    return next(status for status in order if status in parts["status"])


def picked(parts: Any, ids: Ids) -> Row:
    """The score of each id. The other shards give -inf or NaN for it."""
    return np.where(ids < 0, -np.inf, np.fmax.reduce(parts["logprobs"]))


def listed(parts: Any) -> tuple[Ids, Row]:
    """Every id that a shard lists, in ascending order, and their scores."""
    ids, scores = parts["top_tokens"].ravel(), parts["top_logprobs"].ravel()
    order = np.argsort(ids)[np.count_nonzero(ids < 0) :]
    return ids[order].astype(np.intp), scores[order]


def softmax(parts: Any, temperature: float) -> scoring.Softmax:
    best, log_total, entropy = parts["softmax"][parts["status"] == Status.OK].T
    logs = log_weights(best, temperature) + log_total
    weights = np.exp(logs)
    total, entropy_sum = weights.sum(), weights @ np.where(weights > 0, entropy - logs, 0)
    return scoring.Softmax(float(best.max()), np.log(total), np.log(total) + entropy_sum / total)


def score_row(parts: Any, temperature: float, ids: Ids, top: int) -> scoring.RowScore:
    """Merges a row's results. The ranks are 1 or 0, until the shards add their better tokens."""
    if (status := merged_status(parts)) or scoring.is_padding(ids):
        return scoring.blank(status, ids, top)
    candidates, scores = listed(parts)
    best = scoring.best_ids(scores, top)
    tops = np.append(candidates, -1)[best], scoring.pick(scores, best)
    found = picked(parts, ids), 0 * ids, *tops
    return scoring.report(softmax(parts, temperature), temperature, ids, *found)


def sample_row(parts: Any, filters: Filters, noise: Noise, vocab_size: int) -> RowSample:
    """Draws from the shards' lists. The filters must keep no more tokens than one shard lists."""
    if status := merged_status(parts):
        return RowSample(status)
    ids, scores = listed(parts)
    filters = filters.normalised(vocab_size)
    kept = filtered(scores, filters) > -np.inf
    weights = np.exp(log_weights(scores, filters.temperature))
    return RowSample(status, int(ids[kept][np.argmax(weights[kept] / noise(0, ids[kept]))]))
