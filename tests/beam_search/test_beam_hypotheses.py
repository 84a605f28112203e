"""`BeamHypotheses`, the pool of finished beams: its shapes, slices and reuse of memory."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import BeamHypotheses
from cupydecode._runtime import view

from ..support.decoding import while_capturing


def fields(b, k, length):
    return {
        "output_ids_tgt": ((b, 2 * k, length), "int32"),
        "sequence_lengths_tgt": ((b, 2 * k), "int32"),
        "cum_log_probs": ((b, 2 * k), "float32"),
        "normed_scores": ((b, 2 * k), "float32"),
        "log_probs": ((b, 2 * k, length), "float32"),
        "min_normed_scores": ((b,), "float32"),
        "num_beams": ((b,), "int32"),
        "is_done": ((b,), "bool"),
    }


def pool_of(backend, *size):
    pool = BeamHypotheses.empty(like=backend.like)
    pool.reshape(*size)
    return pool


def pointers(pool):
    return [view(getattr(pool, name), name).pointer for name in fields(0, 0, 0)]


sizes = st.tuples(st.integers(0, 5), st.integers(1, 9), st.integers(0, 70))


@given(st.lists(sizes, min_size=1, max_size=3), st.integers(-(2**31), 2**31 - 1), st.data())
def test_init_resets_exactly_the_requests_of_its_slice(backend, history, end_id, data):
    pool = BeamHypotheses.empty(like=backend.like)
    for size in history:
        pool.reshape(*size)
    start = data.draw(st.integers(0, size[0]))
    count = data.draw(st.integers(0, size[0] - start))
    for name in fields(*size):
        getattr(pool, name)[...] = 1

    pool.slice(start, count).init(end_id)

    for name, (shape, dtype) in fields(*size).items():
        expected = np.ones(shape, dtype)
        expected[start : start + count] = end_id if name == "output_ids_tgt" else 0
        np.testing.assert_array_equal(backend.get(getattr(pool, name)), expected, strict=True)


def test_empty_and_released_pools_have_size_zero(backend):
    released = pool_of(backend, 2, 3, 4)
    part = released.slice(1, 1)
    released.release()
    for pool in (BeamHypotheses.empty(backend.like), released):
        pool.init(0)
        assert all(backend.get(getattr(pool, name)).size == 0 for name in fields(0, 0, 0))
    part.init(5)
    assert (backend.get(part.output_ids_tgt) == 5).all()


def test_reshape_keeps_memory_that_is_large_enough(backend):
    pool = pool_of(backend, 4, 3, 10)
    before = pointers(pool)
    for size in [(1, 1, 1), (2, 6, 10), (4, 3, 10)]:
        pool.reshape(*size)
        assert pointers(pool) == before


def test_growing_cannot_be_captured(device):
    pool = BeamHypotheses.empty(device.put([0]))

    def grow():
        with pytest.raises(RuntimeError, match="capture"):
            pool.reshape(2, 2, 2)

    while_capturing(device, grow)
    assert pool.num_beams.shape == (0,)


def test_reshaping_a_slice_leaves_its_pool_alone(backend):
    pool = pool_of(backend, 4, 2, 3)
    pool.init(7)
    part = pool.slice(1, 2)
    part.reshape(1, 1, 2)
    part.init(9)
    assert (backend.get(pool.output_ids_tgt) == 7).all()


def test_init_is_one_launch_and_repr_does_not_wait(emulator, monkeypatch):
    pool = pool_of(emulator, 3, 2, 500)
    monkeypatch.setattr(emulator.place, "launches", [])
    monkeypatch.setattr(emulator.place, "in_capture", True)
    pool.init(1)
    assert len(emulator.place.launches) == 1
    assert "batch_size=3, beam_width=2, max_sequence_length=500" in repr(pool)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.reshape(-1, 2, 3), ValueError, "batch_size"),
        (lambda p: p.reshape(1, 1025, 3), ValueError, "beam_width .* 1024"),
        (lambda p: p.reshape(1, 2, 3.0), TypeError, "max_sequence_length"),
        (lambda p: p.init(2**31), ValueError, "end_id"),
        (lambda p: p.slice(-1, 1), ValueError, "batch_index"),
        (lambda p: p.slice(1, 2), ValueError, "size"),
    ],
)
def test_bad_arguments_change_nothing(backend, call, error, message):
    pool = pool_of(backend, 2, 2, 3)
    pool.init(4)
    with pytest.raises(error, match=message):
        call(pool)
    np.testing.assert_array_equal(backend.get(pool.output_ids_tgt), np.full((2, 4, 3), 4))


def test_a_field_replaced_by_a_smaller_array_is_refused(backend):
    pool = pool_of(backend, 2, 2, 3)
    pool.log_probs = pool.log_probs[:1]
    with pytest.raises(ValueError, match="log_probs"):
        pool.init(0)


def test_offsets_past_32_bits(gpu):
    pool = pool_of(gpu, 16385, 2, 32768)
    pool.log_probs[-1] = 1
    pool.init(3)
    assert (gpu.get(pool.output_ids_tgt[-1]) == 3).all()
    assert not gpu.get(pool.log_probs[-1]).any()
