"""Forced tokens, allowed ids, the thinking budget, placeholders and long n-grams."""

import itertools

import numpy as np
import pytest

from cupydecode import SamplingParams, Status

from ..support.decoding import HOST, assert_close, complete, greedy, one_hot_logits
from ..support.logits import pack_mask


@pytest.mark.parametrize(
    ("prompt", "fields", "tokens"),
    [
        ([], {"logit_bias": {"1": -100}}, [2]),
        ([], {"allowed_ids": [0, 2]}, [2, 2]),
        ([], {"allowed_ids": [0, 2], "bad_words": [[2]]}, [0]),
        ([], {"allowed_ids": [0, 2], "no_repeat_ngram_size": 1}, [2, 0]),
        ([], {"allowed_ids": [0, 2], "end_ids": 2, "min_new_tokens": 1}, [0, 2]),
        ([], {"forced_tokens": {1: 0, 99: 2}, "bad_words": [[0]]}, [1, 0, 1]),
        ([], {"forced_tokens": {0: 1}, "presence_penalty": 9}, [1, 2]),  # It is penalised too.
        ([3, -200, 2**31 - 1], {"repetition_penalty": 99}, [1, 2]),
        ([3, 1, 4], {"no_repeat_ngram_size": 2}, [1, 1, 2]),  # The placeholder 4 bans no id.
        ([3, 1, 3], {"no_repeat_ngram_size": 2}, [2]),  # Placeholders match in n-grams.
        ([2**21 + 1], {"bad_words": [[1, 1]]}, [1, 2]),
    ],
)
def test_rules(backend, prompt, fields, tokens):
    assert complete(backend, [[0, 9, 1]] * len(tokens), greedy(**fields), prompt).tokens == tokens


def test_no_allowed_id(backend):
    assert complete(backend, [[0, 1]], greedy(allowed_ids=[])).status == Status.NO_CANDIDATE


def test_any_number_of_single_bans(backend):
    row = [np.arange(5000.0)]
    assert complete(backend, row, greedy(bad_words=[[n] for n in range(7, 5000)])).tokens == [6]
    assert complete(backend, row, greedy(allowed_ids=np.arange(3000))).tokens == [2999]


@pytest.mark.parametrize(
    ("row", "logprob", "top"),
    [
        (np.log([0.5, 0.3, 0.2]), np.log(0.2), [0, 1]),
        ([np.nan, 0, 0], np.log(0.5), [1, 2]),
        ([0, -np.inf, np.nan], -np.inf, [0]),
        ([-np.inf] * 3, -np.inf, []),
    ],
)
def test_a_forced_token_ignores_logits_masks_and_filters(backend, row, logprob, top):
    fields = {"forced_tokens": {0: 2}, "top_k": 1, "end_ids": 2, "min_new_tokens": 5}
    options = {"top_logprobs": 2, "bitmask": pack_mask([[0, 0, 0]])}
    raw, filtered = (
        complete(backend, [row], SamplingParams(logprobs=mode, **fields), **options)
        for mode in ("raw", "filtered")
    )
    assert (raw.tokens, raw.finish_reason, list(raw.top_logprobs[0])) == ([2], "end", top)
    assert_close(raw.logprobs, [logprob])
    assert (filtered.tokens, filtered.logprobs, filtered.top_logprobs) == ([2], [0], [{2: 0}])


@pytest.mark.parametrize(
    ("prompt", "wanted", "fields", "tokens"),
    [
        ([], [8, 1, 1, 1, 1], {}, [8, 1, 1, 9, 1]),
        ([8], [1, 1, 1], {}, [1, 1, 9]),
        ([8, 1, 1, 1], [1, 1], {}, [9, 1]),  # The prompt has used up the budget.
        ([8, 1, 9], [1, 1, 1], {}, [1, 1, 1]),
        ([8], [9, 1, 1, 8, 1, 1, 1], {}, [9, 1, 1, 8, 1, 1, 9]),
        ([8], [1, 1], {"thinking_budget": 0}, [9, 1]),
        ([8], [1] * 6, {"thinking_end": [5, 6, 7]}, [1, 1, 5, 6, 7, 1]),
        ([8], [1, 5, 1, 1, 1], {"thinking_end": [5, 6, 7]}, [1, 5, 6, 7, 1]),
        ([7], [8, 1, 1, 1], {"thinking_start": [7, 8]}, [8, 1, 1, 9]),
        ([8], [1] * 4, {"forced_tokens": {2: 3}}, [1, 1, 3, 9]),
        ([8], [1] * 4, {"thinking_budget": None}, [1] * 4),
    ],
)
def test_thinking_budget(backend, prompt, wanted, fields, tokens):
    params = greedy(**{"thinking_budget": 2, "thinking_start": 8, "thinking_end": 9} | fields)
    assert complete(backend, one_hot_logits(wanted), params, prompt).tokens == tokens


@pytest.mark.parametrize("size", [17, 18, 33, 64, 700])
def test_long_ngrams(backend, size):
    """Each copy of a phrase is followed by another id. Two copies are off by one id."""
    rng = np.random.default_rng(size)
    phrase = rng.integers(10, 12, size - 1).tolist()
    copies = [[*phrase, 9], [0, *phrase[1:], 7], [*phrase, 8], [*phrase[:-1], 0, 6]]
    prompt = [*itertools.chain(*copies), *phrase]
    row = [[*range(10), -1, -1]]
    assert complete(backend, row, greedy(no_repeat_ngram_size=size), prompt).tokens == [7]
    assert complete(HOST, row, greedy(no_repeat_ngram_size=size + 1), prompt).tokens == [9]


def test_a_huge_ngram_in_a_periodic_history(backend):
    """Comparing each window in full would take 10^9 steps."""
    params = greedy(no_repeat_ngram_size=20_000)
    assert complete(backend, [[3, 2, 1]] * 2, params, [0, 1] * 35_000).tokens == [1, 0]
