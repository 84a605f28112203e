"""What a right sampler may keep of a row.

It ranks the tokens by probability, with tied ones in any order, and keeps the first few. The order
of tied tokens does not change the weight at any rank. So every tie rule and every position of the
edges comes down to one number, how many tokens are kept, and that number has a least and a most.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._params.readers import real
from ..reference.logits import Ids, Row, log_weights
from ._inputs import read_filters

Floats = NDArray[np.float64]

# Tokens are tied if their log-probabilities are this close. A division by the temperature or a
# softmax can make them equal in float32.
ROUNDING = 1e-5
# A token with less than this share of the best token's probability may underflow to 0.
NEGLIGIBLE = 1e-30


class Ranking(NamedTuple):
    ids: Ids  # The tokens that are not negligible, best first.
    logs: Floats  # Their log-weights after the temperature, with 0 for the best.
    fewest: int  # The fewest and the most of them that a right sampler keeps.
    most: int
    slack: float  # The caller's slack, with `ROUNDING` added.


def rank(row: Row, slack: float, given: dict[str, Any]) -> Ranking:
    slack = real(slack, "slack", 0, 0.5) + ROUNDING
    temperature, top_k, top_p, min_p = read_filters(given, len(row))
    logs = log_weights(row, temperature)
    ids = np.flatnonzero(logs > math.log(NEGLIGIBLE))
    ids = ids[np.argsort(-row[ids], kind="stable")]
    logs = logs[ids]
    weights = np.exp(logs)
    mass = weights.cumsum()

    def count_kept(k: int, p: float, least_weight: float) -> int:
        by_top_p = int(mass.searchsorted(p * mass[k - 1])) + 1
        return max(1, min(k, by_top_p, int(np.count_nonzero(weights >= least_weight))))

    # The count grows with k, since the ties that top-k keeps add to the mass that top-p divides.
    # So the strictest choice for each filter gives the fewest, and the loosest gives the most.
    k = min(top_k or len(ids), len(ids))
    # Even top_p=1 gets its slack, because a cumulative sum can round up to 1 before the row ends.
    strictest_p = math.inf if given.get("top_p") is None else top_p - slack
    fewest = count_kept(k, strictest_p, min_p * (1 + slack))
    k = with_ties(logs, k)
    most = min(k, with_ties(logs, count_kept(k, top_p + slack, min_p * (1 - slack))))
    return Ranking(ids, logs, fewest, most, slack)


def with_ties(logs: Floats, count: int) -> int:
    """Counts the first `count` tokens, and those that are tied with the last of them."""
    return int(np.count_nonzero(logs >= logs[count - 1] - ROUNDING))
