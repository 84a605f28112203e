"""What the layers refuse, and the other forms in which they take their arrays."""

import numpy as np
import pytest

from cupydecode import layers

from .operands import DTYPES

HEADS, CACHE, ANGLES = (2, 1, 4, 8), (2, 2, 5, 8), (2, 1, 8)
# A tuple is the shape of a new array. Each call is valid as it stands.
CALLS = {
    "rms_norm": {"x": (2, 8), "weight": (8,), "out": (2, 8)},
    "linear": {"x": (2, 8), "weight": (3, 8), "out": (2, 3)},
    "attend": {"query": HEADS, "keys": CACHE, "values": CACHE, "lengths": [1, 2], "out": HEADS},
    "rotate_and_store": {"query": HEADS, "key": (2, 1, 2, 8), "value": (2, 1, 2, 8)}
    | {"cos": ANGLES, "sin": ANGLES, "keys": CACHE, "values": CACHE, "lengths": [1, 2]},
}
WIDE, SEVEN = (2, 2, 5, 257), (2, 7, 2, 8)
BAD = [
    ("rms_norm", {"x": ()}, ValueError, r"x must have shape \[..., K\]"),
    ("rms_norm", {"x": np.ones((2, 8))}, TypeError, "x must be float32, float16 or bfloat16"),
    ("rms_norm", {"weight": (7,)}, ValueError, r"weight must have shape \[8\], got \[7\]"),
    ("rms_norm", {"weight": np.ones(8, "float16")}, TypeError, "weight must be float32, as x is"),
    ("rms_norm", {"residual": (8,)}, ValueError, r"residual must have shape \[2, 8\]"),
    ("rms_norm", {"eps": -1}, ValueError, "eps must be from 0"),
    ("rms_norm", {"offset": "1"}, TypeError, "offset must be a number"),
    ("linear", {"weight": (8, 3)}, ValueError, r"weight must have shape \[N, 8\], got \[8, 3\]"),
    ("linear", {"bias": (8,)}, ValueError, r"bias must have shape \[3\]"),
    ("linear", {"gate": (4, 8)}, ValueError, r"gate must have shape \[3, 8\]"),
    ("linear", {"norm": (3,)}, ValueError, r"norm must have shape \[8\]"),
    ("linear", {"out": (2, 8)}, ValueError, r"out must have shape \[2, 3\]"),
    ("linear", {"activation": "swish"}, ValueError, "activation must be one of"),
    ("linear", {"constant_weights": "no"}, ValueError, "constant_weights must be one of"),
    ("linear", {"experts": [[0], [1]]}, ValueError, r"x must have shape \[..., 1, K\]"),
    ("linear", {"experts": [0, 1]}, ValueError, r"weight must have shape \[E, N, 8\]"),
    ("linear", {"experts": [0, 1, 1]}, ValueError, r"experts must have shape \[2\]"),
    ("linear", {"experts": [0.5, 1]}, TypeError, "experts must hold integers"),
    ("attend", {"query": (2, 4, 8)}, ValueError, r"query must have shape \[B, n, H, D\]"),
    ("attend", {"query": (2, 1, 3, 8)}, ValueError, "3 heads of query must be a multiple of the 2"),
    ("attend", {"keys": (1, 2, 5, 8)}, ValueError, r"keys must have shape \[2, G, S, 8\]"),
    ("attend", {"values": (2, 2, 6, 8)}, ValueError, r"values must have shape \[2, 2, 5, D\]"),
    ("attend", {"values": WIDE}, ValueError, "values must have 1 to 256 features, got 257"),
    ("attend", {"lengths": [1]}, ValueError, r"lengths must have shape \[2\]"),
    ("attend", {"lengths": None, "window": 2}, ValueError, "needs lengths"),
    ("attend", {"window": 0}, ValueError, "window must be from 1"),
    ("attend", {"softcap": 0}, ValueError, "softcap must be from"),
    ("attend", {"scale": float("nan")}, ValueError, "scale must be from"),
    ("attend", {"mask": (2, 5)}, TypeError, "mask must be bool, got float32; a float mask goes in"),
    ("attend", {"mask": np.ones((3, 5), bool)}, ValueError, r"mask must have shape \[2, 5\]"),
    ("attend", {"bias": (2, 2, 1, 5)}, ValueError, r"bias must have shape \[2, 4, 1, 5\]"),
    ("attend", {"sinks": (2,)}, ValueError, r"sinks must have shape \[4\]"),
    ("rotate_and_store", {"query": (2, 2, 4, 8)}, ValueError, r"query must have shape \[2, 1, H"),
    ("rotate_and_store", {"keys": (2, 1, 5, 8)}, ValueError, r"keys must have shape \[2, 2, S"),
    ("rotate_and_store", {"cos": (2, 1, 7)}, ValueError, "an even number of features"),
    ("rotate_and_store", {"cos": (2, 1, 10)}, ValueError, "at most the 8 of a head"),
    ("rotate_and_store", {"sin": (2, 1, 4)}, ValueError, r"sin must have shape \[B, 1, 8\]"),
    ("rotate_and_store", {"sin": None}, TypeError, "both be arrays, or both be None"),
    ("rotate_and_store", {"key_norm": (16,)}, ValueError, r"key_norm must have shape \[8\]"),
    ("rotate_and_store", {"values": np.ones(CACHE).tolist()}, TypeError, "written in place"),
    (
        "rotate_and_store",
        {"query": None, "key": SEVEN, "value": SEVEN, "ring": True},
        ValueError,
        "a ring of 5 positions cannot take 7 tokens",
    ),
]


