"""`reorder_beams` against NumPy's indexing, for any dtype and strides."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import reorder_beams

from ..support.layouts import (
    FLOATS,
    StridedArray,
    assert_same_bits,
    generators,
    layouts,
    random_bits,
)


def parent_map(rng, requests, width, kind):
    within = {
        "any": lambda: rng.integers(0, width, width),
        "permutation": lambda: rng.permutation(width),
        "cycle": lambda: np.roll(np.arange(width), 1),
        "identity": lambda: np.arange(width),
    }[kind]
    return np.array([within() + r * width for r in range(requests)], int).ravel()


@given(
    rng=generators,
    requests=st.integers(0, 3),
    width=st.sampled_from([1, 2, 3, 4, 5, 13, 65]),
    trailing=st.lists(st.sampled_from([1, 2, 3, 4]), max_size=4) | st.sampled_from([[0], [700]]),
    dtype=st.sampled_from([*FLOATS, "bool", "int8", "complex128"]),
    kind=st.sampled_from(["any", "permutation", "cycle", "identity"]),
    layout=st.tuples(layouts, layouts),
    parents_as=st.sampled_from(["int64", "int32", "uint8", "column", "list"]),
)
def test_matches_a_copy(backend, rng, requests, width, trailing, dtype, kind, layout, parents_as):
    values = random_bits(rng, (requests * width, *trailing), dtype)
    rows = parent_map(rng, requests, width, kind)
    array = StridedArray(backend, values, layout[0])
    if parents_as == "list":
        parents = rows.tolist()
    else:
        shaped = rows[:, None] if parents_as == "column" else rows.astype(parents_as)
        parents = StridedArray(backend, shaped, layout[1]).array

    reorder_beams(array.array, parents, width)

    array.assert_holds(values[rows])


@pytest.mark.parametrize("width", [64, 512, 1021, 1024])  # Each has its own block shape.
def test_wide_searches(backend, width):
    rng = np.random.default_rng(width)
    values, rows = rng.random((2 * width, 38)), parent_map(rng, 2, width, "permutation")
    array = backend.put(values)
    reorder_beams(array, backend.put(rows), width)
    assert_same_bits(backend.get(array), values[rows])


def test_the_filled_part_of_a_cache(backend):
    values = random_bits(np.random.default_rng(0), (4, 3, 10, 8), "float16")
    cache = backend.put(values)
    reorder_beams(cache[:, :, :7], [1, 0, 3, 3], 2)
    values[:, :, :7] = values[[1, 0, 3, 3], :, :7]
    assert_same_bits(backend.get(cache), values)


def test_a_cache_is_reordered_in_one_vectorized_launch_without_waiting(emulator, monkeypatch):
    cache, parents = emulator.put(np.zeros((2, 10, 3, 8), "float16")), emulator.put([1, 0])
    monkeypatch.setattr(emulator.place, "launches", [])
    monkeypatch.setattr(emulator.place, "in_capture", True)
    reorder_beams(cache.transpose(0, 2, 1, 3)[:, :, :7], parents, 2)
    assert emulator.place.launches == ["reorder_beams<uint4>"]


def test_rows_that_keep_their_parent_are_not_written(emulator):
    array = emulator.put(np.arange(3.0)[:, None].repeat(4096, axis=1))
    emulator.place.protect(array[0])  # A write to this row would end the process.
    reorder_beams(array, emulator.put([0, 0, 1]), 3)
    assert array[:, -1].tolist() == [0, 0, 1]


@pytest.mark.parametrize("bad", [-1, 1, 4, 2**32 + 3, -(2**63)])
def test_a_parent_outside_the_request(backend, bad):
    array, parents = backend.put([10, 11, 12, 13]), [1, 0, bad, 2]
    with pytest.raises(IndexError, match=rf"parents\[2\] is {bad}"):
        reorder_beams(array, parents, 2)
    assert backend.get(array).tolist() == [10, 11, 12, 13]
    if backend.runs_kernels:
        reorder_beams(array, backend.put(parents), 2)
        assert backend.get(array).tolist() == [11, 10, 12, 12]


def test_bad_arguments(backend):
    array = backend.put([[1, 0], [0, 0]])
    for arguments, error, message in [
        (([1, 0], [1, 0], 2), TypeError, "array"),
        ((array, [1, 0], 0), ValueError, "beam_width"),
        ((array, [1, 0], 1025), ValueError, "beam_width .* 1024"),
        ((array, [1, 0], 3), ValueError, "array"),
        ((array, [1], 2), ValueError, "parents"),
        ((array, [1.0, 0.0], 2), TypeError, "parents"),
        ((array, array[:, 0], 2), ValueError, "array shares memory with parents"),
    ]:
        with pytest.raises(error, match=message):
            reorder_beams(*arguments)
    assert backend.get(array).tolist() == [[1, 0], [0, 0]]


def test_a_float8_cache_on_the_cpu():
    torch = pytest.importorskip("torch")
    cache = torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn)
    reorder_beams(cache, [1, 0], 2)
    assert cache.float().tolist() == [2, 1]


# The first length is copied in 16-byte vectors, and the second byte by byte.
@pytest.mark.parametrize("length", [2**31 + 16, 2**31 + 1])
def test_offsets_past_32_bits(gpu, length):
    array = gpu.place.zeros((2, length), "uint8")
    array[0, -3:] = 1
    array[1, -3:] = 2
    reorder_beams(array, gpu.put([1, 0]), 2)
    assert [gpu.get(row[-4:]).tolist() for row in array] == [[0, 2, 2, 2], [0, 1, 1, 1]]
