"""The arguments that only speculation has."""

from typing import Any

import numpy as np

from .._arguments.checks import integers, logit_array, per_row
from .._runtime import View
from .config import Config


def verify_logits(logits: Any, vocab_size: int, ragged: bool) -> View:
    """`verify`'s logits, as `[rows, n + 1, V]` or, if ragged, `[N, V]`."""
    array = logit_array(logits)
    given = array.shape
    if ragged and len(given) == 3 and given[0] == 1:  # A model returns a packed batch as [1, N, V].
        array = array.restrided(given[1:], array.strides[1:])
    if len(array.shape) != 3 - ragged or given[-1] < vocab_size:
        raise ValueError(
            "logits must have shape [rows, n + 1, V], or [N, V] with offsets, with V at least "
            f"vocab_size, {vocab_size}; got {list(given)}"
        )
    return array


def draft_rows(drafts: Any, rows: int | None, config: Config) -> View:
    array = integers(drafts, "drafts")
    if len(array.shape) != 2 or rows not in (None, array.shape[0]):
        raise ValueError(
            f"drafts must have shape [{'rows' if rows is None else rows}, n], padded with -1; got "
            f"{list(array.shape)}"
        )
    if array.shape[1] > config.max_drafts:
        raise ValueError(
            f"drafts has {array.shape[1]} a row, but this Decoder was built with "
            f"max_drafts={config.max_drafts}"
        )
    return array


def offsets_for(offsets: Any, rows: int, drafts: int, logit_rows: int) -> View:
    array = per_row(integers(offsets, "offsets"))
    if array.shape[0] != rows + 1:
        raise ValueError(
            f"offsets must have {rows + 1} entries for {rows} rows of drafts, got {array.shape[0]}"
        )
    if not array.place.on_gpu:
        values = array.numpy()
        if values.min() < 0 or values.max() > logit_rows:
            raise ValueError(f"offsets must be from 0 to the {logit_rows} rows of logits")
        counts = np.diff(values.astype(np.int64))
        if (bad := np.flatnonzero((counts < 0) | (counts > drafts + 1))).size:
            raise ValueError(
                f"offsets give row {bad[0]} {counts[bad[0]]} positions; with {drafts} drafts it "
                f"may have from 0 to {drafts + 1}"
            )
    return array
