"""`verify`, `draft` and `lookup`, a rule at a time. The state machine tests them combined."""

import numpy as np
import pytest

from cupydecode import Decoder, SamplingParams, Status

from ..support.decoding import HOST, greedy, one_hot_logits


def started(backend, params, prompts=((),), size=10, **options):
    options = {"max_length": 200, "max_drafts": 4, "pad_id": -7} | options
    decoder = Decoder(len(prompts), vocab_size=size, like=backend.like, **options)
    decoder.start_many(range(len(prompts)), prompts, params)
    return decoder


def verified(backend, decoder, logits, drafts, **options):
    found = decoder.verify(backend.put(logits, np.float32), drafts, **options)
    return [backend.get(each).tolist() for each in found]


@pytest.mark.parametrize(
    ("wanted", "drafts", "fields", "count", "reason"),
    [
        ([1, 2, 3], [1, 2], {}, 3, None),
        ([1, 2, 3], [5, 2], {}, 1, None),
        ([1, 9, 3], [1, -1], {}, 2, None),
        ([1, 2, 3], [1 + 2**32, 2], {}, 1, None),
        ([1], [], {}, 1, None),
        ([1, 2, 3, 4], [1, 2, 3], {"end_ids": 2}, 2, "end"),
        ([1, 2, 3, 4], [1, 2, 3], {"stop_sequences": [[1, 2]]}, 2, "stop"),
        ([1, 2, 3, 4], [1, 2, 3], {"stop_strings": "23"}, 3, "stop"),
        ([1, 2, 3, 4], [1, 2, 3], {"max_new_tokens": 2}, 2, "length"),
    ],
)
def test_where_verify_stops(backend, wanted, drafts, fields, count, reason):
    decoder = started(backend, greedy(**fields), token_bytes=[b"%d" % n for n in range(10)])
    tokens, counts = verified(backend, decoder, [one_hot_logits(wanted)], [drafts])
    assert (tokens, counts) == ([wanted[:count] + [-7] * (len(wanted) - count)], [count])
    assert (decoder.result(0).tokens, decoder.result(0).finish_reason) == (wanted[:count], reason)


@pytest.mark.parametrize(
    ("drafts", "fields", "tokens"),
    [
        ([0, 0], {"presence_penalty": 1}, [0, 1, -7]),
        ([0, 0], {"frequency_penalty": 0.3}, [0, 0, 1]),
        ([0, 0], {"frequency_penalty": 0.4, "logit_bias": {0: 0.1}}, [0, 0, 1]),
        ([0, 1], {"repetition_penalty": 2}, [0, 1, 0]),
        ([0, 1], {"no_repeat_ngram_size": 1}, [0, 1, 2]),
        ([0, 0], {"bad_words": [[0, 0, 0]]}, [0, 0, 1]),
        ([1, 1], {"end_ids": 0, "min_new_tokens": 2}, [1, 1, 0]),
        ([0, 2], {"forced_tokens": {1: 2}}, [0, 2, 0]),
        ([0, 2], {"thinking_budget": 0, "thinking_start": 0, "thinking_end": [2, 1]}, [0, 2, 1]),
    ],
)
def test_rules_see_the_accepted_drafts(backend, drafts, fields, tokens):
    decoder = started(backend, greedy(**fields), size=3)
    assert verified(backend, decoder, [[[2, 1.5, 0]] * 3], [drafts])[0] == [tokens]


def test_nan_matters_only_where_it_is_reached(backend):
    decoder, logits = started(backend, greedy(), [[], []]), one_hot_logits([[1, 2, 3]] * 2)
    logits[:, 1] = np.nan
    assert verified(backend, decoder, logits, [[1, 2], [5, 2]]) == [[[1, -7, -7]] * 2, [1, 1]]
    first, second = decoder.result(0), decoder.result(1)
    assert (first.tokens, first.finish_reason, first.status) == ([1], "error", Status.NAN_LOGITS)
    assert (second.tokens, second.finish_reason) == ([1], None)


