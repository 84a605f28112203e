"""The definition of `save_output_dygraph`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def _inside(
    pool_shape: tuple[int, ...], result_ids: NDArray[Any], step_idx: NDArray[Any]
) -> NDArray[np.bool_]:
    rows, length = pool_shape
    return (
        (result_ids >= 0) & (result_ids < rows) & ((step_idx >= 1) & (step_idx <= length))[:, None]
    )


def check_targets(
    pool_shape: tuple[int, ...], result_ids: NDArray[Any], step_idx: NDArray[Any]
) -> None:
    """Raise for the first live id that points outside the pool."""
    bad = (result_ids >= 0) & ~_inside(pool_shape, result_ids, step_idx)
    if not bad.any():
        return
    slot, j = np.argwhere(bad)[0]
    rows, length = pool_shape
    if result_ids[slot, j] >= rows:
        raise IndexError(
            f"result_ids[{slot}, {j}] is {result_ids[slot, j]}, but all_token_ids has {rows} rows"
        )
    raise IndexError(
        f"step_idx[{slot}] is {step_idx[slot]}; a slot with a result id needs a step from 1 to "
        f"{length}, the length of all_token_ids"
    )


def save_output_dygraph(
    pool: NDArray[Any], tokens: NDArray[Any], result_ids: NDArray[Any], step_idx: NDArray[Any]
) -> None:
    """`tokens` and `step_idx` are `[B]`, and `result_ids` is `[B, J]`."""
    slots, js = np.nonzero(_inside(pool.shape, result_ids, step_idx))
    with np.errstate(over="ignore"):
        pool[result_ids[slots, js], step_idx[slots] - 1] = tokens[slots]
