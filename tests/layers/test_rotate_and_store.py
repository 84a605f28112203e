import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import layers

from ..support.layouts import INTEGERS, generators
from .operands import DTYPES, Operands, dtypes, layout_lists, rms_norm, widths


def rotated(x, cos, sin):
    """Returns the rotated heads, and the size of their terms."""
    result, size, half = x.copy(), abs(x), cos.shape[-1] // 2
    for i in range(2 * half):
        other = -x[..., i + half] if i < half else x[..., i - half]
        terms = x[..., i] * cos[:, :, None, i], other * sin[:, :, None, i]
        result[..., i], size[..., i] = sum(terms), sum(map(abs, terms))
    return result, size


@given(generators, dtypes, layout_lists, widths(256), st.sampled_from(INTEGERS), st.data())
def test_equals_its_definition(backend, rng, dtype, layouts, features, length_dtype, data):
    make, flag = Operands(backend, rng, dtype, layouts), lambda: data.draw(st.booleans())
    rows, tokens, heads, key_heads = (data.draw(st.integers(1, 3)) for _ in range(4))
    room, ring = data.draw(st.integers(tokens, 6)), flag()
    value_features = features if flag() else data.draw(widths(256))
    query, q = make.normal(rows, tokens, heads, features, when=flag() or flag())
    key, k = make.normal(rows, tokens, key_heads, features)
    value, v = make.normal(rows, tokens, key_heads, value_features)
    keys, old_keys = make.normal(rows, key_heads, room, features)
    values, old_values = make.normal(rows, key_heads, room, value_features)
    turning = 2 * data.draw(st.sampled_from([features // 2, features // 4, 0]))
    angles = data.draw(st.sampled_from([rows, 1])), tokens, turning
    (cos, c), (sin, s) = (make.normal(*angles, dtype=data.draw(dtypes)) for _ in range(2))
    (query_norm, q_norm), (key_norm, k_norm) = (make.normal(features, when=flag()) for _ in "qk")
    lengths, starts = make.put(rng.integers(-3, 2 * room, rows), length_dtype)

    angles = (cos, sin) if turning else (None, None)
    norms = {"query_norm": query_norm, "key_norm": key_norm, "eps": 0.1, "norm_offset": 1}
    found = layers.rotate_and_store(
        query, key, value, *angles, keys, values, lengths, **norms, ring=ring
    )
    assert found is query
    if query is not None:
        make.check(query, *rotated(q if q_norm is None else rms_norm(q, q_norm, 0.1, 1), c, s))
    k, k_size = rotated(k if k_norm is None else rms_norm(k, k_norm, 0.1, 1), c, s)
    size = np.zeros_like(old_keys)
    for row, token in np.ndindex(rows, tokens):
        position = int(starts.astype(np.int64)[row]) + token
        if position >= 0 and (ring or position < room):
            at = row, slice(None), position % room
            old_keys[at], size[at], old_values[at] = (
                k[row, token],
                k_size[row, token],
                v[row, token],
            )
    make.check(keys, old_keys, size)
    make.check(values, old_values, 0)
    make.check_others_unchanged()


@pytest.mark.parametrize("dtype", DTYPES)
def test_wild_lengths_write_nothing(backend, dtype):
    make = Operands(backend, np.random.default_rng(0), dtype)
    new, keys, values = (make.normal(*shape, 8)[0] for shape in [(5, 2, 1)] + [(5, 1, 4)] * 2)
    lengths, _ = make.put([2**63 - 1, -(2**63), 2**32, 2**32 - 1, -2], "int64")
    layers.rotate_and_store(None, new, new, None, None, keys, values, lengths)
    make.check_others_unchanged()
