import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import layers

from ..support.layouts import INTEGERS, generators
from .operands import DTYPES, Operands, dtypes, layout_lists, rms_norm, widths

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": np.vectorize(lambda x: x * (1 + math.erf(x / 2**0.5)) / 2, otypes=[float]),
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x * (x > 0),
}
activations = st.sampled_from([None, *ACTIVATIONS])


def check_product(make, leading, outputs, width, activation=None, normed=False, extras=False):
    """`outputs` has the size of each matrix. `extras` adds biases, and a residual to write over."""
    x, h = make.normal(*leading, width, scale=30 if normed else 1)
    norm, norm_values = make.normal(width, when=normed)
    weights = [make.normal(size, width, scale=max(width, 1) ** -0.5) for size in outputs]
    gate, gate_values = make.normal(outputs[0], width, scale=max(width, 1) ** -0.5, when=activation)
    biases = [make.normal(size, when=extras and i != 1) for i, size in enumerate(outputs)]
    residual, added = make.normal(*leading, sum(outputs), when=extras)
    pick = tuple if len(outputs) > 1 else next
    found = layers.linear(
        x,
        pick(array for array, _ in weights),
        pick(array for array, _ in biases),
        norm=norm,
        eps=1e-3,
        norm_offset=1,
        gate=gate,
        activation=activation or "silu",
        residual=residual,
        constant_weights=normed,
        out=residual,
    )

    h = rms_norm(h, norm_values, 1e-3, 1) if normed else h
    matrix = np.concatenate([values for _, values in weights])
    pairs = zip(outputs, biases, strict=True)
    bias = np.concatenate([np.zeros(size) if b is None else b for size, (_, b) in pairs])
    # Errors of either sign add up as a random walk does.
    expected, size = h @ matrix.T + bias, 2 * np.sqrt(h**2 @ matrix.T**2) + abs(bias)
    if activation:
        gate_size = 2 * np.sqrt(h**2 @ gate_values.T**2)
        factor = ACTIVATIONS[activation](h @ gate_values.T)
        expected, size = expected * factor, size * abs(factor) + abs(expected) * gate_size
    added = added if extras else 0
    make.check(found, expected + added, size + abs(expected) + abs(added))
    make.check_others_unchanged()


@given(generators, dtypes, layout_lists, widths(200), activations, st.data())
def test_equals_its_definition(backend, rng, dtype, layouts, width, activation, data):
    leading = data.draw(st.lists(st.integers(0, 4), max_size=4))
    outputs = data.draw(st.lists(st.integers(0, 40), min_size=1, max_size=1 if activation else 3))
    flags = data.draw(st.booleans()), data.draw(st.booleans())
    check_product(
        Operands(backend, rng, dtype, layouts), leading, outputs, width, activation, *flags
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 8, 13, 35])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_each_launch_shape(backend, dtype, tokens, activation):
    """The rows are longer than a block reads at once, or there are more than fill the GPU."""
    make = Operands(backend, np.random.default_rng(tokens), dtype)
    check_product(make, [tokens], [19], 2120, activation, normed=True, extras=True)
    for share in 9, 17, 25, 33, 65:
        many = share * getattr(backend.place, "multiprocessors", 1) - 3
        check_product(make, [tokens], [many], 40, activation, normed=True, extras=True)


def test_no_columns_give_the_bias_and_the_residual(backend):
    check_product(Operands(backend, np.random.default_rng(0), "float32"), [2], [5], 0, extras=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1e-3, 3e4])
def test_the_norm_takes_any_size_of_input(backend, dtype, size):
    x, norm = backend.put(np.full((1, 16), size), dtype), backend.put(np.full(16, 1 / 64), dtype)
    for factor in (1, 512):
        weight = backend.put(np.ones((2, 16)), dtype)
        found = backend.get(layers.linear(x, weight, norm=norm, norm_offset=factor - 1 / 64, eps=0))
        np.testing.assert_allclose(found.astype(float), 16 * factor, rtol=1e-2)


@given(generators, dtypes, layout_lists, widths(100), st.sampled_from(INTEGERS), st.data())
def test_experts_are_read_by_index(backend, rng, dtype, layouts, width, index_dtype, data):
    make = Operands(backend, rng, dtype, layouts)
    count, tokens, chosen, outputs = (data.draw(st.integers(1, most)) for most in (4, 3, 3, 20))
    x, h = make.normal(tokens, data.draw(st.sampled_from([1, chosen])), width)
    weight, matrices = make.normal(count, outputs, width, scale=width**-0.5)
    gate, gates = make.normal(
        count, outputs, width, scale=width**-0.5, when=data.draw(st.booleans())
    )
    (bias, biases), (residual, added) = (
        make.normal(count, outputs),
        make.normal(tokens, chosen, outputs),
    )
    wild = [-1, count, 2**32, -(2**63)] * data.draw(st.booleans())
    experts, indices = make.put(rng.choice([*range(count), *wild], (tokens, chosen)), index_dtype)

    found = layers.linear(x, weight, bias, gate=gate, residual=residual, experts=experts)
    expected, h = added.copy(), np.broadcast_to(h, (tokens, chosen, width))
    for at, expert in np.ndenumerate(indices):
        if 0 <= expert < count:
            factor = 1 if gate is None else ACTIVATIONS["silu"](gates[expert] @ h[at])
            expected[at] += (matrices[expert] @ h[at] + biases[expert]) * factor
    make.check(found, expected, abs(expected) + 4)
    make.check_others_unchanged()


def test_a_nan_stays_in_its_token(backend):
    x = np.ones((3, 64), np.float32)
    x[1, 5] = np.nan
    found = backend.get(layers.linear(backend.put(x), backend.put(np.ones((4, 64), np.float32))))
    np.testing.assert_array_equal(found, [[64] * 4, [np.nan] * 4, [64] * 4])
