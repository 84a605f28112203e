"""Checks the arguments of a `Decoder` that have an integer for each row of a call."""

from typing import Any

import numpy as np

from .._arguments.checks import integers, per_row
from .._runtime import View


def one_for_each_row(value: Any, name: str, rows: int | None, source: str) -> View:
    """`source` names the argument that has `rows` rows. If that is None, any number will do."""
    entries = per_row(integers(value, name))
    if rows is not None and entries.shape[0] != rows:
        raise ValueError(
            f"{name} must have an entry for each of the {rows} rows of {source}, "
            f"got {entries.shape[0]}"
        )
    return entries


def checked_slots(slots: Any, batch_size: int, rows: int | None, source: str) -> View | None:
    """A slot map. The kernels check the values of one that is on a GPU."""
    if slots is None:
        if rows is not None and rows != batch_size:
            raise ValueError(
                f"{source} must have a row for each of the {batch_size} slots, got "
                f"{rows}; pass slots= to step some of them"
            )
        return None
    named = one_for_each_row(slots, "slots", rows, source)
    if not named.place.on_gpu:
        used = np.sort(named.numpy()[named.numpy() >= 0])
        if used.size and used[-1] >= batch_size:
            raise IndexError(f"slots has {used[-1]}, but batch_size is {batch_size}")
        if (repeats := used[1:][used[1:] == used[:-1]]).size:
            raise ValueError(f"slots has {repeats[0]} twice; a slot takes one row a step")
    return named
