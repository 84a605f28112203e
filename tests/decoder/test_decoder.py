"""Decoder's rules, one at a time, and against independent oracles."""

import dataclasses
import itertools

import numpy as np
import pytest

import cupydecode
from cupydecode import Decoder, SamplingParams, Status

from ..support.decoding import (
    HOST,
    TableModel,
    assert_close,
    complete,
    greedy,
    one_hot_logits,
    params_like_transformers,
)
from ..support.logits import pack_mask


@pytest.mark.parametrize(
    ("row", "prompt", "fields", "tokens"),
    [
        ([3, 2, 0], [0], {"repetition_penalty": 2}, [1, 0, 0]),  # It divides only once.
        ([-1, -1.5, -9], [0], {"repetition_penalty": 2}, [1, 0, 0]),  # A negative is multiplied.
        ([1, 2.5, 0], [0], {"repetition_penalty": 2, "logit_bias": {0: 3}}, [1, 0, 0]),
        ([3, 2.5, 0], [0, 0], {"presence_penalty": 1}, [0, 1, 0, 0]),  # The prompt is exempt.
        ([3, 1.5, -9], [0, 0], {"frequency_penalty": 1}, [0, 0, 1, 0, 1]),
        ([8, 2.75, 0], [], {"repetition_penalty": 2, "presence_penalty": 1.5}, [0, 1, 0]),
        ([3, 2, 1], [], {"logit_bias": {0: -np.inf, 2: 1.5}}, [2]),
        ([3, 2, 1], [], {"bad_words": [[0]]}, [1, 1]),
        # A bad word may begin in the prompt, or be longer than the history.
        ([3, 2, 1], [2], {"bad_words": [[2, 0], [1, 0, 0]]}, [1, 0, 1, 0]),
        ([3, 2, 1], [], {"bad_words": [[0, 0, 0]]}, [0, 0, 1]),
        ([3, 2, 1], [1], {"no_repeat_ngram_size": 1}, [0, 2]),
        ([3, 2, 1], [0, 0], {"no_repeat_ngram_size": 2}, [1, 0, 2, 0]),
        ([3, 2, 1], [], {"no_repeat_ngram_size": 3}, [0, 0, 0, 1, 0, 0, 2]),
        ([3, 2, 1], [2, 2], {"end_ids": 0, "min_new_tokens": 2}, [1, 1, 0]),
    ],
)
def test_penalties_and_bans(backend, row, prompt, fields, tokens):
    assert complete(backend, [row] * len(tokens), greedy(**fields), prompt).tokens == tokens


def test_counts_do_not_saturate(backend):
    """Id 40 is biased, in the prompt and generated 260 times, which a byte could not count."""
    row = np.full(70, -99.0)
    row[[3, 40]] = 0, 10.25
    params = greedy(logit_bias={40: 6}, repetition_penalty=2, frequency_penalty=1 / 32)
    assert complete(backend, [row] * 262, params, [40]).tokens == [40] * 260 + [3, 40]


