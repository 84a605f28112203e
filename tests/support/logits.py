"""Rows of logits that reach every path of the sampler, and a brute-force definition of it."""

import numpy as np
from hypothesis import strategies as st

from .layouts import FLOATS, generators

# The sizes lie around a thread's load of 8 ids and a warp's of 1,024. The large ones are split over
# a cluster of blocks. 50,257 is GPT-2's odd size, and above 131,072 ids a tile takes several loads.
SIZES = [1, 2, 7, 8, 100, 1024, 1025, 5000, 16384, 40001, 50257, 140000]
SHAPES = [
    "gaussian",
    "peaked",
    "ties",
    "equal",
    "sparse",
    "wide",
    "ascending",
    "infinite",
    "masked",
]


def make_rows(rng, rows, size, shape, dtype="float32"):
    x = rng.standard_normal((rows, size))
    if shape == "peaked":
        x = 2 * x + 12 * (rng.random(x.shape) < 20 / size) * rng.random(x.shape)
    elif shape == "ties":
        x = np.round(x * 1.5)
    elif shape == "equal":
        x[:] = 3
    elif shape == "sparse":
        x[:, 1:][rng.random((rows, size - 1)) > 10 / size] = -np.inf
    elif shape == "wide":
        x *= 10.0 ** rng.integers(-40, 4, x.shape)
    elif shape == "ascending":
        x = np.sort(3 * x)
    elif shape == "infinite":
        x[rng.random(x.shape) < 3 / size] = np.inf
    elif shape == "masked":  # Many callers mask with a large finite number.
        x[rng.random(x.shape) > 30 / size] = -6e4
    return x.astype(dtype)


@st.composite
def batches(draw, sizes=SIZES):
    rng, size = draw(generators), draw(st.sampled_from(sizes))
    rows = draw(st.integers(1, 3 if size > 5000 else 10))
    return make_rows(rng, rows, size, draw(st.sampled_from(SHAPES)), draw(st.sampled_from(FLOATS)))


filters = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1.0, 1.0, 0.7, 1.5, 30.0, 0.01, 0.0]),
        "top_k": st.sampled_from([0, 0, 0, 1, 2, 50, 128, 129, 1000, 20000]),
        "top_p": st.sampled_from([1.0, 1.0, 0.9, 0.99, 0.5, 0.03]),
        "min_p": st.sampled_from([0.0, 0.0, 0.0, 0.05, 1e-4, 1.0]),
    }
)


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
