"""The checks catch planted faults, and the strategies find rows that show them."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings

from cupydecode import testing
from cupydecode.testing import assert_draws, assert_kept

from .samplers import draw, draw_kept, keep, weights_of

ROW = np.random.default_rng(0).standard_normal(200, np.float32)
LONG_ROW = 2 * np.random.default_rng(0).standard_normal(50_000, np.float32)


def assert_both_fail(kept, row, options, match):
    with pytest.raises(AssertionError, match=match):
        assert_kept(kept, row, **options)
    with pytest.raises(AssertionError, match=match):
        assert_draws(draw_kept(kept, row, options, 200_000), row, **options)


@pytest.mark.parametrize("options", [{"top_k": 50}, {"top_p": 0.5}, {"min_p": 0.2}], ids=str)
@pytest.mark.parametrize("extra", [-1, 1])
def test_an_edge_off_by_one_token(options, extra):
    order, right = np.argsort(-ROW), np.count_nonzero(keep(ROW, **options))
    kept = keep(ROW, top_k=right + extra)
    assert_both_fail(kept, ROW, options, rf"token {order[min(right, right + extra)]}\b")


@pytest.mark.parametrize("top_k", [49, 51])
def test_top_k_has_no_slack_however_little_mass_is_at_its_edge(top_k):
    with pytest.raises(AssertionError, match=r"a right sampler keeps 50\."):
        assert_kept(keep(10 * ROW, top_k=top_k), 10 * ROW, top_k=50)


def test_a_larger_slack_allows_a_larger_error():
    kept = keep(LONG_ROW, top_p=0.905)
    assert_both_fail(kept, LONG_ROW, {"top_p": 0.9}, "tokens")
    assert_kept(kept, LONG_ROW, top_p=0.9, slack=0.01)
    assert_draws(draw_kept(kept, LONG_ROW, {}), LONG_ROW, top_p=0.9, slack=0.01)


def test_a_better_token_is_skipped():
    with pytest.raises(AssertionError, match=r"drops token 0, .* 0\.5, but keeps .* token 2, "):
        assert_kept([False, True, True], np.log([0.5, 0.3, 0.2]), top_k=2)


def test_no_token_is_kept():
    with pytest.raises(AssertionError, match="keeps 0 of 200 tokens"):
        assert_kept(np.zeros(200, bool), ROW, top_p=1e-4)


@pytest.mark.parametrize("options", [{}, {"top_k": 50}, {"top_p": 0.9}], ids=str)
@pytest.mark.parametrize("temperature", [0.95, 1.05])
def test_a_wrong_temperature(options, temperature):
    tokens = draw(keep(LONG_ROW, **options) * weights_of(LONG_ROW, temperature), 200_000)
    with pytest.raises(AssertionError, match=r"too (often|seldom)"):
        assert_draws(tokens, LONG_ROW, **options)


def test_a_wrong_temperature_above_many_ties():
    """The ties leave each token's probability wide open, but not the ratio of two of them."""
    row = np.log([4, 2] + [1] * 100)
    tokens = draw(weights_of(row, 0.7), 200_000)
    with pytest.raises(AssertionError, match="draws of the 2 best tokens"):
        assert_draws(tokens, row, top_k=3)


def test_a_dropped_tail():
    assert_both_fail(keep(LONG_ROW, top_p=0.995), LONG_ROW, {}, "tokens .* more")


def test_top_p_among_only_the_best_1024_tokens():
    assert_both_fail(keep(LONG_ROW, top_k=1024, top_p=0.9), LONG_ROW, {"top_p": 0.9}, "tokens")


def test_the_last_ids_are_never_drawn():
    kept = np.arange(len(LONG_ROW)) < 49_152
    assert_both_fail(kept, LONG_ROW, {}, "tokens 49")


@pytest.mark.parametrize("options", [{}, {"top_k": 50}, {"top_p": 0.5}], ids=str)
def test_too_few_tied_tokens_are_drawn(options):
    assert_both_fail(np.arange(100) < 25, np.zeros(100), options, "tokens")


@pytest.mark.parametrize("logit", [-np.inf, -6e4, -60])
def test_one_draw_of_a_masked_token(logit):
    with pytest.raises(AssertionError, match=r"token 1 .*1 of 10,001 draws"):
        assert_draws([0] * 10_000 + [1], [0, logit])


def rounded_cumsum(p):
    """Sums exactly and rounds each result, which is the best that a bfloat16 cumsum can do."""
    return np.cumsum(p).astype(ml_dtypes.bfloat16).astype(float)


def bfloat16_cumsum(p):
    return np.cumsum(p.astype(ml_dtypes.bfloat16)).astype(float)


@pytest.mark.parametrize("cumsum", [rounded_cumsum, bfloat16_cumsum])
def test_a_bfloat16_cumulative_sum(cumsum):
    options = {"top_p": 0.996}
    assert_both_fail(keep(LONG_ROW, **options, cumsum=cumsum), LONG_ROW, options, "tokens")


FAULTY = {
    "top-k is one too large": lambda row, top_k, **rest: keep(
        row, top_k=top_k and top_k + 1, **rest
    ),
    "top-p ignores the temperature": lambda row, temperature, **rest: keep(
        row, temperature and 1, **rest
    ),
    "top-k is at most 1024": lambda row, top_k, **rest: keep(row, top_k=min(top_k, 1024), **rest),
    "the sum is in bfloat16": lambda row, **options: keep(row, **options, cumsum=bfloat16_cumsum),
}


@pytest.mark.parametrize("fault", FAULTY)
def test_the_strategies_find(fault):
    @settings(max_examples=1000, phases=[Phase.generate], report_multiple_bugs=False)
    @given(testing.logits(), testing.filters())
    def check(row, options):
        assert_kept(FAULTY[fault](row, **options), row, **options)

    with pytest.raises(AssertionError, match="the sampler"):
        check()