@pytest.mark.parametrize(
    ("call", "counts", "bias_count"),
    [
        *itertools.product(["step", "verify", "start"], [[15] * 10], [0, 10]),
        ("verify", [13, 14] * 10, 0),
        ("start", [13, 14] * 10, 0),
        ("start", [13, 14] * 20, 40),
        ("start", [13, 14] * 2500, 1024),
    ],
)
def test_many_ids_that_are_each_generated_often(backend, call, counts, bias_count):
    """On a GPU, biases and counts above 12 share a hash table. These requests fill it.

    The ids are generated through `call`. The next step's logprobs then show every id's penalty.
    """
    rng, size = np.random.default_rng(0), len(counts) + bias_count + 40
    ids = rng.permutation(size)
    output = rng.permutation(np.repeat(ids[: len(counts)], counts))
    bias = dict(zip(ids[size - bias_count :], rng.uniform(-3, -1, bias_count), strict=True))
    params = SamplingParams(frequency_penalty=0.5, logit_bias=bias, logprobs="filtered", seed=0)
    top = size if size <= 128 else 2  # the decoder stores this many for every generated id
    options = {"max_length": len(output) + 1, "top_logprobs": top, "max_drafts": 9}
    decoder = Decoder(1, vocab_size=size, like=backend.like, **options)
    decoder.start(0, [], params, output_ids=output if call == "start" else ())
    for tokens in [] if call == "start" else np.array_split(output, -(-len(output) // 10)):
        logits = backend.put(np.where(np.arange(size) == tokens[:, None], 0, -np.inf), np.float32)
        if call == "verify":
            decoder.verify(logits[None], tokens[None, :-1])
        else:
            for row in range(len(tokens)):
                decoder.step(logits[row : row + 1])

    # The logits cancel the penalties and biases, so a wrong count makes an id stand out.
    expected = -np.arange(size) / size
    row = expected + 0.5 * np.bincount(output, minlength=size)
    row[list(bias)] -= list(bias.values())
    decoder.step(backend.put([row], np.float32))
    result = decoder.result(0)
    assert result.tokens[:-1] == output.tolist()
    assert list(result.top_logprobs[-1]) == list(range(top))
    expected -= np.logaddexp.reduce(expected)
    assert_close(list(result.top_logprobs[-1].values()), expected[:top])


@pytest.mark.parametrize(
    ("prompt", "fields", "options", "length", "reason"),
    [
        ([], {}, {}, 5, None),
        ([], {"end_ids": [1, 9]}, {}, 2, "end"),
        ([], {"stop_sequences": [[5, 5], [9, 7]]}, {}, 3, "stop"),
        # A stop sequence does not match where it would begin in the prompt.
        ([7], {"stop_sequences": [[7, 8]]}, {}, 4, "stop"),
        ([], {"stop_sequences": [[8, 9]], "min_new_tokens": 2}, {}, 2, "stop"),
        ([], {"stop_sequences": [[8, 9]], "min_new_tokens": 3}, {}, 5, "stop"),
        ([], {"max_new_tokens": 3}, {}, 3, "length"),
        ([1, 1], {"max_new_tokens": 99}, {"max_length": 4}, 2, "length"),
        ([], {"end_ids": 9, "stop_sequences": [[9]], "max_new_tokens": 2}, {}, 2, "end"),
        ([], {"stop_sequences": [[9]], "max_new_tokens": 2}, {}, 2, "stop"),
    ],
)
def test_finishing(backend, prompt, fields, options, length, reason):
    tokens = [8, 9, 7, 8, 9]
    result = complete(backend, one_hot_logits(tokens), greedy(**fields), prompt, **options)
    assert (result.tokens, result.finish_reason) == (tokens[:length], reason)


@pytest.mark.parametrize(
    ("allowed", "fields"),
    [([0, 0, 0], {}), ([0, 0, 1], {"end_ids": 2, "min_new_tokens": 1})],
)
def test_nothing_allowed(backend, allowed, fields):
    result = complete(backend, [[1, 2, 3]], SamplingParams(**fields), bitmask=pack_mask([allowed]))
    assert result == cupydecode.Completion([], "error", Status.NO_CANDIDATE, None, None)


def test_a_masked_or_banned_nan_is_no_error(backend):
    params = greedy(bad_words=[[1]], end_ids=2, min_new_tokens=1, logit_bias={0: 1, 1: 1})
    mask = pack_mask([[0, 1, 1, 1]])
    assert complete(backend, [[np.nan] * 3 + [0]], params, bitmask=mask).tokens == [3]


def test_a_short_bitmask_bans_the_rest(backend):
    assert complete(backend, [np.arange(70)], greedy(), bitmask=np.int32([-1])).tokens == [31]


def test_raw_or_filtered_logprobs(backend):
    rows, fields = np.log([[0.5, 0.3, 0.2]]), {"top_k": 2, "seed": 0}
    for mode, probabilities in [("raw", [0.5, 0.3, 0.2]), ("filtered", [0.625, 0.375])]:
        result = complete(backend, rows, SamplingParams(logprobs=mode, **fields), top_logprobs=4)
        assert_close(result.logprobs, [np.log(probabilities[result.tokens[0]])])
        assert list(result.top_logprobs[0]) == list(range(len(probabilities)))
        assert_close(list(result.top_logprobs[0].values()), np.log(probabilities))


def test_raw_logprobs_ignore_bias_masks_and_padding(backend):
    rows, params = np.log([[0.5, 0.3, 0.2, 99]]), greedy(logit_bias={2: 5}, logprobs="raw")
    result = complete(backend, rows, params, bitmask=pack_mask([[0, 1, 1, 1]]), vocab_size=3)
    assert (result.tokens, result.top_logprobs) == ([2], None)
    assert_close(result.logprobs, [np.log(0.2)])


def test_slot_lifecycle(backend):
    decoder = Decoder(4, vocab_size=4, max_length=4, pad_id=-7, like=backend.like)
    state = decoder.state
    assert decoder.done() and decoder.finished() == []
    decoder.start(0, [1, 3], greedy(end_ids=2))
    decoder.start(1, [], greedy())
    decoder.start(2, [0], greedy())
    assert backend.get(state.last_tokens).tolist() == [3, -7, 0, -7]

    logits = one_hot_logits([2, 2, 2, 2], 4)
    logits[2:, 1] = np.nan
    assert backend.get(decoder.step(backend.put(logits))).tolist() == [2, 2, -7, -7]
    assert not decoder.done() and decoder.finished() == [0, 2]
    assert (decoder.result(2).finish_reason, decoder.result(2).status) == ("error", 1)
    assert backend.get(decoder.step(backend.put(one_hot_logits([3] * 4, 4)))).tolist() == [
        -7,
        3,
        -7,
        -7,
    ]
    assert backend.get(state.tokens)[:, :3].tolist() == [[2, -7, -7], [2, 3, -7], *[[-7] * 3] * 2]
    assert backend.get(state.lengths).tolist() == [1, 2, 0, 0]
    assert backend.get(state.running).tolist() == [False, True, False, False]

    for slot in (0, 1, 3):
        decoder.cancel(slot)
    assert decoder.done() and decoder.finished() == [2]
    assert [decoder.result(slot).finish_reason for slot in (0, 1)] == ["end", "cancelled"]
    assert decoder.result(1).tokens == [2, 3]

    decoder.start(0, [1], greedy(max_new_tokens=1))
    decoder.start(2, [1], greedy())
    assert decoder.finished() == [] and decoder.result(2).status is Status.OK
    decoder.step(backend.put(one_hot_logits([1] * 4, 4)))
    assert decoder.finished() == [0] and decoder.state is state


def test_seeds(backend):
    def draws(seed):
        return complete(backend, np.zeros((4, 1000)), SamplingParams(seed=seed)).tokens

    assert draws(-1) == draws(2**64 - 1) != draws(2**32 - 1)
    assert draws(None) != draws(None)


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 50, "top_p": 0.9}, {"temperature": 1.5, "top_p": 0.8}, {"min_p": 0.05}],
)
@pytest.mark.parametrize("mode", ["raw", "filtered"])
def test_the_nth_token_is_that_of_sample(backend, filters, mode):
    rows = np.random.default_rng(0).normal(0, 2, (4, 3001)).astype(np.float32)
    result = complete(backend, rows, SamplingParams(seed=77, logprobs=mode, **filters), [5, 6])
    for n, row in enumerate(rows):
        alone = cupydecode.sample(backend.put([row]), seed=77, step=n, logprobs=mode, **filters)
        assert backend.get(alone.tokens).item() == result.tokens[n]
        assert backend.get(alone.logprobs).item() == result.logprobs[n]


