"""`set_stop_value_multi_ends` against a Python loop, and the arguments that it refuses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import set_stop_value_multi_ends

from ..support.layouts import INTEGERS, StridedArray, generators, layouts

SIGNED = INTEGERS[:4]


@given(
    rng=generators,
    rows=st.sampled_from([0, 1, 5, 129]),  # 129 rows take a second block.
    beam_search=st.booleans(),
    host_ends=st.booleans(),
    data=st.data(),
)
def test_follows_the_table(backend, rng, rows, beam_search, host_ends, data):
    def in_random_layout(size, high, dtypes):
        values = rng.integers(0, high, size).astype(data.draw(st.sampled_from(dtypes)))
        shaped = values[:, None] if data.draw(st.booleans()) else values
        return values.tolist(), StridedArray(backend, shaped, data.draw(layouts))

    tokens, topk_ids = in_random_layout(rows, 8, SIGNED)
    flags, stop_flags = in_random_layout(rows + rng.integers(3), 2, ["bool", "int32"])
    lengths, seq_lens = in_random_layout(rows + rng.integers(3), 3, INTEGERS)
    ends, end_ids = in_random_layout(rng.integers(1, 4), 8, INTEGERS)
    next_values, next_tokens = in_random_layout(rows + rng.integers(3), 100, INTEGERS)

    set_stop_value_multi_ends(
        topk_ids.array,
        stop_flags.array,
        seq_lens.array,
        ends if host_ends else end_ids.array,
        next_tokens.array,
        beam_search,
    )

    for row in range(rows):
        if not flags[row]:
            next_values[row] = tokens[row]
        elif lengths[row] == 0:
            tokens[row] = -1
        else:
            tokens[row] = next_values[row] = ends[0]
        if not beam_search and tokens[row] in ends:
            flags[row] = True
    for strided, values in [(topk_ids, tokens), (stop_flags, flags), (next_tokens, next_values)]:
        strided.assert_holds(np.reshape(values, strided.array.shape))
    seq_lens.assert_unchanged()
    end_ids.assert_unchanged()


def arguments(backend):
    return {
        "topk_ids": backend.put([5, 2, 7]),
        "stop_flags": backend.put([False, False, True]),
        "seq_lens": backend.put([1, 1, 1]),
        "end_ids": backend.put([2]),
        "next_tokens": backend.put([0, 0, 0], "int32"),
    }


def test_ids_are_compared_in_all_their_bits(backend):
    given = arguments(backend) | {"end_ids": [9, 2**32 + 5]}
    set_stop_value_multi_ends(**given)
    assert backend.get(given["stop_flags"]).tolist() == [False, False, True]


def test_one_end_id_needs_no_list(backend):
    for end in (2, backend.put(2)):
        given = arguments(backend) | {"end_ids": end}
        set_stop_value_multi_ends(**given)
        assert backend.get(given["next_tokens"]).tolist() == [5, 2, 2]
        assert backend.get(given["stop_flags"]).tolist() == [False, True, True]


def test_next_tokens_may_be_topk_ids(backend):
    tokens, flags = backend.put([5, 6, 7]), backend.put([False, True, True])
    set_stop_value_multi_ends(tokens, flags, [1, 1, 0], [2], tokens)
    assert backend.get(tokens).tolist() == [5, 2, -1]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("topk_ids", [5, 2, 7], TypeError),  # A list cannot be changed in place.
        ("topk_ids", np.zeros(3), TypeError),
        ("topk_ids", np.zeros((3, 2), int), ValueError),
        ("stop_flags", np.zeros(3), TypeError),
        ("stop_flags", np.zeros(2, bool), ValueError),
        ("seq_lens", [1, 1], ValueError),
        ("end_ids", [], ValueError),
        ("end_ids", [[1, 2]], ValueError),
        ("end_ids", [2.5], TypeError),
        ("end_ids", [2**40], ValueError),  # The int32 next_tokens cannot hold this.
        ("next_tokens", np.zeros(2, int), ValueError),
    ],
)
def test_bad_arguments_change_nothing(backend, name, value, error):
    good = arguments(backend)
    bad = backend.put(value) if isinstance(value, np.ndarray) else value
    with pytest.raises(error, match=name):
        set_stop_value_multi_ends(**good | {name: bad})
    for key, array in arguments(backend).items():
        np.testing.assert_array_equal(backend.get(good[key]), backend.get(array))


def test_capture_needs_end_ids_on_the_device(emulator, monkeypatch):
    given = arguments(emulator)
    monkeypatch.setattr(emulator.place, "in_capture", True)
    set_stop_value_multi_ends(**given)
    with pytest.raises(RuntimeError, match="end_ids"):
        set_stop_value_multi_ends(**given | {"end_ids": [2]})
