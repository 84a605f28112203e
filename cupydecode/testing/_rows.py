"""Rows of logits that are hard for a sampler. The library's own tests use them too."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..reference.logits import Row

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
    "shifted",
]


def make_rows(
    rng: np.random.Generator, rows: int, size: int, shape: str, dtype: DTypeLike = "float32"
) -> NDArray[Any]:
    """Logits `[rows, size]` of one of the `SHAPES`."""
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
    elif shape == "shifted":  # In float32, exp overflows unless the best logit is subtracted.
        x = 2 * x + 100
    return x.astype(dtype)


def portable_row(size: int, shape: str, seed: int) -> Row:
    """One float32 row whose values both float16 and bfloat16 hold exactly."""
    row = make_rows(np.random.default_rng(seed), 1, size, shape, "float16")[0].astype(np.float32)
    bits: NDArray[np.uint32] = row.view(np.uint32) & 0xFFFF0000
    return bits.view(np.float32)