def test_requests_in_a_batch_do_not_affect_each_other(backend):
    rng = np.random.default_rng(1)
    logits = rng.normal(0, 1, (10, 5, 1500)).astype(np.float32)
    logits[..., :4] += 8
    requests = [
        ([0, 1], greedy(no_repeat_ngram_size=2, stop_sequences=[[2, 3]])),
        ([2], SamplingParams(bad_words=[[1], [2, 0]], top_k=3, logprobs="filtered")),
        ([], SamplingParams(frequency_penalty=1.5, end_ids=3, min_new_tokens=6)),
        ([3] * 40, SamplingParams(repetition_penalty=1.7, top_p=0.8, logprobs="raw")),
        ([1], SamplingParams(logit_bias={1499: 9.0}, stop_sequences=[[1499, 0]])),
    ]
    requests = [(prompt, dataclasses.replace(params, seed=4)) for prompt, params in requests]
    decoder = Decoder(5, vocab_size=1500, max_length=64, top_logprobs=2, like=backend.like)
    for slot, request in enumerate(requests):
        decoder.start(slot, *request)
    for rows in logits:
        decoder.step(backend.put(rows))
    for slot, (prompt, params) in enumerate(requests):
        alone = complete(backend, logits[:, slot], params, prompt, top_logprobs=2)
        assert decoder.result(slot) == alone


