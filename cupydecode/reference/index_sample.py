"""The definition of `index_sample`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def check_index(index: NDArray[Any], columns: int) -> None:
    """Raise for the first index that is out of range."""
    bad = (index < 0) | (index >= columns)
    if bad.any():
        row, k = np.unravel_index(bad.argmax(), bad.shape)
        raise IndexError(
            f"index[{row}, {k}] is {index[row, k]}; x has {columns} columns, so an index must be "
            f"at least 0 and below {columns}"
        )


def index_sample(x: NDArray[Any], index: NDArray[Any]) -> NDArray[Any]:
    """An index that is out of range gives zero."""
    out = np.zeros(index.shape, x.dtype)
    if x.size:
        inside = (index >= 0) & (index < x.shape[1])
        sources = np.where(inside, index, 0).astype(np.intp)
        np.copyto(out, np.take_along_axis(x, sources, axis=1), where=inside)
    return out
