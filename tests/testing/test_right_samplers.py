"""The checks raise no false alarm."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import probabilities, sample, testing
from cupydecode.testing import _draws, assert_draws, assert_kept

from ..support.logits import batches
from .samplers import TIE_RULES, draw, draw_kept, keep, weights_of


@given(testing.logits(), testing.filters())
def test_probabilities_passes(backend, row, options):
    logits = backend.put(row, "bfloat16")
    assert_kept(probabilities(logits, **options) > 0, logits, slack=0, **options)


@given(batches(), testing.filters())
def test_probabilities_passes_at_the_whole_precision_of_each_dtype(logits, options):
    p = probabilities(logits[0], **options).astype(float)
    assert_kept(p > 0, logits[0], slack=0, **options)
    assert_draws(draw(p), logits[0], slack=0, **options)


@given(testing.logits(vocab_size=100), testing.filters())
def test_sample_passes(backend, row, options):
    if backend.name == "torch_cpu":
        pytest.skip("torch_cpu runs the same code as numpy")
    count = 100 if backend.name in ("numpy", "emulator") else 100_000
    tokens = sample(backend.put(np.tile(row, (count, 1))), seed=0, **options).tokens
    assert_draws(tokens, row, **options)


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


@given(testing.logits().filter(lambda row: row.max() < np.inf), testing.filters())
def test_the_float32_warpers_of_transformers_pass(transformers, row, options):
    import torch

    scores = logits = torch.from_numpy(row)[None]
    warpers = [
        transformers.TemperatureLogitsWarper(options["temperature"] or 1.0),
        transformers.TopKLogitsWarper(
            (options["top_k"] or len(row)) if options["temperature"] else 1
        ),
        transformers.TopPLogitsWarper(options["top_p"]),
        transformers.MinPLogitsWarper(options["min_p"]),
    ]
    for warper in warpers:
        scores = warper(None, scores)
    assert_kept(scores > -np.inf, logits, **options)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.multinomial(scores.softmax(1), 20_000, True, generator=generator)
    assert_draws(tokens, logits, **options)


@pytest.mark.parametrize("ties", TIE_RULES)
@given(testing.logits(vocab_size=300), testing.filters(), st.sampled_from([0, -1e-3, 1e-3]))
def test_every_tie_rule_passes_with_its_edges_anywhere_in_the_slack(ties, row, options, shift):
    moved = {"top_p": options["top_p"] + shift, "min_p": min(options["min_p"] * (1 - shift), 1)}
    kept = keep(row, **options | moved, ties=ties)
    assert_kept(kept, row, **options)
    assert_draws(draw_kept(kept, row, options), row, **options)


@given(
    st.lists(st.sampled_from([1, 2, 7]), min_size=5, max_size=5).map(np.array),
    st.integers(1, 5),
    st.sampled_from([0.31, 0.62, 0.83]),
)
def test_just_the_sets_that_some_tie_rule_gives_are_accepted(weights, top_k, top_p):
    def counts_within_tie(ranked, count):
        return range(count, np.count_nonzero(ranked >= ranked[count - 1]) + 1)

    ranked, legal = np.sort(weights)[::-1], set()
    for k in counts_within_tie(ranked, top_k):
        by_top_p = np.count_nonzero(ranked[:k].cumsum() < top_p * ranked[:k].sum()) + 1
        legal |= {tuple(ranked[:count]) for count in counts_within_tie(ranked[:k], by_top_p)}
    for kept in map(np.array, itertools.product([False, True], repeat=5)):
        is_legal = tuple(np.sort(weights[kept])[::-1]) in legal
        with contextlib.nullcontext() if is_legal else pytest.raises(AssertionError):
            assert_kept(kept, np.log(weights), slack=0, top_k=top_k, top_p=top_p)


def test_the_ties_that_top_k_keeps_may_widen_top_p():
    row, options = np.log([8, 4, 2] + [1] * 10), {"top_k": 4, "top_p": 0.52}
    sets = [keep(row, **options, ties=ties) for ties in ("lowest id", "all in top-k")]
    assert [np.count_nonzero(kept) for kept in sets] == [1, 3]
    for kept in sets:
        assert_kept(kept, row, **options)
        assert_draws(draw_kept(kept, row, options, 200_000), row, **options)


def test_the_tie_rule_may_change_from_draw_to_draw():
    row, options = np.log([8, 4, 2, 2, 2, 2, 1]), {"top_k": 3}
    tokens = [
        draw(keep(row, **options, ties=ties) * weights_of(row), 50_000, seed)
        for seed, ties in enumerate(TIE_RULES)
    ]
    assert_draws(np.concatenate(tokens), row, **options)


def test_logits_that_a_float32_softmax_cannot_tell_apart_are_tied():
    row = np.float32([1e-9, 2e-9, 3e-9, -1])
    for kept in ([True, False, False, False], [True, True, True, False]):
        assert_kept(kept, row, top_k=1)
        assert_draws(draw(np.array(kept, float)), row, top_k=1)


@pytest.mark.parametrize("row", [[0, -np.inf, -200], [np.inf, 0, 5]])
def test_negligible_tokens_may_be_kept_or_dropped(row):
    for others in itertools.product([False, True], repeat=2):
        assert_kept([True, *others], row)


def test_top_p_has_its_slack_even_at_1():
    assert_kept([True, False], [0, -20], top_p=1)
    with pytest.raises(AssertionError, match="drops token 1"):
        assert_kept([True, False], [0, -20])


@pytest.mark.parametrize(("p", "count"), [(0.5, 60), (0.02, 150), (1e-11, 3), (1e-13, 3)])
def test_the_exact_chance_of_a_false_alarm_with_two_tokens(p, count):
    chance = 0
    for ones in range(count + 1):
        try:
            assert_draws([1] * ones + [0] * (count - ones), np.log([1 - p, p]), slack=0)
        except AssertionError:
            chance += math.comb(count, ones) * p**ones * (1 - p) ** (count - ones)
    assert 0 < chance < 1e-9


@pytest.mark.parametrize("size", [1, 2, 5, 8, 13])
def test_a_message_names_the_run_that_was_summed(size):
    values = 2 ** np.arange(size)
    for run, total in enumerate(_draws._run_sums(values[None])[0]):
        start, length = _draws._run_bounds(size, run)
        assert values[start : start + length].sum() == total
