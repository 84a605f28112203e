"""The same values in different memory layouts, on any backend."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float32", "float16", np.dtype(ml_dtypes.bfloat16).name, "float64"]

layouts = st.sampled_from(["dense", "offset", "spaced", "transposed", "reversed"])
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def random_bits(rng, shape, dtype):
    """Random bit patterns, with NaN payloads and subnormals, for calls that only move data."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(
        *(np.frombuffer(a.tobytes(), np.uint8) for a in (actual, expected))
    )


class StridedArray:
    """`array` holds `values` on a backend, as a view into a buffer that shows stray writes."""

    def __init__(self, backend, values, layout="dense"):
        if layout == "reversed" and backend.name.startswith("torch"):
            layout = "spaced"  # torch has no negative strides.
        shape, axes = values.shape, range(values.ndim)
        shape, self._view_of = {
            "dense": (shape, lambda a: a),
            "offset": ([n + 1 for n in shape], lambda a: a[(np.s_[1:],) * len(axes)]),
            "spaced": ([2 * n + 1 for n in shape], lambda a: a[(np.s_[1::2],) * len(axes)]),
            "transposed": (shape[::-1], lambda a: getattr(a, "permute", a.transpose)(*axes[::-1])),
            "reversed": (shape, lambda a: a[(np.s_[::-1],) * len(axes)]),
            "last_position": ((*shape[:1], 3, *shape[1:]), lambda a: a[:, -1]),
            # Arrays of similar shapes get equal strides, as slices of one large buffer do.
            "padded": (_padded(shape), lambda a: a[tuple(map(slice, values.shape))]),
        }[layout]
        self._backend = backend
        self._before = np.ones(shape, values.dtype)
        self._view_of(self._before)[...] = values
        self._buffer = backend.put(self._before)
        self.array = self._view_of(self._buffer)

    def assert_holds(self, values):
        """Asserts that `array` holds `values`, and that nothing around it has changed."""
        expected = self._before.copy()
        self._view_of(expected)[...] = values
        assert_same_bits(self._backend.get(self._buffer), expected)

    def assert_unchanged(self):
        assert_same_bits(self._backend.get(self._buffer), self._before)


def _padded(shape):
    *leading, last = shape or (0,)
    return (*[n // 8 * 8 + 8 for n in leading], last // 128 * 128 + 128)


@dataclasses.dataclass
class Argument:
    """An array argument, before it is copied to a backend.

    The layout is one that `StridedArray` takes, or "broadcast": the first row with a stride of 0.
    """

    values: np.ndarray
    layout: str = "dense"

    def __repr__(self):
        return f"{self.layout} {self.values.dtype}{list(self.values.shape)}"

    def on_host(self):
        """A contiguous NumPy copy."""
        values = self.values[:1] if self.layout == "broadcast" else self.values
        return np.broadcast_to(values, self.values.shape).copy()

    def on(self, backend):
        """The backend's array, and the `StridedArray` that holds its memory."""
        if self.layout != "broadcast":
            strided = StridedArray(backend, self.values, self.layout)
            return strided.array, strided
        strided, shape = StridedArray(backend, self.values[:1]), self.values.shape
        if backend.name.startswith("torch"):
            return strided.array.expand(shape), strided
        if backend.name == "cupy":
            import cupy

            return cupy.broadcast_to(strided.array, shape), strided
        return np.broadcast_to(strided.array, shape, subok=True), strided


OUTPUT_LAYOUTS = ["dense", "last_position", "spaced", "transposed", "reversed", "padded", "offset"]


def input_variants(values, dtypes):
    """`values` in each layout with the first dtype, and in two layouts with each of the others.

    Some pairs differ in their dtype alone, such as spaced int32 and dense int64.
    """
    first, *others = dtypes
    variants = [Argument(values.astype(first), each) for each in (*OUTPUT_LAYOUTS, "broadcast")]
    for dtype in others:
        variants += [Argument(values.astype(dtype), each) for each in ("dense", "spaced")]
    return variants


def mask_variants(rng, rows, size):
    """Bitmasks for logits `[*rows, size]`: words and booleans, of several widths, or one row."""
    words = rng.integers(-(2**31), 2**31, (*rows, -(-size // 32))).astype(np.int32)
    flags = rng.random((*rows, size + 5)) < 0.5
    one_row = (np.s_[:1],) * len(rows)
    return [
        *input_variants(words, ["int32", "uint32"]),
        Argument(words[..., :1], "padded"),
        Argument(words[one_row]),
        *input_variants(flags[..., :size], ["bool"]),
        Argument(flags, "padded"),
        Argument(flags[one_row]),
        None,
    ]


def output(shape, dtype, layout="dense"):
    """An array for `out=`, filled with a value that no call here returns."""
    return Argument(np.full(shape, -77, dtype), layout)


def assert_call_matches_numpy(backend, call, host_call, arguments):
    """`call` on the backend's arrays gives what `host_call` gives on contiguous NumPy arrays.

    A value in `arguments` is an `Argument`, a tuple or dataclass of those, or a plain value. The
    call must write to no memory but that of `out`.
    """
    placed = []

    def on_backend(argument):
        array, strided = argument.on(backend)
        placed.append(strided)
        return array

    inputs = {name: _map(on_backend, value) for name, value in arguments.items() if name != "out"}
    input_count = len(placed)
    out = {"out": _map(on_backend, arguments["out"])} if "out" in arguments else {}
    actual = _arrays(call(**inputs, **out))
    expected = _arrays(host_call(**{n: _map(Argument.on_host, v) for n, v in arguments.items()}))

    for got, want in zip(actual, expected, strict=True):
        assert (got is None) == (want is None), arguments
        if want is not None:
            got = backend.get(got)
            assert (got.shape, got.dtype) == (want.shape, want.dtype), arguments
            tolerance = 1e-5 if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=str(arguments))
    for strided in placed[:input_count]:
        strided.assert_unchanged()
    for strided in placed[input_count:]:
        assert any(strided.array is each for each in actual), arguments
        strided.assert_holds(backend.get(strided.array))


def _map(function, value):
    if isinstance(value, Argument):
        return function(value)
    if isinstance(value, tuple):
        return tuple(_map(function, each) for each in value)
    if dataclasses.is_dataclass(value):
        return type(value)(*_map(function, tuple(vars(value).values())))
    return value


def _arrays(result):
    if dataclasses.is_dataclass(result):
        return list(vars(result).values())
    return result if isinstance(result, tuple) else [result]


def both_orders(size):
    """Parametrize a test by `order`, the step (1 or -1) through its calls, and vocabulary `size`.

    Each order has a size of its own, so that it meets no plan that the other has cached.
    """
    return pytest.mark.parametrize(
        ("order", "size"), [(1, size), (-1, size + 1)], ids=["forwards", "backwards"]
    )
