"""The gradient of `score` in the logits, in one launch."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._constants import SLAB
from .._runtime import Grid, Kernel, View, view
from .._runtime.scan import LOGIT_TYPES
from ..reference import scoring
from ..reference.logits import as_float32
from .rows import Rows

_KERNEL = Kernel("scoring/gradient.cu", "score_gradient", LOGIT_TYPES)
_WARPS = 8
_SLABS_A_WARP = 2


def gradient(rows: Rows, softmax: View, weights: View | None, entropy_weights: View | None) -> Any:
    """A new array like the logits. The weights, of the logprobs and the entropy, are float32."""
    logits, columns = rows.logits, rows.logits.shape[-1]
    out = view(logits.place.empty(logits.shape, logits.dtype), "gradient")
    if not logits.place.on_gpu:
        _compute(rows, softmax, weights, entropy_weights, out)
        return out.array
    warps = min(-(-columns // SLAB), _WARPS)
    # Each piece goes through all of its row's ids, so many ids call for long pieces.
    piece = warps * SLAB * _SLABS_A_WARP * (1 + rows.count // SLAB)
    pieces = -(-columns // piece)
    rows.launch(
        _KERNEL,
        lambda count: Grid(count * pieces, 32 * warps),
        {
            "softmax": softmax,
            "weights": weights,
            "entropy_weights": entropy_weights,
            "gradient": out,
        },
        {"columns": columns, "pieces": pieces, "piece": piece},
    )
    return out.array


def _compute(
    rows: Rows, softmax: View, weights: View | None, entropy_weights: View | None, out: View
) -> None:
    softmaxes = softmax.numpy()
    of_ids = weights.numpy() if weights else np.zeros(rows.shape)
    of_entropy = entropy_weights.numpy() if entropy_weights else np.zeros(rows.shape)
    for at, scores, allowed, temperature, ids in rows.on_host():
        row = np.zeros(out.shape[-1], np.float32)
        counted = np.where(ids < 0, 0, np.ravel(of_ids[at]).astype(np.float64))
        found = scoring.Softmax(*softmaxes[at].tolist())
        if scoring.is_padding(ids) or not (counted.any() or of_entropy[at]):
            pass
        elif np.isnan(found.log_total):
            row[:] = np.nan
        else:
            values = scoring.gradient(
                scores, found, temperature, ids - rows.first, counted, float(of_entropy[at])
            )
            row[: rows.size] = as_float32(
                values if allowed is None else np.where(allowed, values, 0)
            )
        out.array[at] = out.place.upload(row)