@pytest.mark.parametrize(
    "fields",
    [{}, {"top_k": 50, "top_p": 0.9, "frequency_penalty": 0.1}, {"no_repeat_ngram_size": 3}],
)
def test_a_drafter_with_the_targets_logits_is_always_accepted(backend, fields):
    """With 64 drafts, one call takes a token's count past 12, into the hash table."""
    logits = np.random.default_rng(0).normal(0, 1, (1, 65, 300)).astype(np.float32)
    logits[..., :4] += 5
    logits, params = backend.put(logits), SamplingParams(seed=1, logprobs="raw", **fields)
    decoder, plain = (started(backend, params, size=300, max_drafts=64) for _ in range(2))
    drafts = backend.put(np.zeros((1, 64), np.int64))
    for j in range(64):
        decoder.draft(logits[:, j], drafts[:, :j], out=drafts[:, j])
    assert decoder.result(0).tokens == []
    assert backend.get(decoder.verify(logits, drafts)[1]).tolist() == [65]
    for j in range(65):
        plain.step(logits[:, j])
    for j in range(10):
        decoder.step(logits[:, j])
        plain.step(logits[:, j])
    assert decoder.result(0) == plain.result(0)


def test_a_row_with_no_next_token_drafts_nothing(backend):
    decoder = started(backend, greedy(end_ids=2, max_new_tokens=3), [[]] * 5)
    decoder.cancel(4)
    logits = one_hot_logits([5] * 5)
    logits[3] = np.nan
    tokens = decoder.draft(backend.put(logits), [[1], [2], [-1], [1], [1]])
    assert backend.get(tokens).tolist() == [5, -1, -1, -1, -1]
    assert backend.get(decoder.draft(backend.put(logits), [[1, 1, 1]] * 5)).tolist() == [-1] * 5


def test_ragged_rows_and_a_slot_map(backend):
    decoder = started(backend, greedy(), [[]] * 4)
    logits, drafts = one_hot_logits([1, 2, 3, 4, 5, 6]), [[1, 2], [0, 0], [4, 0], [5, 6]]
    for packed in (logits, logits[None]):
        found = verified(
            backend, decoder, packed, drafts, offsets=[0, 3, 3, 4, 6], slots=[3, 2, 1, 0]
        )
        assert found == [[[1, 2, 3], [-7] * 3, [4, -7, -7], [5, 6, -7]], [3, 0, 1, 2]]
    assert decoder.result(0).tokens == [5, 6, 5, 6]


def test_bad_offsets_and_drafts_on_the_gpu_affect_only_their_row(device):
    decoder = started(device, greedy(), [[]] * 6)
    offsets = device.put([-(2**40), 0, 2, 1, 4, 2**62, 3])
    drafts = device.put([[1], [1], [2**63 - 1], [2], [-(2**63)], [7]])
    _, counts = verified(device, decoder, one_hot_logits([1, 2, 3, 4]), drafts, offsets=offsets)
    assert counts == [0, 2, 0, 0, 0, 0]
    assert [decoder.result(slot).finish_reason for slot in range(6)] == [None] * 6


def test_strided_arguments_and_out(backend):
    decoder = started(backend, greedy(), [[], []])
    logits = backend.put(one_hot_logits([[1, 4], [2, 5], [3, 6]])).swapaxes(0, 1)
    drafts = backend.put([[1, 0, 2], [4, 0, 9]], np.int16)[:, ::2]
    table, counts = backend.put(np.zeros((2, 6), np.int64)), backend.put([[9], [9]], np.int32)
    assert decoder.verify(logits, drafts, out=(table[:, ::2], counts))[1] is counts
    assert backend.get(table).tolist() == [[1, 0, 2, 0, 3, 0], [4, 0, 5, 0, -7, 0]]
    assert backend.get(counts).tolist() == [[3], [2]]


