"""The definition of `attention_padding_mask`."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray


def find_pad_begin(
    source_ids: NDArray[Any], pad_id: int, offsets: NDArray[Any] | None
) -> NDArray[np.int32]:
    """One past each row's last id that is not a pad. With `offsets`, `source_ids` is flat."""
    is_token = source_ids.astype(np.float64 if source_ids.dtype.kind == "f" else np.int64) != pad_id
    rows = is_token if offsets is None else [is_token[a:b] for a, b in itertools.pairwise(offsets)]
    return np.array([np.flatnonzero(row).max(initial=-1) + 1 for row in rows], np.int32)


def mask_scores(scores: NDArray[Any], pad_begin: NDArray[Any], mask_value: NDArray[Any]) -> None:
    """Changes `scores` in place."""
    for n, begin in enumerate(pad_begin):
        scores[n :: len(pad_begin), ..., begin:] = mask_value
