"""Record a step's tokens in a pool of outputs."""

from typing import Any

from .._arguments.checks import (
    first_rows,
    integers,
    on_same_device,
    per_row,
    require_no_overlap,
    writable,
)
from .._runtime import Kernel, View, untraced
from ..reference import save_output_dygraph as reference

_KERNEL = Kernel("blocks/save_output_dygraph.cu", "save_output_dygraph")
_THREADS = 128


@untraced
def save_output_dygraph(
    all_token_ids: Any, tokens: Any, result_ids: Any, step_idx: Any, *, check: bool = True
) -> None:
    """Write each slot's newest token into the rows of a pool that the slot feeds.

    For each slot b and each ``r = result_ids[b, j]`` that is not negative, in place:
    ``all_token_ids[r, step_idx[b] - 1] = tokens[b]``. If two slots name one cell, one of them wins.
    `result_ids` and `step_idx` may have more than B rows; the rest are ignored.

    Parameters
    ----------
    all_token_ids : integer or float [R, L]
        The pool. A float pool holds per-token scores.
    tokens : [B] or [B, 1]
        Any integers for an integer pool, any numbers for a float32 or float64 pool, and the pool's
        own dtype for a float16 or bfloat16 pool.
    result_ids : integer [B, J] or [B]
    step_idx : integer [B] or [B, 1]
        How many tokens the slot has made, this one included.
    check : bool
        If true, wait for the GPU and check the targets first. If false, never wait, and skip
        targets outside the pool.

    Raises
    ------
    IndexError
        With `check`, if a row or step (0 included) lies outside the pool. Nothing is written.

    Examples
    --------
    >>> import numpy as np
    >>> pool = np.zeros((3, 4), np.int64)
    >>> save_output_dygraph(pool, [7, 8], result_ids=[[0, 2], [1, -1]], step_idx=[1, 3])
    >>> pool
    array([[7, 0, 0, 0],
           [0, 0, 8, 0],
           [7, 0, 0, 0]])
    """
    pool = writable(all_token_ids, "all_token_ids")
    if len(pool.shape) != 2:
        raise ValueError(f"all_token_ids must have shape [R, L], got {list(pool.shape)}")
    newest = per_row(on_same_device(pool, tokens, "tokens"))
    to_float = _needs_conversion(pool, newest)
    steps = first_rows(per_row(on_same_device(pool, step_idx, "step_idx", integers)), newest)
    rows = on_same_device(pool, result_ids, "result_ids", integers)
    if len(rows.shape) == 1:
        rows = rows.restrided((*rows.shape, 1), (*rows.strides, 0))
    if len(rows.shape) != 2:
        raise ValueError(f"result_ids must have shape [B, J] or [B], got {list(rows.shape)}")
    rows = first_rows(rows, newest)
    require_no_overlap(pool, newest, steps, rows)

    if check:
        pool.place.refuse_capture("check=True waits for the GPU")
        reference.check_targets(pool.shape, rows.values(), steps.values())
    if not pool.place.on_gpu:
        values = newest.values() if to_float else newest.numpy()
        reference.save_output_dygraph(pool.numpy(), values, rows.numpy(), steps.numpy())
        return
    _KERNEL.launch(
        pool.place,
        -(-rows.size // _THREADS),
        _THREADS,
        pool=pool,
        tokens=newest,
        result_ids=rows,
        step_idx=steps,
        slots=rows.shape[0],
        ids_per_slot=rows.shape[1],
        pool_rows=pool.shape[0],
        pool_length=pool.shape[1],
        to_float=to_float,
    )


def _needs_conversion(pool: View, tokens: View) -> bool:
    """Whether the tokens must be converted to the pool's float type. Raises if they cannot be."""
    if pool.kind not in "iuf":
        raise TypeError(f"all_token_ids must hold integers or floats, got {pool.dtype}")
    if tokens.dtype == pool.dtype or not tokens.size:
        return False
    if pool.kind != "f":
        kinds, accepted = "iu", "integers"
    elif pool.itemsize > 2:
        kinds, accepted = "iuf", "integers or floats"
    else:
        kinds, accepted = "", pool.dtype
    if tokens.kind not in kinds:
        raise TypeError(
            f"tokens must hold {accepted}, as all_token_ids is {pool.dtype}; got {tokens.dtype}"
        )
    return pool.kind == "f"
