"""Decoder on a real GPU: graphs, streams and memory."""

import dataclasses
import gc

import numpy as np
import pytest

from cupydecode import BeamParams, BeamSearch, Decoder, SamplingParams

from ..support.graphs import (
    allocated_bytes,
    bystanders,
    capture,
    delayed_array,
    is_busy,
    other_stream,
    side_stream,
    synchronize,
)
from ..support.logits import pack_mask

VOCAB = 20_011  # A row this long is split over several blocks.
ROW = np.random.default_rng(0).normal(0, 2, VOCAB).astype(np.float32)
ROW[:12] += 11
REQUESTS = [
    (prompt, SamplingParams(seed=seed, **fields))
    for seed, (prompt, fields) in enumerate(
        [
            ([1, 2], {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "logprobs": "raw"}),
            ([], {"temperature": 0, "frequency_penalty": 0.2, "presence_penalty": 0.5}),
            ([3] * 90, {"top_p": 0.8, "no_repeat_ngram_size": 3, "logprobs": "filtered"}),
            ([4], {"end_ids": range(6), "min_new_tokens": 150}),
            ([5], {"min_p": 0.01, "stop_sequences": [[n, n] for n in range(12)]}),
            ([6], {"logit_bias": {VOCAB - 1: 14.0}, "bad_words": [[0], [VOCAB - 1] * 2]}),
            ([7], {"temperature": 1.5, "top_k": 1000, "max_new_tokens": 70}),
            ([8], {"stop_strings": ["aa", "bcd"], "allowed_ids": range(9), "min_new_tokens": 40}),
            ([9], {"thinking_start": 9, "thinking_end": [20, 21], "thinking_budget": 5}),
            ([], {"forced_tokens": {3: 77, 90: 78}, "end_ids": 78, "logprobs": "raw"}),
        ]
    )
]


def new_decoder(gpu, slots, max_length):
    options = {
        "top_logprobs": 2,
        "max_drafts": 3,
        "token_bytes": [b"a", b"b", b"cd", b"\xc3", b"\xa9"],
    }
    return Decoder(slots, vocab_size=VOCAB, max_length=max_length, like=gpu.like, **options)


def captured_step(gpu, decoder, logits, **options):
    decoder.step(logits, **options)  # This loads the kernel while every slot is idle.
    return capture(gpu, lambda: decoder.step(logits, **options))


def eager_result(gpu, request, max_length):
    """The request's result alone and without a graph, with `ROW` at every step."""
    decoder, logits = new_decoder(gpu, 1, max_length), gpu.put([ROW])
    decoder.start(0, *request)
    for _ in range(max_length):
        decoder.step(logits)
    return decoder.result(0)


def test_replays_draw_what_plain_calls_draw(gpu):
    logits = gpu.put(np.zeros((1, 1024), np.float32))
    decoder = Decoder(1, vocab_size=1024, max_length=128, like=logits)
    tokens, replay = captured_step(gpu, decoder, logits)
    results = []
    for step in (replay, lambda: decoder.step(logits)):
        decoder.start(0, [], SamplingParams(seed=3))
        for _ in range(100):
            step()
        results.append(decoder.result(0).tokens)
    assert results[0] == results[1] and len(set(results[0])) > 80
    assert gpu.get(tokens).tolist() == results[0][-1:]