def arguments_for(backend, name, dtype="float32", **changes):
    def made(value):
        if isinstance(value, tuple):
            return backend.put(np.random.default_rng(len(value)).integers(-2, 3, value), dtype)
        return backend.put(value) if isinstance(value, np.ndarray) else value

    return {key: made(value) for key, value in (CALLS[name] | changes).items()}


def test_a_bad_argument_raises_and_nothing_is_written(backend):
    for name, changes, error, message in BAD:
        arguments = arguments_for(backend, name, **changes)
        arrays = [each for each in arguments.values() if hasattr(each, "shape")]
        before = [backend.get(each) for each in arrays]
        with pytest.raises(error, match=message):
            getattr(layers, name)(**arguments)
        assert all(map(np.array_equal, map(backend.get, arrays), before))


def test_a_tuple_of_weights_is_checked(backend):
    x, weight, bias = (backend.put(np.ones(shape), "float32") for shape in [(2, 8), (3, 8), 3])
    for arguments, message in [
        ({"weight": (weight,) * 4}, "at most 3 matrices"),
        ({"weight": (weight,) * 2, "bias": bias}, "bias must be a tuple of 2"),
        ({"weight": (weight,) * 2, "gate": weight}, "gate needs one weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            layers.linear(x, **arguments)


def test_an_array_that_is_written_shares_no_memory(backend):
    square = backend.put(np.ones((9, 8)), "float32")
    attention, rotary = (arguments_for(backend, name) for name in ("attend", "rotate_and_store"))
    for call in [
        lambda: layers.rms_norm(square[:8], square[8], out=square[1:]),
        lambda: layers.linear(square[:1], square[1:], out=square[:1]),
        lambda: layers.attend(**attention | {"out": attention["query"]}),
        lambda: layers.rotate_and_store(**rotary | {"values": rotary["keys"]}),
        lambda: layers.rotate_and_store(**rotary | {"key": rotary["query"][:, :, :2]}),
    ]:
        with pytest.raises(ValueError, match="shares memory with"):
            call()


def test_an_axis_past_the_limit_is_refused():
    wide = np.broadcast_to(np.float32(1), (1, 2**28 + 1))
    with pytest.raises(ValueError, match="each axis of x may have at most 268435456 elements"):
        layers.linear(wide, wide)


@pytest.mark.parametrize("dtype", DTYPES)
def test_lists_and_columns_give_the_same(backend, dtype):
    arguments = arguments_for(backend, "attend", dtype, out=None, sinks=(4,))
    expected = backend.get(layers.attend(**arguments))
    lists = {k: backend.get(arguments[k]).astype(float).tolist() for k in ("keys", "sinks")}
    others = {"mask": [[True] * 5], "lengths": backend.put([[1], [2]], "uint8")}
    assert np.array_equal(backend.get(layers.attend(**arguments | lists | others)), expected)


def test_a_plan_serves_other_addresses_and_alignments(backend):
    rng = np.random.default_rng(0)
    x, weight = rng.integers(-3, 4, (2, 48)), rng.integers(-3, 4, (5, 48))
    held = [backend.put(each, "float16") for each in (x, weight)]
    for start in 0, 8, 1, 16, 3:
        found = layers.linear(*(each[:, start : start + 32] for each in held))
        expected = x[:, start : start + 32] @ weight[:, start : start + 32].T
        assert np.array_equal(backend.get(found), expected)
