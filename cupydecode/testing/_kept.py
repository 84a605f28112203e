"""Check the set of tokens that a sampler's filters keep."""

from typing import Any

import numpy as np

from ..reference.logits import Ids
from ._inputs import name_tokens, read_kept, read_logits
from ._ranking import ROUNDING, rank


def assert_kept(kept: Any, logits: Any, *, slack: float = 1e-3, **filters: Any) -> None:
    """Assert that a sampler keeps the tokens that `cupydecode.sample`'s filters define.

    Ties may be broken in any way, and all tied tokens may be kept. A token with less than 1e-30 of
    the best token's probability may be kept or dropped. That includes every token at -inf.

    Parameters
    ----------
    kept : bool [V] or [1, V]
        True for each token that the sampler keeps. Of any library and device.
    logits : float [V] or [1, V]
        The row that the sampler was given. Of any library and device.
    slack : float
        How far rounding may move an edge: `top_p` by this much, and `min_p` by this share of its
        value. `top_k` has no slack.
    **filters
        `temperature`, `top_k`, `top_p` and `min_p`, each one number, as in `cupydecode.sample`.

    Raises
    ------
    AssertionError
        Names the tokens that are wrongly kept or dropped, and their share of the probability after
        the temperature.

    Examples
    --------
    >>> row = np.log([0.5, 0.2, 0.2, 0.1])
    >>> assert_kept([True, False, True, False], row, top_p=0.6)
    >>> assert_kept([True, True, True, False], row, top_p=0.6)
    >>> assert_kept([True, False, False, False], row, top_p=0.6)
    Traceback (most recent call last):
    AssertionError: the sampler wrongly drops token 1, with probability 0.2.
    It keeps 1 of 4 tokens, and a right sampler keeps 2 to 3.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    row = read_logits(logits)
    flags = read_kept(kept, len(row))
    ids, logs, fewest, most, _ = rank(row, slack, filters)
    inside, outside = np.flatnonzero(flags[ids]), np.flatnonzero(~flags[ids])

    def describe(ranks: Ids) -> str:
        share = np.exp(logs[ranks]).sum() / np.exp(logs).sum()
        return f"{name_tokens(ids[ranks])}, with probability {share:.3g}"

    if len(inside) < fewest:
        fault = f"wrongly drops {describe(outside[: fewest - len(inside)])}"
    elif len(inside) > most:
        fault = f"wrongly keeps {describe(inside[most:])}"
    elif len(skipped := outside[logs[outside] - ROUNDING > logs[inside[-1]]]):
        fault = f"drops {describe(skipped)}, but keeps the less likely {describe(inside[-1:])}"
    else:
        return
    right = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    counted = "tokens" if len(ids) == len(row) else "tokens that are not negligible"
    raise AssertionError(
        f"the sampler {fault}.\n"
        f"It keeps {len(inside):,} of {len(ids):,} {counted}, and a right sampler keeps {right}."
    )
