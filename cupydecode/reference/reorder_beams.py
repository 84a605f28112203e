"""The definition of `reorder_beams`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def check_parents(parents: NDArray[Any], beam_width: int) -> None:
    """Raise for the first parent that lies outside its row's request."""
    first_rows = np.arange(len(parents)) // beam_width * beam_width
    bad = (parents < first_rows) | (parents >= first_rows + beam_width)
    if bad.any():
        row = bad.argmax()
        raise IndexError(
            f"parents[{row}] is {parents[row]}; it must be a row of the same request, from "
            f"{first_rows[row]} to {first_rows[row] + beam_width - 1}"
        )


def reorder_beams(array: NDArray[Any], parents: NDArray[Any]) -> None:
    moved = np.flatnonzero(parents != np.arange(len(parents)))
    array[moved] = array[parents[moved]]
