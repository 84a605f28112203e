"""Batched starts, resuming, polling and text."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import Decoder, SamplingParams, Status, Update

from ..support.decoding import HOST, complete, greedy, one_hot_logits

TOKEN_BYTES = [b"Hi ", b"US", b"ER", b":x", b'."', b"\xe2\x82", b"\xac", b"", b"<end>"]


def new_decoder(backend, slots=3, **options):
    options = {"vocab_size": 10, "max_length": 64, "token_bytes": TOKEN_BYTES} | options
    return Decoder(slots, like=backend.like, **options)


def feed(backend, decoder, *steps):
    """Each step lists the token that each slot is to draw."""
    for tokens in steps:
        decoder.step(backend.put(one_hot_logits(tokens)))


def last_tokens(backend, decoder):
    return backend.get(decoder.state.last_tokens).tolist()


def test_start_many_takes_prompts_of_any_sequence_or_array_type(backend):
    decoder = new_decoder(backend)
    for slots, prompts in [
        ([2, 0], [[1, 2, 3], np.uint8([4])]),
        (backend.put([2, 0], np.int32), backend.put([[0, 3], [0, 4]])),
        (np.array([[2], [0]]), (backend.put([[3]]), range(5))),
    ]:
        decoder.start_many([0, 2], [[], []])
        decoder.start_many(slots, prompts, [greedy(), None])
        assert last_tokens(backend, decoder) == [4, 0, 3]
    decoder.start_many([], [])
    assert backend.get(decoder.state.running).tolist() == [True, False, True]


def test_requests_that_share_parameters_start_as_they_would_alone(backend):
    params = SamplingParams(seed=3, repetition_penalty=9.0, logit_bias={4: 1.0}, max_new_tokens=8)
    slots, prompts, outputs = [3, 0, 2, 1], [[1, 2], [3, 4], [5, 6], [7]], [[], [], [8], []]
    together, alone = new_decoder(backend, 4), new_decoder(backend, 4)
    together.start_many(slots, prompts, params, output_ids=outputs)
    for slot, prompt, output in zip(slots, prompts, outputs, strict=True):
        alone.start(slot, prompt, params, output_ids=output)
    logits = backend.put(np.ones((4, 10), np.float32))
    for _ in range(8):
        assert (backend.get(together.step(logits)) == backend.get(alone.step(logits))).all()

    together.start_many(slots, [[1]] * 4, SamplingParams())  # Each gets its own seed.
    steps = np.stack([backend.get(together.step(logits)) for _ in range(20)], axis=1)
    assert len(np.unique(steps, axis=0)) == 4


@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize("more", [{}, {"dry_multiplier": 1.0}], ids=["alike", "own_state"])
def test_generate_starts_all_slots_as_they_would_start_alone(backend, length, more):
    params = SamplingParams(repetition_penalty=9.0, logit_bias={4: 1.0}, max_new_tokens=5, **more)
    prompts, seeds = np.arange(3 * length).reshape(3, length), [7, 2**63 - 1, 0]
    together, alone = new_decoder(backend), new_decoder(backend)
    together.start(1, [5], greedy(logprobs=True))
    together.cancel(1)
    together._start_all(prompts, params, seeds, None)
    alone.start_many(range(3), prompts, [dataclasses.replace(params, seed=s) for s in seeds])
    logits = backend.put(np.ones((3, 10), np.float32))
    for _ in range(5):
        assert (backend.get(together.step(logits)) == backend.get(alone.step(logits))).all()
    assert (backend.get(together.state.history) == backend.get(alone.state.history)).all()
    assert together.poll(wait=True) == alone.poll(wait=True) and together.finished() == [0, 1, 2]


def test_start_many_is_one_launch(emulator):
    decoder = new_decoder(emulator)
    emulator.place.launches.clear()
    decoder.start_many(range(3), [[1], [2, 3], []], greedy(stop_strings="x"))
    assert emulator.place.launches == ["decoder_start"]


def test_start_many_starts_all_or_none(backend):
    decoder = new_decoder(backend)
    decoder.start_many(range(3), [[7]] * 3)
    good = {"slots": [0, 1], "prompts": [[1], [2]]}
    for error, message, bad in [
        (ValueError, "slots has 0 twice", {"slots": [0, 0]}),
        (IndexError, "request 1: slot", {"slots": [0, 3]}),
        (ValueError, "prompts must have an entry for each of 2", {"prompts": [[1]]}),
        (TypeError, "prompts", {"prompts": "ab"}),
        (ValueError, "request 0: prompt_ids", {"prompts": [1, 2]}),
        (ValueError, r"request 1: prompt_ids\[1\]", {"prompts": [[1], [2, 2**31]]}),
        (ValueError, "request 1: .*max_length", {"prompts": [[1], [2] * 64]}),
        (ValueError, "params must have", {"params": [greedy()]}),
        (ValueError, "request 1: end_ids", {"params": [None, greedy(end_ids=10)]}),
        (ValueError, r"request 1: output_ids\[0\] is 10", {"output_ids": [[], [10]]}),
        (ValueError, "request 0: .*max_length", {"output_ids": [[1] * 63, []]}),
        (
            ValueError,
            "max_new_tokens",
            {"output_ids": [[], [1]], "params": greedy(max_new_tokens=1)},
        ),
    ]:
        with pytest.raises(error, match=message):
            decoder.start_many(**good | bad)
    assert last_tokens(backend, decoder) == [7] * 3


def test_output_ids_count_as_generated(backend):
    params = greedy(presence_penalty=1, logprobs="raw", max_new_tokens=2)
    result = complete(backend, [[2, 1.5, 0]] * 3, params, [2], output_ids=[0], top_logprobs=1)
    assert (result.tokens, result.finish_reason) == ([0, 1], "length")
    assert math.isnan(result.logprobs[0]) and [list(t) for t in result.top_logprobs] == [[], [0]]


def test_output_ids_are_not_tested_against_stops(backend):
    params = greedy(end_ids=8, stop_sequences=[[1, 2]], bad_words=[[1]], stop_strings="US")
    result = complete(
        backend, one_hot_logits([2, 0]), params, output_ids=[8, 1], token_bytes=TOKEN_BYTES
    )
    assert (result.tokens, result.finish_reason, result.text) == ([8, 1, 2], "stop", "USER")


@pytest.mark.parametrize("times", [12, 13, 300])
def test_large_counts_are_resumed(backend, times):
    rows, params = [[times + 0.5, 0, -9]] * 2, greedy(frequency_penalty=1)
    assert complete(backend, rows, params, output_ids=[0] * times).tokens[-2:] == [0, 1]


@pytest.mark.parametrize(
    ("tokens", "fields", "texts", "reason"),
    [
        ([0, 1, 2, 3], {"stop_strings": "USER:"}, ["Hi ", "", "", ""], "stop"),
        ([0, 1, 2], {"stop_strings": "USER:", "max_new_tokens": 3}, ["Hi ", "", "USER"], "length"),
        ([1, 2, 0], {"stop_strings": "USER:"}, ["", "", "USERHi "], None),
        ([0, 4], {"stop_strings": "."}, ["Hi ", ""], "stop"),
        # The stop string that completes first wins, and then the longest one.
        ([1, 2], {"stop_strings": ["USER", "E"]}, ["", "US"], "stop"),
        ([1, 2], {"stop_strings": ["ER", "SER"]}, ["U", ""], "stop"),
        ([1, 1], {"stop_strings": "U", "min_new_tokens": 2}, ["US", ""], "stop"),
        ([5, 7, 6, 9], {}, ["", "", "€", ""], None),
        ([5, 0, 5, 8], {"end_ids": 8}, ["", "\ufffdHi ", "", "\ufffd"], "end"),
        ([0, 5, 6], {"stop_strings": "€"}, ["Hi ", "", ""], "stop"),
        ([0, 1], {"stop_sequences": [[1]], "stop_strings": "USE"}, ["Hi ", "US"], "stop"),
    ],
)
def test_text(backend, tokens, fields, texts, reason):
    decoder = new_decoder(backend, 1)
    decoder.start(0, [1, 2], greedy(**fields))
    for n, token in enumerate(tokens, 1):
        feed(backend, decoder, [token])
        ending = reason if n == len(tokens) else None
        update = Update(0, [token], None, None, texts[n - 1], ending, Status.OK)
        assert decoder.poll(wait=True) == [update]
        assert decoder.result(0).text == "".join(texts[:n])


@given(data=st.data())
def test_stop_strings_against_a_search_of_the_bytes(backend, data):
    """A string of "z" shifts the others to any offset in the 1,024 bytes of stop strings."""
    words = st.text("ab", min_size=1, max_size=40)
    pieces = [each.encode() for each in data.draw(st.lists(words, min_size=10, max_size=10))]
    tokens = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=8))
    whole = b"".join(pieces[token] for token in tokens).decode()
    first = data.draw(st.integers(0, len(whole) - 1))
    stops = [whole[first : first + data.draw(st.integers(1, 70))], data.draw(words)]
    room = 1024 - sum(map(len, stops))
    stops.insert(0, "z" * data.draw(st.just(room) | st.integers(1, room)))

    result = complete(
        backend, one_hot_logits(tokens), greedy(stop_strings=stops), token_bytes=pieces
    )
    end, start = min((whole.index(s) + len(s), whole.index(s)) for s in stops if s in whole)
    ends = itertools.accumulate(len(pieces[token]) for token in tokens)
    count = next(n for n, reach in enumerate(ends, 1) if reach >= end)
    assert (result.tokens, result.text) == (tokens[:count], whole[:start])
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("bad", ["abc", {0: b"a"}, ["a"], [None], 5])
def test_bad_token_bytes(bad):
    with pytest.raises(TypeError, match="token_bytes"):
        new_decoder(HOST, token_bytes=bad)


def test_empty_token_bytes(backend):
    result = complete(backend, one_hot_logits([1, 2]), greedy(stop_strings="x"), token_bytes=[])
    assert (result.tokens, result.text) == ([1, 2], "")


def test_start_and_cancel_drop_what_was_not_reported(backend):
    decoder = new_decoder(backend)
    decoder.start_many(range(3), [[]] * 3, greedy(max_new_tokens=2))
    feed(backend, decoder, [1, 1, 1])
    early = decoder.poll()  # On a GPU, this only starts the copy to the host.
    decoder.cancel(0)
    decoder.start(1, [], greedy(max_new_tokens=1))
    feed(backend, decoder, [2, 2, 2])
    decoder.done()
    later = decoder.poll() + decoder.poll(wait=True)
    assert {update.slot for update in later} == {1, 2}
    assert [(u.tokens, u.finish_reason) for u in later if u.slot == 1] == [([2], "length")]
    assert "".join(update.text for update in early + later if update.slot == 2) == "USER"
    assert decoder.poll(wait=True) == decoder.poll() == []


@pytest.mark.parametrize(("top", "tops"), [(0, None), (2, [])])
def test_an_error_is_an_update(backend, top, tops):
    decoder = new_decoder(backend, 1, token_bytes=None, top_logprobs=top)
    decoder.start(0, [], SamplingParams(logprobs="raw"))
    decoder.step(backend.put(np.full((1, 10), np.nan)))
    assert decoder.poll(wait=True) == [Update(0, [], [], tops, None, "error", Status.NAN_LOGITS)]


@pytest.mark.parametrize("wait", [False, True])
def test_more_new_tokens_than_the_pinned_buffer_of_poll_holds(backend, wait):
    decoder = new_decoder(backend, 2, top_logprobs=2, max_drafts=49)
    decoder.start_many([0, 1], [[], []], greedy(max_new_tokens=50, logprobs="raw"))
    tokens = np.random.default_rng(0).integers(10, size=(2, 50))
    decoder.verify(backend.put(one_hot_logits(tokens)), tokens[:, :-1])
    updates = []
    for _ in range(1 if wait else 4):
        updates += decoder.poll(wait=wait)
        decoder.done()
    for slot in (0, 1):
        own, result = [update for update in updates if update.slot == slot], decoder.result(slot)
        assert [update.finish_reason for update in own] == [None] * (len(own) - 1) + ["length"]
        assert [top for update in own for top in update.top_logprobs] == result.top_logprobs
        assert [token for update in own for token in update.tokens] == tokens[slot].tolist()


def test_many_slots_and_a_long_slot_map(device):
    decoder = new_decoder(device, 2500, max_length=4, pad_id=-1)
    used = [0, 1023, 1024, 2499]
    decoder.start_many(used, [[]] * 4, greedy())
    slots = np.full(2100, -1)
    slots[[5, 2050, 2060, 2070, 2080, 2090, 2099]] = 1024, 0, 1024, 2499, 0, 2500, 1023
    tokens = decoder.step(device.put(one_hot_logits(np.arange(2100) % 7)), slots=device.put(slots))
    assert np.flatnonzero(device.get(tokens) >= 0).tolist() == [5, 2050, 2070, 2099]
    new_tokens = {update.slot: update.tokens for update in decoder.poll(wait=True)}
    assert new_tokens == {0: [2050 % 7], 1023: [2099 % 7], 1024: [5], 2499: [2070 % 7]}


def test_out_may_be_the_slot_map(backend):
    decoder = new_decoder(backend)
    decoder.start_many(range(3), [[]] * 3, greedy())
    slots = backend.put([2, 0, 1])
    decoder.step(backend.put(one_hot_logits([0, 1, 2])), slots=slots, out=slots)
    assert backend.get(slots).tolist() == [0, 1, 2] and last_tokens(backend, decoder) == [1, 2, 0]
