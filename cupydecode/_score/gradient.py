"""The gradient of `score` in the logits, in one launch."""

from typing import Any

import numpy as np

from .._constants import SLAB
from .._runtime import Grid, Kernel, View, view
from .._runtime.scan import LOGIT_TYPES
from ..reference import scoring
from ..reference.logits import as_float32
from .rows import ScoredRows, present

_KERNEL = Kernel("scoring/gradient.cu", "score_gradient", LOGIT_TYPES)
_WARPS = 8
_SLABS_A_WARP = 2


def gradient(
    rows: ScoredRows, softmax: View, weights: View | None, entropy_weights: View | None
) -> Any:
    """A new array like the logits. The weights are the loss's gradients in logprobs and entropy."""
    logits, columns = rows.logits, rows.logits.shape[-1]
    out = view(logits.place.empty(logits.shape, logits.dtype), "gradient")
    if not logits.place.on_gpu:
        _on_host(rows, softmax, weights, entropy_weights, out)
        return out.array
    warps = min(-(-columns // SLAB), _WARPS)
    # A block takes one piece of a row, and loops over all of the row's ids. So the more ids there
    # are, the longer the pieces must be.
    piece = warps * SLAB * _SLABS_A_WARP * (1 + rows.ids_per_row // SLAB)
    pieces = -(-columns // piece)
    arrays = present(
        softmax=softmax, weights=weights, entropy_weights=entropy_weights, gradient=out
    )
    constants = {"columns": columns, "pieces": pieces, "piece": piece}
    rows.launch(_KERNEL, arrays, constants, lambda count: Grid(count * pieces, 32 * warps))
    return out.array


def _on_host(
    rows: ScoredRows, softmax: View, weights: View | None, entropy_weights: View | None, out: View
) -> None:
    softmaxes = softmax.numpy()
    id_weights = weights.numpy() if weights else np.zeros(rows.shape)
    entropy_weight = entropy_weights.numpy() if entropy_weights else np.zeros(rows.shape)
    for (at, _, scores, allowed, _), temperature, ids in rows.with_ids_on_host():
        row = np.zeros(out.shape[-1], np.float32)
        counted = np.where(ids < 0, 0, np.ravel(id_weights[at]).astype(np.float64))
        found = scoring.Softmax(*softmaxes[at].tolist())
        if scoring.is_padding(ids) or not (counted.any() or entropy_weight[at]):
            pass
        elif np.isnan(found.log_total):
            row[:] = np.nan
        else:
            values = scoring.gradient(
                scores, found, temperature, ids - rows.first, counted, float(entropy_weight[at])
            )
            row[: rows.size] = as_float32(
                values if allowed is None else np.where(allowed, values, 0)
            )
        out.array[at] = out.place.upload(row)
