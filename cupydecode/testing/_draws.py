"""Check many draws from one row, by counting how many fall in each of many sets of tokens."""

# Why a right sampler fails less than once in a billion calls.
#
# A sampler is right if its draws are independent, and each comes from a set of tokens that
# `assert_kept` accepts, with probabilities within a factor exp(slack) of their weights' shares.
# The set may change from draw to draw, as it does when ties are broken at random.
#
# 1. Every such set holds the `certain` best tokens, and none after the `possible` best but
#    negligible ones. A negligible token is drawn with a chance below 2 * n * V * 1e-30 in n draws,
#    which is below 1e-10 for any arrays that fit in memory.
# 2. The set's weight lies between that of the `fewest` and of the `most` best tokens. This bounds
#    each token's probability in every draw, and sums of those bounds hold for any set of tokens.
# 3. Given which draws fell on certain tokens, those draws are independent, and their probabilities
#    are proportional to the weights, wherever the edge is. This gives a second, tighter bound.
#    `margin` covers the factor exp(slack) twice, for a token and for the sum that divides it, and
#    the change in weight from a swap of nearly tied tokens.
# 4. Let n independent draws each fall in a set with probability at most p. By the Chernoff bound,
#    a share s > p or more of them does so with a chance of at most exp(-n * KL(s, p)), for any n.
#    The same holds below a lower bound.
# 5. The sets depend only on the row and the filters. Steps 2 and 3 each compare two sides of every
#    set, and each comparison gets an equal part of `_FALSE_ALARMS`. By the union bound, the whole
#    chance is at most 2 * 4e-10 + 1e-10.

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..reference.logits import Ids
from ._inputs import name_tokens, read_logits, read_tokens
from ._ranking import NEGLIGIBLE, ROUNDING, Floats, rank, with_ties

_FALSE_ALARMS = 4e-10  # This is the most for one call of `_find_misfit`.


def assert_draws(tokens: Any, logits: Any, *, slack: float = 1e-3, **filters: Any) -> None:
    """Assert that tokens follow the distribution that `cupydecode.sample` draws from.

    Ties may be broken in any way, and all tied tokens may be kept. A right sampler fails less than
    once in a billion calls, for any number of draws. More draws find smaller faults.

    Parameters
    ----------
    tokens : int [n], [n, 1] or [1, n]
        Independent draws from the row. Of any library and device.
    logits : float [V] or [1, V]
        The row that the sampler was given. Of any library and device.
    slack : float
        As in `assert_kept`. Each probability may also be off by this share of its value.
    **filters
        `temperature`, `top_k`, `top_p` and `min_p`, each one number, as in `cupydecode.sample`.

    Raises
    ------
    AssertionError
        Names tokens that are drawn too often or too seldom, with their share of the draws and the
        share that they should have.

    Examples
    --------
    >>> row = np.log([0.6, 0.2, 0.1, 0.1])
    >>> tokens = np.random.default_rng(0).choice(2, 10_000, p=[0.75, 0.25])
    >>> assert_draws(tokens, row, top_k=2)
    >>> assert_draws([0, 1] * 500, row, top_k=2)
    Traceback (most recent call last):
    AssertionError: the sampler draws token 1 too often: 500 of 1,000 draws.
    That is a share of 0.5, and a right sampler's probability is at most 0.251.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    row = read_logits(logits)
    counts = np.bincount(read_tokens(tokens, len(row)), minlength=len(row))
    ids, logs, fewest, most, slack = rank(row, slack, filters)
    possible = with_ties(logs, most)
    best_optional = logs[fewest] if fewest < len(ids) else -math.inf
    certain = int(np.count_nonzero(logs - ROUNDING > best_optional))
    ids, weights = ids[:possible], np.exp(logs[:possible])

    if len(dropped := np.setdiff1d(np.flatnonzero(counts), ids, assume_unique=True)):
        raise AssertionError(
            f"the sampler draws {name_tokens(dropped)} in {counts[dropped].sum():,} of "
            f"{counts.sum():,} draws.\nA right sampler's probability is 0, or below {NEGLIGIBLE}. "
            f"The best logit there is {row[dropped].max():g}, and the lowest that may be drawn is "
            f"{row[ids[-1]]:g}."
        )

    margin = math.exp(2 * slack)
    lower, upper = weights / weights[:most].sum(), weights / weights[:fewest].sum()
    lower[certain:] = 0
    fault = _find_misfit(ids, counts, lower / margin, upper * margin, "draws")
    if not fault and 1 < certain < possible:
        shares = weights[:certain] / weights[:certain].sum()
        among = f"draws of the {certain:,} best tokens"
        fault = _find_misfit(ids[:certain], counts, shares / margin, shares * margin, among)
    if fault:
        raise AssertionError(fault)


def _find_misfit(ids: Ids, counts: Ids, lower: Floats, upper: Floats, among: str) -> str | None:
    """Describes the set of `ids` whose count fits its bounds worst, unless chance explains it.

    `ids` are ranked, and `lower` and `upper` bound the probability of each. The sets are runs of
    tokens. Runs by rank show a wrong temperature or edge, and runs by id show a wrong index.
    """
    if not (draws := int(counts[ids].sum())):
        return None
    orders = np.stack([np.arange(len(ids)), np.argsort(ids)])
    seen, least, most = (_run_sums(each[orders]) for each in (counts[ids], lower, upper))
    shares = seen / draws
    nearest = shares.clip(least, most)
    divergence = _kl_divergence(shares, nearest)
    order, run = np.unravel_index(divergence.argmax(), divergence.shape)
    if draws * divergence[order, run] <= math.log(2 * divergence.size / _FALSE_ALARMS):
        return None

    start, length = _run_bounds(len(ids), int(run))
    share, bound = shares[order, run], nearest[order, run]
    how, side = ("often", "most") if share > bound else ("seldom", "least")
    return (
        f"the sampler draws {name_tokens(ids[orders[order, start : start + length]])} too {how}: "
        f"{seen[order, run]:,} of {draws:,} {among}.\nThat is a share of {share:.3g}, and a right "
        f"sampler's probability is at {side} {bound:.3g}."
    )


def _block_starts(size: int) -> list[Ids]:
    """For each width of 1, 2, 4 and so on below `size`, where the blocks of that width start."""
    return [np.arange(0, size, 1 << level) for level in range((size - 1).bit_length())]


def _run_sums(values: NDArray[Any]) -> NDArray[Any]:
    """The sums over each block, each prefix and each suffix of the last axis, in that order."""
    # A difference of two cumulative sums would lose a small probability to rounding.
    blocks = [np.add.reduceat(values, each, axis=1) for each in _block_starts(values.shape[1])]
    return np.hstack([*blocks, values.cumsum(axis=1), values[:, ::-1].cumsum(axis=1)])


def _run_bounds(size: int, run: int) -> tuple[int, int]:
    """The start and the length of the run that has this place in `_run_sums`."""
    for level, starts in enumerate(_block_starts(size)):
        if run < len(starts):
            return run << level, 1 << level
        run -= len(starts)
    return (0, run + 1) if run < size else (2 * size - run - 1, run - size + 1)


def _kl_divergence(s: Floats, p: Floats) -> Floats:
    """KL(s, p) for two coins that land heads with these probabilities."""
    with np.errstate(divide="ignore", invalid="ignore"):
        heads, tails = s * np.log(s / p), (1 - s) * (np.log1p(-s) - np.log1p(-p))
    return np.where(s > 0, heads, 0) + np.where(s < 1, tails, 0)
