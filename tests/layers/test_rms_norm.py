import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import layers

from ..support.layouts import generators
from .operands import DTYPES, Operands, dtypes, layout_lists, rms_norm, widths

leading_axes = st.lists(st.integers(0, 3), max_size=4)


@given(generators, dtypes, layout_lists, leading_axes, widths(300), st.data())
def test_equals_its_definition(backend, rng, dtype, layouts, leading, width, data):
    make = Operands(backend, rng, dtype, layouts)
    x, x_values = make.normal(*leading, width, scale=data.draw(st.sampled_from([1e-2, 1, 300])))
    weight, weight_values = make.normal(width)
    residual, added = make.normal(*leading, width, when=data.draw(st.booleans()))
    eps, offset = data.draw(st.sampled_from([1e-6, 1e-2])), data.draw(st.sampled_from([0, 1]))
    out = data.draw(st.sampled_from([None, x, residual, make.normal(*leading, width)[0]]))

    found = layers.rms_norm(x, weight, eps=eps, offset=offset, residual=residual, out=out)
    normed, added = rms_norm(x_values, weight_values, eps, offset), 0 if added is None else added
    assert out is None or found is out
    make.check(found, normed + added, abs(normed) + abs(added))
    make.check_others_unchanged()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_wider_than_a_block(backend, dtype):
    make = Operands(backend, np.random.default_rng(0), dtype)
    (x, x_values), (weight, weight_values) = make.normal(2, 20_000), make.normal(20_000)
    expected = rms_norm(x_values, weight_values, 1e-6)
    make.check(layers.rms_norm(x, weight, out=x), expected, abs(expected))
