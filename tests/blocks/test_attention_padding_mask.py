"""`attention_padding_mask` against a Python loop, and the arguments that it refuses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import attention_padding_mask

from ..support.layouts import (
    FLOATS,
    INTEGERS,
    StridedArray,
    assert_same_bits,
    generators,
    layouts,
    random_bits,
)

PAD = 3


def padded_row(rng, length):
    """Ids with pads among them, and any number of pads after them."""
    row = rng.integers(2, 5, length)
    row[rng.integers(length + 1) :] = PAD
    return row


def stripped_length(row):
    return len(bytes(row.tolist()).rstrip(bytes([PAD])))


def masked_in_a_loop(scores, begins, value):
    expected = scores.copy()
    for a in range(len(scores)):
        expected[a, ..., begins[a % len(begins)] :] = value
    return expected


@given(
    rng=generators,
    count=st.integers(1, 3),
    repeats=st.integers(0, 2),
    middle=st.lists(st.integers(1, 3), max_size=3),
    columns=st.sampled_from([0, 1, 7, 8, 16, 33, 200]),  # Only some give 16-byte alignment.
    dtype=st.sampled_from([*FLOATS, "int8", "int64"]),
    id_dtype=st.sampled_from([*INTEGERS, *FLOATS]),
    layout=st.tuples(layouts, layouts),
    target=st.sampled_from(["new", "in place", "same layout", "transposed"]),
)
def test_matches_a_loop(
    backend, rng, count, repeats, middle, columns, dtype, id_dtype, layout, target
):
    values = random_bits(rng, (count * repeats, *middle, columns), dtype)
    rows = np.array([padded_row(rng, columns) for _ in range(count)])
    begins = [stripped_length(row) for row in rows]
    scores = StridedArray(backend, values, layout[0])
    ids = StridedArray(backend, rows.astype(id_dtype), layout[1])
    out = {"new": None, "in place": scores}.get(target)
    if target in ("same layout", "transposed"):
        out = StridedArray(
            backend, np.ones_like(values), layout[0] if target == "same layout" else target
        )

    masked, pad_begin = attention_padding_mask(
        scores.array, ids.array, pad_id=PAD, mask_value=-77, out=out and out.array
    )

    assert_same_bits(backend.get(pad_begin), np.array(begins, "int32"))
    if out:
        assert masked is out.array
        out.assert_holds(masked_in_a_loop(values, begins, -77))
    else:
        assert_same_bits(backend.get(masked), masked_in_a_loop(values, begins, -77))
    if out is not scores:
        scores.assert_unchanged()
    ids.assert_unchanged()


@pytest.mark.parametrize("dtype", ["int8", *FLOATS])
@pytest.mark.parametrize("in_place", [False, True])
def test_every_pad_position_at_every_alignment(backend, dtype, in_place):
    # Rows of 35 start at every distance from a 16-byte boundary, and 37 is coprime with 16.
    begins = np.arange(37) % 36
    ids = np.where(np.arange(35) < begins[:, None], 1, PAD)
    values = random_bits(np.random.default_rng(0), (37 * 16, 35), dtype)
    scores = backend.put(values)
    masked, _ = attention_padding_mask(
        scores, backend.put(ids), pad_id=PAD, mask_value=-77, out=scores if in_place else None
    )
    assert_same_bits(backend.get(masked), masked_in_a_loop(values, begins, -77))


@given(generators, st.lists(st.integers(0, 150), min_size=1, max_size=4), st.booleans(), layouts)
def test_ragged_rows(backend, rng, lengths, host_offsets, layout):
    rows = [padded_row(rng, length) for length in lengths]
    begins = [stripped_length(row) for row in rows]
    flat, offsets = np.concatenate([[1], *rows, [1]]), np.cumsum([1, *lengths])
    values = rng.random((2 * len(rows), 2, 100))  # A row of ids may be longer than these 100.

    masked, pad_begin = attention_padding_mask(
        backend.put(values),
        StridedArray(backend, flat[:, None] if rng.integers(2) else flat, layout).array,
        pad_id=PAD,
        mask_value=-1,
        source_offsets=offsets if host_offsets else backend.put(offsets, "int32"),
    )

    assert backend.get(pad_begin).tolist() == begins
    assert_same_bits(backend.get(masked), masked_in_a_loop(values, begins, -1))


def test_rows_longer_than_a_block(backend):
    begins = [0, 1, 1024, 1025, 4999, 5000]
    ids = backend.put(np.where(np.arange(5000) == np.array(begins)[:, None] - 1, 1, PAD))
    scores = backend.put(np.zeros((6, 5000), "float16"))
    masked, pad_begin = attention_padding_mask(scores, ids, pad_id=PAD, mask_value=1)
    assert backend.get(pad_begin).tolist() == begins
    assert (backend.get(masked) == 0).sum(axis=1).tolist() == begins


def test_out_of_range_offsets_on_the_device_are_clamped(device):
    offsets = device.put([-5, 2, 1, 2**62, -(2**63)])
    _, pad_begin = attention_padding_mask(
        device.put(np.zeros((4, 3))), [1, 1, 1], pad_id=0, mask_value=1, source_offsets=offsets
    )
    assert device.get(pad_begin).tolist() == [2, 0, 2, 0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [-1e9, -np.inf, np.nan, -0.0, 0.1, 1 + 2**-8, 1 + 3 * 2**-8])
def test_mask_value_is_rounded_to_the_scores(backend, dtype, value):
    scores = backend.put([[1]], dtype)
    masked, _ = attention_padding_mask(scores, [[0]], pad_id=0.0, mask_value=value)
    with np.errstate(over="ignore"):
        assert_same_bits(backend.get(masked), np.array([[value]]).astype(dtype))


def test_large_ids_are_compared_exactly(backend):
    scores = backend.put(np.zeros((1, 2)))
    _, pad_begin = attention_padding_mask(scores, [[2**60 + 1, 2**60]], pad_id=2**60, mask_value=1)
    assert backend.get(pad_begin).tolist() == [1]


def test_no_rows(backend):
    empty = backend.put(np.zeros((0, 4)))
    masked, pad_begin = attention_padding_mask(empty, empty, pad_id=0, mask_value=1)
    assert (backend.get(masked).shape, backend.get(pad_begin).shape) == ((0, 4), (0,))


def test_dense_rows_use_vector_loads_without_waiting(emulator, monkeypatch):
    scores, ids = emulator.put(np.zeros((4, 2, 3, 9), "float16")), emulator.put(np.ones((2, 9)))
    monkeypatch.setattr(emulator.place, "launches", [])
    monkeypatch.setattr(emulator.place, "in_capture", True)
    attention_padding_mask(scores, ids, pad_id=0, mask_value=1)
    assert emulator.place.launches == ["find_pad_begin", "mask_scores<u16, uint4>"]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": np.zeros(3)}, ValueError, "scores"),
        ({"scores": np.zeros((3, 3))}, ValueError, "multiple of the 2 rows"),
        ({"scores": np.zeros((2, 3), bool)}, TypeError, "scores"),
        ({"scores": np.zeros((2, 3), "int8"), "mask_value": 128}, ValueError, "mask_value"),
        ({"scores": np.zeros((2, 3), "int8"), "mask_value": -np.inf}, ValueError, "mask_value"),
        ({"source_ids": [[0, 0], [0, 0]]}, ValueError, "source_ids"),
        ({"source_ids": np.zeros((0, 3))}, ValueError, "source_ids"),
        ({"pad_id": 0.5}, TypeError, "pad_id"),
        ({"mask_value": "0"}, TypeError, "mask_value"),
        ({"source_offsets": [0, 3, 6]}, ValueError, "source_ids"),
        ({"source_ids": [0, 0], "source_offsets": [0, 2, 1]}, ValueError, "source_offsets"),
        ({"source_ids": [0, 0], "source_offsets": [0, 1, 3]}, ValueError, "source_offsets"),
        ({"source_ids": [0, 0], "source_offsets": []}, ValueError, "source_offsets"),
    ],
)
def test_bad_arguments(backend, changes, error, message):
    out = backend.put(np.zeros((2, 3)))
    given = {"scores": np.ones((2, 3)), "source_ids": [[0] * 3] * 2, "pad_id": 0, "mask_value": 1}
    given = {k: backend.put(v) if hasattr(v, "shape") else v for k, v in (given | changes).items()}
    with pytest.raises(error, match=message):
        attention_padding_mask(**given, out=out)
    assert not backend.get(out).any()


def test_out_may_not_be_a_shifted_view_of_the_scores(backend):
    buffer = backend.put(np.zeros((1, 4)))
    with pytest.raises(ValueError, match="out shares memory with scores"):
        attention_padding_mask(
            buffer[:, 1:], [[1, 1, 0]], pad_id=0, mask_value=1, out=buffer[:, :3]
        )


@pytest.mark.parametrize("in_place", [False, True])
def test_offsets_past_32_bits(gpu, in_place):
    scores = gpu.place.zeros((2, 32769, 32768), "float16")
    scores[-1, -1] = 2
    ids = gpu.put(np.arange(32768) < [[5], [32001]], "int32")
    masked, _ = attention_padding_mask(
        scores, ids, pad_id=0, mask_value=-1, out=scores if in_place else None
    )
    assert gpu.get(masked[-1, -1]).tolist() == [2] * 32001 + [-1] * 767
