"""Batches of `cupydecode.testing`'s hard rows, and a brute-force definition of the sampler."""

import numpy as np
from hypothesis import strategies as st

from cupydecode import testing
from cupydecode.testing._rows import SHAPES, SIZES, make_rows

from .layouts import FLOATS, generators

filters = testing.filters()


@st.composite
def batches(draw, sizes=SIZES):
    """Unlike those of `testing.logits`, these rows use the whole precision of their dtype."""
    rng, size = draw(generators), draw(st.sampled_from(sizes))
    rows = draw(st.integers(1, 3 if size > 5000 else 10))
    return make_rows(rng, rows, size, draw(st.sampled_from(SHAPES)), draw(st.sampled_from(FLOATS)))


def pack_mask(allowed):
    """Packs flags [..., V] into int32 words [..., ceil(V / 32)]."""
    allowed = np.asarray(allowed, bool)
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view(np.int32)


def definition(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, slack=0.0):
    """The distribution in float64, by a full sort. `slack` loosens top-p and min-p."""
    row = np.asarray(row).astype(np.float32).astype(np.float64)
    order = np.lexsort((np.arange(len(row)), -row))
    order = order[: 1 if temperature == 0 else top_k if top_k > 0 else None]
    x = row[order]
    with np.errstate(invalid="ignore"):
        weights = np.where(x == x[0], 1, np.exp((x - x[0]) / (temperature or 1)))
    before = (np.cumsum(weights) - weights) / weights.sum()
    keep = ((before < top_p + slack) | (top_p == 1)) & (weights >= min(min_p * (1 - slack), 1))
    keep[0] = True
    result = np.zeros(len(row))
    result[order[keep]] = weights[keep] / weights[keep].sum()
    return result
