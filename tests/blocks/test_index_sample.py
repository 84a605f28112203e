"""`index_sample` against a Python loop, and the arguments that it refuses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import index_sample

from ..support.layouts import (
    FLOATS,
    INTEGERS,
    StridedArray,
    assert_same_bits,
    generators,
    layouts,
    random_bits,
)

DTYPES = [*FLOATS, *INTEGERS, "bool", "complex64", "complex128"]


@given(
    rng=generators,
    rows=st.integers(0, 9),
    columns=st.integers(1, 100),
    samples=st.sampled_from([0, 1, 3, 5, 36, 129, 600]),  # A row of 600 spans blocks.
    dtype=st.sampled_from(DTYPES),
    index_dtype=st.sampled_from(INTEGERS),
    layout=st.tuples(layouts, layouts, st.none() | layouts),
    check=st.booleans(),
)
def test_matches_a_loop(backend, rng, rows, columns, samples, dtype, index_dtype, layout, check):
    values = random_bits(rng, (rows, columns), dtype)
    overshoot = 0 if check else 3
    picks = rng.integers(-overshoot, columns + overshoot, (rows, samples)).astype(index_dtype)
    expected = np.zeros((rows, samples), dtype)
    for (b, k), column in np.ndenumerate(picks):
        if 0 <= column < columns:
            expected[b, k : k + 1] = values[b, column : column + 1]
    x, index = StridedArray(backend, values, layout[0]), StridedArray(backend, picks, layout[1])

    if layout[2]:
        out = StridedArray(backend, np.ones_like(expected), layout[2])
        assert index_sample(x.array, index.array, out=out.array, check=check) is out.array
        out.assert_holds(expected)
    else:
        assert_same_bits(backend.get(index_sample(x.array, index.array, check=check)), expected)
    x.assert_unchanged()
    index.assert_unchanged()


@pytest.mark.parametrize(("shape", "samples"), [((70_000, 5), 2), ((0, 10285), 36)])
def test_many_rows_and_none(backend, shape, samples):
    rng = np.random.default_rng(0)
    x, index = rng.random(shape), rng.integers(0, shape[1], (shape[0], samples))
    result = index_sample(backend.put(x), backend.put(index))
    assert_same_bits(backend.get(result), np.take_along_axis(x, index, axis=1))


def test_a_broadcast_row(backend):
    x = backend.put([[4, 5, 6]])
    if isinstance(x, np.ndarray):
        x = np.broadcast_to(x, (2, 3), subok=True)
    else:
        x = x.expand(2, 3) if backend.name.startswith("torch") else np.broadcast_to(x, (2, 3))
    assert backend.get(index_sample(x, [[2], [0]])).tolist() == [[6], [4]]


@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**63)])
def test_an_index_out_of_range(backend, bad):
    x, index = backend.put([[1, 2, 3], [4, 5, 6]]), backend.put([[0, 1], [bad, 2]])
    out = backend.put(np.full((2, 2), 9))
    with pytest.raises(IndexError, match=rf"index\[1, 0\] is {bad}"):
        index_sample(x, index, out=out)
    assert (backend.get(out) == 9).all()
    assert backend.get(index_sample(x, index, check=False)).tolist() == [[1, 2], [0, 6]]


def test_no_columns(backend):
    x = backend.put(np.zeros((2, 0)))
    assert backend.get(index_sample(x, [[], []])).shape == (2, 0)
    assert backend.get(index_sample(x, [[0], [0]], check=False)).tolist() == [[0], [0]]
    with pytest.raises(IndexError):
        index_sample(x, [[0], [0]])


def test_out_may_interleave_with_x_but_not_overlap_it(backend):
    buffer = backend.put([[1, 2, 0, 0], [3, 4, 0, 0]])
    with pytest.raises(ValueError, match="out shares memory with x"):
        index_sample(buffer[:, :2], [[1, 0], [1, 0]], out=buffer[:, 1:3])
    index_sample(buffer[:, :2], [[1, 0], [1, 0]], out=buffer[:, 2:])
    assert backend.get(buffer).tolist() == [[1, 2, 2, 1], [3, 4, 4, 3]]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", np.zeros(3), ValueError),
        ("x", [["a"], ["b"]], TypeError),
        ("index", [0, 1], ValueError),
        ("index", [[0]], ValueError),
        ("index", [[0.0], [1.0]], TypeError),
        ("index", [[0], [1, 2]], ValueError),
        ("out", [[0.0], [0.0]], TypeError),
        ("out", np.zeros((2, 1), "float32"), TypeError),
        ("out", np.zeros((2, 2)), ValueError),
    ],
)
def test_bad_arguments(backend, name, value, error):
    good = {"x": backend.put(np.zeros((2, 3))), "index": [[0], [1]]}
    bad = backend.put(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=f"^{name} "):
        index_sample(**good | {name: bad})


def test_only_the_unchecked_call_can_be_captured(emulator, monkeypatch):
    x, index = emulator.put([[1, 2]]), emulator.put([[1]])
    monkeypatch.setattr(emulator.place, "launches", [])
    monkeypatch.setattr(emulator.place, "in_capture", True)
    with pytest.raises(RuntimeError, match="check=True"):
        index_sample(x, index)
    assert not emulator.place.launches
    assert index_sample(x, index, check=False)[0, 0] == 2


def test_offsets_past_32_bits(gpu):
    x = gpu.place.empty((14136, 151936), "bfloat16")
    last = np.arange(151936).astype("bfloat16")
    x[-1] = gpu.put(last)
    index = np.tile(np.array([151935, 3], "int32"), (14136, 1))
    assert_same_bits(gpu.get(index_sample(x, gpu.put(index)))[-1], last[[151935, 3]])
