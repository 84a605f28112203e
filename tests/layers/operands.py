"""Random operands for the layers, and the comparison of a result with its float64 value."""

import numpy as np
from hypothesis import strategies as st

from ..support.layouts import FLOATS, StridedArray, layouts

DTYPES = FLOATS[:3]
dtypes = st.sampled_from(DTYPES)
# Most examples keep all arrays dense, since one that is not sends a call to the unaligned kernel.
layout_lists = st.one_of(st.just(["dense"]), st.just(["padded"]), st.lists(layouts, min_size=1))
# These are relative errors: of one rounding, and for float32 of a short chain of operations.
ROUNDING = {"float32": 2e-6, "float16": 2**-11, "bfloat16": 2**-8}


def widths(most):
    """Draws a size that is a whole number of packs at least half of the time."""
    return st.one_of(st.integers(1, most // 8).map(lambda n: 8 * n), st.integers(1, most))


class Operands:
    """Makes arrays on a backend, in the given layouts by turns, and remembers their values."""

    def __init__(self, backend, rng, dtype, layouts=("dense",)):
        self.backend, self.rng, self.dtype, self._layouts = backend, rng, dtype, layouts
        self.placed = {}

    def put(self, values, dtype=None):
        """Returns the backend's array, and its values, which are in float64 if they are floats."""
        values = np.asarray(values).astype(dtype or self.dtype)
        strided = StridedArray(
            self.backend, values, self._layouts[len(self.placed) % len(self._layouts)]
        )
        self.placed[id(strided.array)] = strided
        return strided.array, values if values.dtype.kind in "iub" else values.astype(np.float64)

    def normal(self, *shape, scale=1.0, dtype=None, when=True):
        return self.put(self.rng.normal(0, scale, shape), dtype) if when else (None, None)

    def check(self, array, expected, size):
        """Checks a result. `size` bounds the sum of the terms whose roundings can add up in it."""
        found = self.backend.get(array)
        assert (found.shape, found.dtype) == (expected.shape, self.dtype)
        bound = 3 * ROUNDING[self.dtype] * np.broadcast_to(size, expected.shape) + 1e-7
        error = np.abs(found.astype(np.float64) - expected)
        assert (error <= bound).all(), f"the error is up to {np.max(error / bound)} times its bound"
        if strided := self.placed.pop(id(array), None):
            strided.assert_holds(found)

    def check_others_unchanged(self):
        for strided in self.placed.values():
            strided.assert_unchanged()


def rms_norm(x, weight, eps, offset=0):
    return x * (weight + offset) / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps)