def test_bad_calls_change_nothing(backend):
    decoder = started(backend, greedy(), [[], []], max_drafts=2)
    logits = backend.put(one_hot_logits([[1, 2, 3]] * 2))
    table = backend.put(np.zeros((2, 3), np.int64))
    flat, counts = logits.reshape(6, 10), backend.put([0, 0], np.int32)
    for error, message, bad in [
        (ValueError, "max_drafts=2", {"drafts": [[1, 2, 3]] * 2}),
        (ValueError, "2 positions for 1 drafts", {"drafts": [[1]] * 2}),
        (ValueError, "drafts must have shape", {"drafts": [1, 2]}),
        (ValueError, "drafts must have shape", {"drafts": [[1, 2]]}),
        (ValueError, "drafts", {"drafts": [[1, 2], [1]]}),
        (TypeError, "drafts", {"drafts": [[1.0, 2.0]] * 2}),
        (ValueError, "logits", {"logits": flat}),
        (ValueError, "logits", {"logits": logits[..., :9]}),
        (ValueError, "logits", {"offsets": [0, 3, 6]}),
        (ValueError, "offsets must have 3", {"logits": flat, "offsets": [0, 3]}),
        (ValueError, "offsets give row 1 4", {"logits": flat, "offsets": [0, 1, 5]}),
        (ValueError, "offsets must be from", {"logits": flat, "offsets": [1, 4, 7]}),
        (ValueError, "slots", {"slots": [0, 0]}),
        (ValueError, "bitmask", {"bitmask": backend.put(np.ones((2, 1), np.int32))}),
        (TypeError, "pair", {"out": table}),
        (TypeError, r"out\[1\] must be int32", {"out": (table, table[:, 0])}),
        (ValueError, "shares memory with drafts", {"drafts": table[:, 1:], "out": (table, counts)}),
    ]:
        with pytest.raises(error, match=message):
            decoder.verify(**{"logits": logits, "drafts": [[1, 2]] * 2} | bad)
    for name, options in [
        ("n", {"n": 65}),
        ("max_match", {"n": 1, "min_match": 3, "max_match": 2}),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            decoder.lookup(**options)
    assert not backend.get(decoder.state.lengths).any()


def test_verify_is_two_launches(emulator):
    decoder = started(emulator, greedy(no_repeat_ngram_size=2))
    emulator.place.launches.clear()
    verified(emulator, decoder, [one_hot_logits([1, 2, 3])], [[1, 2]], slots=[0])
    assert len(emulator.place.launches) == 2


@pytest.mark.parametrize(
    ("prompt", "options", "drafts"),
    [
        ([1, 2, 3, 4, 5, 1, 2], {}, [3, 4, 5]),
        ([1, 2, 3, 4, 5, 2], {}, [-1] * 3),
        ([1, 2, 3, 4, 5, 2], {"min_match": 1}, [3, 4, 5]),
        ([0, 1, 2, 7, 7, 1, 2, 8, 0, 1, 2], {}, [7, 7, 1]),  # The longer match wins.
        ([0, 1, 2, 7, 7, 1, 2, 8, 0, 1, 2], {"max_match": 2}, [8, 0, 1]),  # The later wins.
        ([1, 1, 1, 1, 1, 1], {"max_match": 2}, [1, 1, 1]),  # A match with 3 ids after it wins.
        ([1, 2, 1, 2], {}, [1, 2, -1]),
        ([1, 2, 3, 99, 4, 1, 2], {}, [3, -1, -1]),  # A placeholder ends the drafts.
        ([], {}, [-1] * 3),
    ],
)
def test_lookup(backend, prompt, options, drafts):
    assert backend.get(started(backend, None, [prompt]).lookup(3, **options)).tolist() == [drafts]


def test_lookup_in_long_histories(device):
    prompts = [np.random.default_rng(n).integers(3, size=n) for n in (9001, 4096, 77)]
    prompts[0][-300:] = prompts[0][5:305]
    actual, expected = (
        backend.get(started(backend, None, prompts, max_length=9999).lookup(64, max_match=128))
        for backend in (device, HOST)
    )
    np.testing.assert_array_equal(actual, expected)
    assert actual[0].tolist() == prompts[0][305:369].tolist()
