"""The definition of `set_stop_value_multi_ends`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def set_stop_value_multi_ends(
    topk_ids: NDArray[Any],
    stop_flags: NDArray[Any],
    seq_lens: NDArray[Any],
    end_ids: NDArray[Any],
    next_tokens: NDArray[Any],
    beam_search: bool,
) -> None:
    """All arrays are 1-D, and all but `end_ids` have the batch's length."""
    end_ids = end_ids.astype(np.int64)
    stopped = stop_flags != 0
    vacant = stopped & (seq_lens == 0)
    tokens = np.where(stopped, np.where(vacant, -1, end_ids[0]), topk_ids.astype(np.int64))
    topk_ids[stopped] = tokens[stopped]
    next_tokens[~vacant] = tokens[~vacant]
    if not beam_search:
        stop_flags[~stopped & np.isin(tokens, end_ids)] = 1
