"""The same values in different memory layouts, on any backend."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float16", np.dtype(ml_dtypes.bfloat16).name, "float64"]

layouts = st.sampled_from(["dense", "offset", "spaced", "transposed", "reversed"])
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def random_bits(rng, shape, dtype):
    """Every bit pattern, NaN payloads and subnormals included, for calls that only move data."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(
        *(np.frombuffer(a.tobytes(), np.uint8) for a in (actual, expected))
    )


class Laid:
    """`values` on a backend as `array`, a view into a buffer whose other cells are watched."""

    def __init__(self, backend, values, layout="dense"):
        if layout == "reversed" and backend.name.startswith("torch"):  # has no negative strides
            layout = "spaced"
        shape, axes = values.shape, range(values.ndim)
        shape, self._cut = {
            "dense": (shape, lambda a: a),
            "offset": ([n + 1 for n in shape], lambda a: a[(np.s_[1:],) * len(axes)]),
            "spaced": ([2 * n + 1 for n in shape], lambda a: a[(np.s_[1::2],) * len(axes)]),
            "transposed": (shape[::-1], lambda a: getattr(a, "permute", a.transpose)(*axes[::-1])),
            "reversed": (shape, lambda a: a[(np.s_[::-1],) * len(axes)]),
        }[layout]
        self._backend = backend
        self._before = np.ones(shape, values.dtype)
        self._cut(self._before)[...] = values
        self._buffer = backend.put(self._before)
        self.array = self._cut(self._buffer)

    def assert_holds(self, values):
        """`array` holds `values`, and nothing around it has changed."""
        expected = self._before.copy()
        self._cut(expected)[...] = values
        assert_same_bits(self._backend.get(self._buffer), expected)

    def assert_unchanged(self):
        assert_same_bits(self._backend.get(self._buffer), self._before)