@pytest.mark.parametrize("top_k", [1, 5, 128, 0])
@pytest.mark.parametrize("seen", [3, 300, 20_000])
@pytest.mark.parametrize("mode", ["raw", "filtered"])
def test_penalties_may_demote_any_number_of_the_best_tokens(device, top_k, seen, mode):
    row = np.random.default_rng(seen).normal(4, 1, 20_480)
    params = SamplingParams(
        top_k=top_k, top_p=0.9, seed=1, repetition_penalty=4, presence_penalty=1, logprobs=mode
    )
    actual, expected = (
        complete(backend, [row] * 3, params, np.argsort(-row)[:seen], top_logprobs=3)
        for backend in (device, HOST)
    )
    assert actual.tokens == expected.tokens
    assert [list(top) for top in actual.top_logprobs] == [list(t) for t in expected.top_logprobs]
    assert_close(actual.logprobs, expected.logprobs)


@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.parametrize("mode", ["raw", "filtered"])
def test_top_logprobs_when_a_penalty_demotes_thousands_of_tokens(device, mode, spread):
    """Before the penalty, more tokens outrank the final best than fit in shared memory."""
    row = np.zeros(8000)
    row[:2000] = 10 + spread * np.random.default_rng(0).random(2000)
    params = SamplingParams(top_k=50, seed=1, repetition_penalty=1.3, logprobs=mode)
    actual, expected = (
        complete(backend, [row], params, range(2000), top_logprobs=128)
        for backend in (device, HOST)
    )
    assert actual.tokens == expected.tokens
    assert list(actual.top_logprobs[0]) == list(expected.top_logprobs[0])


@pytest.mark.parametrize(("seen", "lead"), [(0, 0), (40, 0), (9000, 0), (9000, 0.5)])
def test_top_k_among_more_ties_than_shared_memory_holds(device, seen, lead):
    """With a `lead`, the ties come first only after the penalty has demoted the seen tokens."""
    row = np.ones(300_000)
    row[:seen] += lead * np.random.default_rng(0).random(seen)
    params = SamplingParams(top_k=128, seed=1, repetition_penalty=2, logprobs="filtered")
    actual, expected = (
        complete(backend, [row], params, range(seen), top_logprobs=128)
        for backend in (device, HOST)
    )
    assert actual.tokens == expected.tokens
    assert list(actual.top_logprobs[0]) == list(range(seen, seen + 128))


