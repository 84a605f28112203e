"""What the checks accept and refuse, and what the strategies give."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given

from cupydecode import testing
from cupydecode.testing import assert_draws, assert_kept

from ..support.layouts import FLOATS, INTEGERS, assert_same_bits
from ..support.sources import ROOT

ROW, KEPT, TOKENS = [2, -1, 2, 0], [True, False, True, False], [0, 2] * 100


def assert_read_rightly(kept, tokens, logits):
    assert_kept(kept, logits, top_k=2)
    assert_draws(tokens, logits, top_k=2)
    with pytest.raises(AssertionError, match="drops token 3,"):
        assert_kept(kept, logits, top_k=3)
    with pytest.raises(AssertionError, match="too"):
        assert_draws(tokens, logits, temperature=100)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_rows_of_any_library_and_dtype(backend, dtype, shape):
    logits = backend.put(np.reshape(ROW, shape), dtype)
    assert_read_rightly(backend.put(np.reshape(KEPT, shape)), TOKENS, logits)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_tokens_of_any_library_and_width(backend, dtype):
    for shape in [(-1,), (-1, 1), (1, -1)]:
        tokens = backend.put(np.reshape(TOKENS, shape), dtype)
        assert_read_rightly(KEPT, tokens, ROW)
        assert_draws(tokens, ROW + [-np.inf] * 70_000, top_k=2)  # The size overflows a narrow type.


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "longdouble"])
def test_unusual_numpy_floats(dtype):
    assert_read_rightly(KEPT, TOKENS, np.array(ROW, dtype))


def test_tensors_as_a_model_leaves_them():
    torch = pytest.importorskip("torch")
    logits = torch.tensor([[[0.0] * 4, ROW]], requires_grad=True)[:, -1]
    assert_read_rightly(logits > 1, [torch.tensor([each]) for each in TOKENS], logits)
    assert_read_rightly(KEPT, TOKENS, logits.to(torch.float8_e4m3fn))


def test_filters_take_the_values_that_sample_takes():
    assert_kept(KEPT, ROW, temperature=None, top_k=2.0, top_p=np.float32(1), min_p=np.array(0))
    assert_kept([True] * 4, ROW, top_k=-1)
    for greedy in ({"temperature": 1e-40}, {"top_p": 0}):
        assert_kept([False, False, True, False], ROW, **greedy)


@pytest.mark.parametrize(("check", "first"), [(assert_kept, KEPT), (assert_draws, TOKENS)])
@pytest.mark.parametrize(
    ("logits", "options", "error", "match"),
    [
        ([ROW, ROW], {}, ValueError, r"logits must be one row.*\[2, 4\]"),
        (1.0, {}, ValueError, "logits must be one row"),
        ([], {}, ValueError, "logits has no token"),
        ([-np.inf] * 4, {}, ValueError, "logits has no token"),
        ([0, np.nan, 0, 0], {}, ValueError, "NaN for token 1"),
        (KEPT, {}, TypeError, "logits must hold real numbers"),
        (None, {}, TypeError, "logits must hold real numbers"),
        (ROW, {"topk": 2}, TypeError, "'topk' is not a filter.*top_k"),
        (ROW, {"seed": 2}, TypeError, "'seed' is not a filter"),
        (ROW, {"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        (ROW, {"top_k": [1, 2]}, TypeError, "top_k must be an integer"),
        (ROW, {"slack": -1}, ValueError, "slack must be from 0"),
        (ROW, {"slack": np.nan}, ValueError, "slack must be from 0"),
    ],
)
def test_bad_rows_and_filters(check, first, logits, options, error, match):
    with pytest.raises(error, match=match):
        check(first, logits, **options)


@pytest.mark.parametrize(
    ("check", "first", "error", "match"),
    [
        (assert_kept, [0.5, 0, 0.5, 0], TypeError, "booleans.*probabilities > 0"),
        (assert_kept, [0, 2], TypeError, "kept must hold booleans"),
        (assert_kept, KEPT[:3], ValueError, "4 columns of logits, got 3"),
        (assert_kept, [KEPT, KEPT], ValueError, "kept must be one row"),
        (assert_draws, [], ValueError, "tokens is empty"),
        (assert_draws, 0, ValueError, "tokens must have shape"),
        (assert_draws, [[0, 2], [0, 2]], ValueError, "tokens must have shape"),
        (assert_draws, [0.0, 2.0], TypeError, "tokens must hold integers"),
        (assert_draws, KEPT, TypeError, "tokens must hold integers"),
        (assert_draws, [0, 4, -1], ValueError, "from 0 to 3, got tokens -1, 4"),
        (assert_draws, np.uint64([2**64 - 1]), ValueError, f"got token {2**64 - 1}"),
    ],
)
def test_bad_results(check, first, error, match):
    with pytest.raises(error, match=match):
        check(first, ROW)


@given(testing.logits())
def test_every_float_dtype_holds_a_row(row):
    assert row.dtype == np.float32 and row.ndim == 1 and row.max() > -np.inf
    for dtype in FLOATS:
        assert_same_bits(row.astype(dtype).astype(np.float32), row)


@given(testing.logits(vocab_size=3), testing.filters("min_p", "top_k"), testing.filters())
def test_the_strategies_give_what_is_asked_for(row, some, every):
    assert row.shape == (3,) and some.keys() == {"min_p", "top_k"}
    assert every.keys() == {"temperature", "top_k", "top_p", "min_p"}


def test_the_strategies_refuse_bad_arguments_at_once():
    with pytest.raises(ValueError, match="vocab_size must be from 1"):
        testing.logits(vocab_size=0)
    for name in ("typical_p", ["top_k"]):
        with pytest.raises(TypeError, match="is not a filter"):
            testing.filters(name)


WITHOUT_HYPOTHESIS = """
import sys
sys.modules["hypothesis"] = None
from cupydecode import testing
testing.assert_kept([True], [0.0])
testing.assert_draws([0], [0.0])
for strategy in testing.logits, testing.filters:
    try:
        strategy()
    except ImportError as error:
        print(error)
"""


def test_only_the_strategies_need_hypothesis():
    command = [sys.executable, "-c", WITHOUT_HYPOTHESIS]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert printed.count("pip install hypothesis") == 2
