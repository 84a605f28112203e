import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import layers

from ..support.layouts import INTEGERS, generators
from .operands import DTYPES, Operands, dtypes, layout_lists, widths


def attended(q, k, v, lengths, mask=None, window=None, scale=None, softcap=None, **more):
    """Returns the result for one query at a time, and the size of its terms."""
    (rows, tokens, heads, features), (_, key_heads, room, _) = q.shape, k.shape
    bias, sinks = more.get("bias"), more.get("sinks")
    bias = np.broadcast_to(0.0 if bias is None else bias, (rows, heads, tokens, room))
    result, size = np.zeros((2, rows, tokens, heads, v.shape[3]))
    for row, token, head in np.ndindex(rows, tokens, heads):
        last = room if lengths is None else int(lengths[row]) + token
        seen = [
            p
            for p in range(room)
            if last - (window or 2**70) < p <= last
            and (mask is None or mask[row % len(mask), p])
            and bias[row, head, token, p] > -np.inf
        ]
        at = row, head * key_heads // heads, seen
        scores = k[at] @ q[row, token, head] * (scale or features**-0.5)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        weights = np.exp(scores + bias[row, head, token, seen])
        if seen:
            weights /= weights.sum() + (0 if sinks is None else np.exp(sinks[head]))
            result[row, token, head], size[row, token, head] = weights @ v[at], weights @ abs(v[at])
    return result, 2 * size


@given(generators, dtypes, layout_lists, widths(256), st.sampled_from(INTEGERS[:3]), st.data())
def test_equals_its_definition(backend, rng, dtype, layouts, features, length_dtype, data):
    make, flag = Operands(backend, rng, dtype, layouts), lambda: data.draw(st.booleans())
    rows, tokens, key_heads, group = (data.draw(st.integers(1, most)) for most in (2, 3, 2, 5))
    heads, room = key_heads * group, data.draw(st.integers(0, 50))
    query, q = make.normal(rows, tokens, heads, features)
    keys, k = make.normal(rows, key_heads, room, features)
    values, v = make.normal(rows, key_heads, room, features if flag() else data.draw(widths(256)))
    arrays = {"lengths": (None, None)}
    numbers = {"scale": 0.05 if flag() else None, "softcap": 0.7 if flag() else None}
    if flag() or flag():
        arrays["lengths"] = make.put(rng.integers(-2, room + 3, rows), length_dtype)
        numbers["window"] = data.draw(st.sampled_from([None, 1, 5, 20, 2**62]))
    if flag():
        arrays["mask"] = make.put(rng.random((rows if flag() else 1, room)) < 0.7, "bool")
    if flag():
        arrays["sinks"] = make.normal(heads, dtype=data.draw(dtypes))
    if flag():
        bias = rng.normal(size=[size if flag() else 1 for size in (rows, heads, tokens)] + [room])
        arrays["bias"] = make.put(np.where(bias < -1, -np.inf, bias), data.draw(dtypes))
    out, _ = make.normal(*q.shape[:3], v.shape[3], when=flag())

    given = {name: array for name, (array, _) in arrays.items()}
    found = layers.attend(query, keys, values, **given, **numbers, out=out)
    on_host = {name: values for name, (_, values) in arrays.items()}
    make.check(found, *attended(q, k, v, **on_host, **numbers))
    make.check_others_unchanged()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", [64, 96, 256, 7])
@pytest.mark.parametrize("window", [None, 300])
def test_a_long_cache_is_split_among_blocks(backend, dtype, features, window):
    make = Operands(backend, np.random.default_rng(features), dtype)
    (query, q), (sinks, s) = make.normal(2, 2, 3, features, scale=2), make.normal(3)
    (keys, k), (values, v) = (make.normal(2, 1, 1200, features) for _ in "kv")
    found = layers.attend(query, keys, values, [1190, 20], window=window, sinks=sinks)
    make.check(found, *attended(q, k, v, [1190, 20], window=window, sinks=s))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", [64, 128])
def test_more_blocks_than_run_at_once(backend, dtype, features):
    make = Operands(backend, np.random.default_rng(0), dtype)
    rows = 2 * getattr(backend.place, "multiprocessors", 1) + 1
    (query, q), (keys, k), (values, v) = (make.normal(rows, 1, n, features) for n in (2, 80, 80))
    lengths = make.rng.integers(0, 80, rows)
    make.check(layers.attend(query, keys, values, lengths), *attended(q, k, v, lengths))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("room", [40, 600])
def test_what_a_token_does_not_see_has_no_effect(backend, dtype, poison, room):
    """Only the last token sees position 32, and only head 0 sees position 25."""
    make = Operands(backend, np.random.default_rng(0), dtype)
    query, q = make.normal(1, 3, 2, 16)
    cache, mask = make.rng.normal(size=(2, 1, 1, room, 16)), np.arange(room)[None] != 22
    cache[..., [*range(11), 22, 32, *range(33, room)], :] = poison
    bias = np.zeros((1, 2, 1, room))
    for hidden, clean in ([], np.s_[0, :2]), ([25], np.s_[0, :2, 1]):
        cache[..., hidden, :], bias[:, 1, :, hidden] = poison, -np.inf
        (keys, k), (values, v) = map(make.put, cache)
        options = {"mask": backend.put(mask), "window": 20, "bias": make.put(bias)[0]}
        found = layers.attend(query, keys, values, [30], **options)
        with np.errstate(invalid="ignore"):
            expected, size = attended(q, k, v, [30], mask, window=20, bias=bias)
        make.check(found[clean], expected[clean], size[clean])
        assert not np.isfinite(backend.get(found)[0, 2].astype(float)).any()


@pytest.mark.parametrize("window", [None, 1, 2, 2**63 - 1])
def test_tokens_before_and_after_the_cache(backend, window):
    make, lengths = Operands(backend, np.random.default_rng(0), "float32"), range(-8, 8)
    (query, q), (keys, k), (values, v) = (make.normal(16, *s, 8) for s in [(6, 1), (1, 4), (1, 4)])
    found = layers.attend(query, keys, values, [*lengths], window=window)
    make.check(found, *attended(q, k, v, lengths, window=window))


def test_wild_lengths_see_all_or_nothing(backend):
    make = Operands(backend, np.random.default_rng(0), "float32")
    (query, q), (keys, k), (values, v) = (make.normal(4, *s, 8) for s in [(2, 1), (1, 9), (1, 9)])
    lengths = [2**63 - 1, -(2**63), 2**32, -(2**32) + 3]
    for window in (None, 4):
        found = layers.attend(query, keys, values, backend.put(lengths), window=window)
        make.check(found, *attended(q, k, v, lengths, window=window))


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_scores_do_not_overflow(backend, dtype):
    """A product of 64 * 200 * 200 is past float16, and a mask may add the lowest float."""
    query = backend.put(np.full((1, 1, 1, 64), 200), dtype)
    keys = backend.put(np.repeat([200, -200, 200, 204], 64).reshape(1, 1, 4, 64), dtype)
    values = backend.put(np.repeat([2, 100, 4, 100], 64).reshape(1, 1, 4, 64), dtype)
    bias = backend.put([[[[0, 0, 0, np.finfo(np.float32).min]]]], "float32")
    found = backend.get(layers.attend(query, keys, values, None, bias=bias))
    np.testing.assert_array_equal(found.astype(float), 3)