def test_one_graph_serves_later_requests_slots_and_masks(gpu):
    rng = np.random.default_rng(1)
    decoder, plain = new_decoder(gpu, 4, 100), new_decoder(gpu, 4, 100)
    logits, slots = gpu.put([ROW] * 3), gpu.put([0, 1, 2])
    bitmask = gpu.put(pack_mask(np.ones((3, VOCAB))))
    tokens, replay = captured_step(gpu, decoder, logits, slots=slots, bitmask=bitmask)
    for step in range(42):
        for each in (decoder, plain):
            if step % 3 == 0:
                each.start(step % 4, *REQUESTS[step // 3 % len(REQUESTS)])
            if step % 10 == 9:
                each.cancel(step % 4)
        logits[...] = gpu.put(ROW + rng.normal(0, 1, (3, VOCAB)), np.float32)
        slots[...] = gpu.put(rng.integers(-1, 5, 3))
        bitmask[...] = gpu.put(pack_mask(rng.random((3, VOCAB)) < 0.9))
        replay()
        expected = plain.step(logits, slots=slots, bitmask=bitmask)
        assert gpu.get(tokens).tolist() == gpu.get(expected).tolist()
    assert list(map(decoder.result, range(4))) == list(map(plain.result, range(4)))


def test_all_work_runs_on_the_current_stream(gpu):
    prompt, params = REQUESTS[0]
    request = prompt, dataclasses.replace(params, max_new_tokens=3)
    expected = eager_result(gpu, request, 8)
    with side_stream(gpu):
        decoder = new_decoder(gpu, 1, 8)
        for _ in range(2):  # The second start must wait for the first request's steps.
            decoder.start(0, *request)
            for _ in range(3):
                decoder.step(delayed_array(gpu, ROW[None]))
        assert decoder.result(0) == expected


def test_replays_do_not_overwrite_later_allocations(gpu):
    expected = eager_result(gpu, REQUESTS[0], 20)
    decoder, logits = new_decoder(gpu, 2, 20), gpu.put([ROW] * 2)
    tokens, replay = captured_step(gpu, decoder, logits)
    decoder.start(1, *REQUESTS[0])
    gc.collect()
    others = bystanders(gpu)
    for _ in expected.tokens:
        replay()
    assert decoder.result(1) == expected and gpu.get(tokens)[1] == expected.tokens[-1]
    assert all((gpu.get(array) == 7).all() for array in others)


def test_state_is_small(gpu):
    gc.collect()
    before = allocated_bytes(gpu)
    decoder = Decoder(1024, vocab_size=128_256, max_length=4096, like=gpu.like)
    assert 0 < allocated_bytes(gpu) - before <= 256 * 2**20
    assert decoder.done()


def test_soak(gpu):
    """100,000 replays of one graph, with requests ending, being cancelled and starting."""
    slots, max_length = 4, 300
    expected = [eager_result(gpu, request, max_length) for request in REQUESTS]
    decoder, logits = new_decoder(gpu, slots, max_length), gpu.put([ROW] * slots)
    _tokens, replay = captured_step(gpu, decoder, logits)
    rng, in_slot, served, memory = np.random.default_rng(2), {}, 0, []
    for poll in range(1000):
        for slot in set(range(slots)) - in_slot.keys():
            in_slot[slot] = rng.integers(len(REQUESTS))
            decoder.start(slot, *REQUESTS[in_slot[slot]])
        for _ in range(100):
            replay()
        if poll % 7 == 0:
            decoder.cancel(poll % slots)
            tokens = decoder.result(poll % slots).tokens
            assert tokens == expected[in_slot.pop(poll % slots)].tokens[: len(tokens)]
        for slot in decoder.finished():
            assert decoder.result(slot) == expected[in_slot.pop(slot)]
            served += 1
        if poll in (50, 999):
            gc.collect()
            memory.append(allocated_bytes(gpu))
    assert served > 1000 and memory[1] <= memory[0]


def captured_speculation(gpu, decoder, slots):
    """Captures one round: two drafts from a draft model, one from `lookup`, and `verify`."""
    draft_logits = gpu.put(
        ROW + np.random.default_rng(3).normal(0, 0.5, (slots, VOCAB)), np.float32
    )
    logits, drafts = gpu.put([[ROW] * 4] * slots), gpu.put(np.zeros((slots, 3), np.int64))

    def one_round():
        for j in range(2):
            decoder.draft(draft_logits, drafts[:, :j], out=drafts[:, j])
        decoder.lookup(1, out=drafts[:, 2:])
        return decoder.verify(logits, drafts), draft_logits, logits, drafts

    one_round()
    return capture(gpu, one_round)


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("slots", [4, 150])
def test_soak_with_polling_and_preemption(gpu, speculate, slots):
    """The loop never waits for the GPU. Every request must stream what it generates alone."""
    max_length = 200
    expected = [eager_result(gpu, request, max_length) for request in REQUESTS]
    decoder, logits = new_decoder(gpu, slots, max_length), gpu.put([ROW] * slots)
    _kept, replay = (
        captured_speculation(gpu, decoder, slots)
        if speculate
        else captured_step(gpu, decoder, logits)
    )
    rng, in_slot, preempted, served = np.random.default_rng(4), {}, [], 0
    while served < 400:
        free = sorted(set(range(slots)) - in_slot.keys())
        for slot in free:
            in_slot[slot] = preempted.pop() if preempted else (rng.integers(len(REQUESTS)), [], [])
        if free:
            prompts, params = zip(*(REQUESTS[in_slot[slot][0]] for slot in free), strict=True)
            decoder.start_many(
                free, prompts, params, output_ids=[in_slot[slot][1] for slot in free]
            )
        for _ in range(rng.integers(1, 12)):
            replay()
        for update in decoder.poll():
            number, tokens, texts = in_slot[update.slot]
            want, new = expected[number], slice(len(tokens), len(tokens) + len(update.tokens))
            assert update.tokens == want.tokens[new]
            assert update.logprobs == (want.logprobs and want.logprobs[new])
            assert update.top_logprobs == (want.top_logprobs and want.top_logprobs[new])
            tokens += update.tokens
            texts.append(update.text)
            if update.finish_reason:
                assert (tokens, "".join(texts)) == (want.tokens, want.text)
                assert update.finish_reason == want.finish_reason
                del in_slot[update.slot]
                served += 1
            elif rng.random() < 0.1:
                decoder.cancel(update.slot)
                preempted.append(in_slot.pop(update.slot))


@pytest.mark.parametrize("length", [1, 16_000, 50_000])
def test_start_and_poll_do_not_wait(gpu, length):
    """The prompt is overwritten while the GPU is still busy with earlier work."""
    decoder, prompt = new_decoder(gpu, 1, length + 1), np.full(length, 7, np.int32)
    filler = gpu.place.zeros((2**27,), "float32")
    with side_stream(gpu):
        for busy in (False, True):  # The first round loads kernels and fills the memory pools.
            decoder.poll(wait=True)
            for _ in range(300 if busy else 1):
                filler += 1
            decoder.start(0, prompt)
            prompt += 1
            assert decoder.poll() == []
        assert is_busy(gpu)
    assert gpu.get(decoder.state.last_tokens).tolist() == [8]


@pytest.mark.parametrize("kind", ["step", "verify", "beams"])
@pytest.mark.parametrize("slots", [3, 150])
def test_starts_on_another_stream_do_not_affect_other_slots(gpu, kind, slots):
    logits, requests = gpu.put([ROW] * slots), REQUESTS
    if kind == "beams":
        shared = [vars(BeamParams()).keys() & vars(params).keys() for _, params in REQUESTS]
        requests = [
            (prompt, BeamParams(normalize="after", **{name: vars(params)[name] for name in names}))
            for (prompt, params), names in zip(REQUESTS, shared, strict=True)
        ]
        owner = BeamSearch(slots, beam_width=3, vocab_size=VOCAB, max_length=200, like=gpu.like)
    else:
        owner = new_decoder(gpu, slots, 200)
    _kept, replay = (
        captured_speculation(gpu, owner, slots)
        if kind == "verify"
        else captured_step(gpu, owner, logits)
    )
    other, rng, results = other_stream(gpu), np.random.default_rng(5), []
    for disturbed in [False] + [True] * 6:
        synchronize()
        with side_stream(gpu):
            owner.start(0, *requests[0])
            for _ in range(20):
                for _ in range(10):
                    replay()
                with other():
                    for slot in [1, 2] * 2 * disturbed:
                        owner.start(slot, *requests[rng.integers(len(requests))])
                        if rng.random() < 0.2:
                            owner.cancel(slot)
        results.append(owner.result(0))
    assert all(result == results[0] for result in results)
