"""`save_output_dygraph` against a Python loop, and the arguments that it refuses."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import save_output_dygraph

from ..support.layouts import FLOATS, INTEGERS, StridedArray, generators, layouts, random_bits

POOL_AND_TOKENS = st.one_of(
    st.tuples(st.sampled_from(INTEGERS), st.sampled_from(INTEGERS)),
    st.tuples(st.sampled_from(["float32", "float64"]), st.sampled_from([*FLOATS, "int32"])),
    st.sampled_from(FLOATS).map(lambda dtype: (dtype, dtype)),
)


@given(
    rng=generators,
    slots=st.sampled_from([0, 1, 4, 50]),
    ids=st.integers(0, 3),
    length=st.integers(1, 6),
    dtypes=POOL_AND_TOKENS,
    check=st.booleans(),
    data=st.data(),
)
def test_matches_a_loop(backend, rng, slots, ids, length, dtypes, check, data):
    def in_random_layout(values, column=False):
        shaped = values[:, None] if column and data.draw(st.booleans()) else values
        return StridedArray(backend, shaped, data.draw(layouts))

    overshoot = 0 if check else 2  # A target may lie this far outside the pool.
    state_rows = slots + rng.integers(2)
    rows = state_rows * ids + 1
    # The rows are distinct, because two slots that name one cell race.
    targets = rng.permutation(rows + overshoot)[: state_rows * ids].reshape(state_rows, ids)
    targets[rng.random(targets.shape) < 0.3] = -1
    targets = targets.astype(data.draw(st.sampled_from(INTEGERS[:3])))
    steps = rng.integers(1 - overshoot, length + 1 + overshoot, state_rows)
    steps = steps.astype(data.draw(st.sampled_from(INTEGERS[:4])))
    expected = random_bits(rng, (rows, length), dtypes[0])
    if dtypes[0] == dtypes[1]:
        tokens = random_bits(rng, (slots,), dtypes[1])
    else:
        tokens = rng.uniform(0, 127, slots).astype(dtypes[1])
    pool, inputs = (
        in_random_layout(expected),
        [
            in_random_layout(tokens, column=True),
            in_random_layout(targets),
            in_random_layout(steps, column=True),
        ],
    )

    save_output_dygraph(pool.array, *(strided.array for strided in inputs), check=check)

    for b, j in itertools.product(range(slots), range(ids)):
        if 0 <= targets[b, j] < rows and 1 <= steps[b] <= length:
            expected[targets[b, j], steps[b] - 1 : steps[b]] = tokens[b : b + 1]
    pool.assert_holds(expected)
    for strided in inputs:
        strided.assert_unchanged()


@pytest.mark.parametrize(
    ("row", "step", "message"),
    [
        (2, 1, r"result_ids\[1, 0\] is 2"),
        (2**32 + 1, 1, "result_ids"),
        (1, 0, r"step_idx\[1\] is 0"),
        (1, 4, r"step_idx\[1\] is 4"),
        (1, -(2**63), "step_idx"),
    ],
)
def test_a_target_outside_the_pool(backend, row, step, message):
    pool = backend.put(np.zeros((2, 3), int))
    with pytest.raises(IndexError, match=message):
        save_output_dygraph(pool, [7, 8], [0, row], [1, step])
    assert not backend.get(pool).any()
    save_output_dygraph(pool, [7, 8], [0, row], [1, step], check=False)
    assert backend.get(pool).tolist() == [[7, 0, 0], [0, 0, 0]]


def test_steps_without_a_live_id_are_not_checked(backend):
    pool = backend.put(np.zeros((1, 2), int))
    save_output_dygraph(pool, [7, 8], backend.put([-1, 0, 99]), backend.put([0, 2, 99]))
    save_output_dygraph(pool, [], [], [])
    assert backend.get(pool).tolist() == [[0, 8]]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("all_token_ids", [[0, 0]], TypeError),
        ("all_token_ids", np.zeros(4, int), ValueError),
        ("all_token_ids", np.zeros((2, 2), bool), TypeError),
        ("all_token_ids", np.zeros((2, 2), "float16"), TypeError),  # The tokens are integers.
        ("tokens", [0.5, 1.5], TypeError),
        ("tokens", [[1, 2], [3, 4]], ValueError),
        ("result_ids", [0], ValueError),
        ("result_ids", [[[0]], [[1]]], ValueError),
        ("step_idx", [1], ValueError),
        ("step_idx", [1.0, 1.0], TypeError),
    ],
)
def test_bad_arguments(backend, name, value, error):
    pool = backend.put(np.zeros((2, 2), int))
    good = {"all_token_ids": pool, "tokens": [7, 8], "result_ids": [0, 1], "step_idx": [1, 1]}
    bad = backend.put(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=name):
        save_output_dygraph(**good | {name: bad})
    assert not backend.get(pool).any()


def test_only_the_unchecked_call_can_be_captured(emulator, monkeypatch):
    arrays = [emulator.put(values) for values in ([[0]], [7], [0], [1])]
    monkeypatch.setattr(emulator.place, "in_capture", True)
    with pytest.raises(RuntimeError, match="check=True"):
        save_output_dygraph(*arrays)
    assert arrays[0][0, 0] == 0
    save_output_dygraph(*arrays, check=False)
    assert arrays[0][0, 0] == 7


def test_offsets_past_32_bits(gpu):
    pool = gpu.place.zeros((65537, 32768), "int32")
    save_output_dygraph(pool, [7], gpu.put([65536], "int32"), gpu.put([32768], "int32"))
    assert gpu.get(pool[-1]).tolist() == [0] * 32767 + [7]
    assert not gpu.get(pool[0]).any()