@pytest.mark.parametrize(("slots", "decimals"), [(1, 7), (40, 7), (600, 7), (1100, 7), (1100, 0)])
def test_penalised_draws_are_the_same_for_every_launch_shape(gpu, slots, decimals):
    row = np.random.default_rng(0).normal(4, 1, 9000).round(decimals).astype(np.float32)
    decoder = Decoder(slots, vocab_size=len(row), max_length=400, like=gpu.like)
    requests = [
        (np.argsort(-row)[:seen], SamplingParams(top_k=k, seed=k, repetition_penalty=1.3))
        for seen, k in ((30, 50), (300, 128), (100, 1), (90, 40))
    ][:slots]
    for slot, request in enumerate(requests):
        decoder.start(slot, *request)
    for _ in range(3):
        decoder.step(gpu.put(np.tile(row, (slots, 1))))
    for slot, (prompt, params) in enumerate(requests):
        assert decoder.result(slot).tokens == complete(HOST, [row] * 3, params, prompt).tokens


@pytest.mark.parametrize("penalty", [1.3, 0.7])
@pytest.mark.parametrize("top_k", [0, 1000, 5000])
def test_large_top_k_and_top_p_after_a_long_prompt(device, top_k, penalty):
    rng = np.random.default_rng(0)
    rows, prompt = np.round(rng.normal(size=(3, 9000)), 1), [*range(1500), *range(1500, 9000, 7)]
    options = {"repetition_penalty": penalty, "frequency_penalty": 1, "logit_bias": {8: -1}}
    params = SamplingParams(top_k=top_k, top_p=0.8, seed=0, logprobs="filtered", **options)
    ours, theirs = (complete(each, rows, params, prompt) for each in (device, HOST))
    assert ours.tokens == theirs.tokens
    assert_close(ours.logprobs, theirs.logprobs)


def test_a_penalty_that_overflows_leaves_no_candidate(backend):
    result = complete(backend, [[-3e38, -np.inf]], greedy(repetition_penalty=2), [0])
    assert result.status == Status.NO_CANDIDATE


def test_full_tables_and_a_long_history(device):
    rng = np.random.default_rng(2)
    rows = rng.normal(0, 1, (8, 5003))
    rows[:, :60] += 6
    params = greedy(
        logit_bias=dict(zip(rng.permutation(5003)[:1024], rng.normal(0, 2, 1024), strict=True)),
        bad_words=rng.integers(60, size=(512, 2)),
        stop_sequences=rng.integers(60, size=(256, 4)),
        end_ids=range(30, 94),
        min_new_tokens=6,
        no_repeat_ngram_size=3,
        repetition_penalty=1.2,
        presence_penalty=0.3,
    )
    prompt = np.concatenate([rng.integers(5003, size=3000), rng.integers(40, size=30_000)])
    assert complete(device, rows, params, prompt) == complete(HOST, rows, params, prompt)


def test_the_last_entry_of_each_full_table_counts(backend):
    rows, others = one_hot_logits([7, 8, 9], 2000), range(900, 1923)
    cases = [
        (greedy(end_ids=[*others[:63], 8]), [7, 8]),
        (greedy(stop_sequences=[*([n] for n in others), [8]]), [7, 8]),
        (greedy(bad_words=[*([n] for n in others), [8]]), [7, 0, 9]),
        (greedy(logit_bias=dict.fromkeys(others, -1) | {1999: 2}), [1999] * 3),
    ]
    for params, tokens in cases:
        assert complete(backend, rows, params).tokens == tokens


def test_greedy_output_equals_transformers(backend):
    for seed in range(12):
        rng, model = np.random.default_rng(seed), TableModel(seed, 16)
        params = greedy(**params_like_transformers(rng, 16))
        history = rng.integers(16, size=3).tolist()
        expected = model.generate([history], params)[0].tolist()
        decoder = Decoder(1, vocab_size=16, max_length=32, like=backend.like)
        decoder.start(0, history, params)
        while not decoder.done():
            history += backend.get(decoder.step(backend.put(model([history])))).tolist()
        assert history == expected, params
