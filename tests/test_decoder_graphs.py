"""Decoder on a real GPU: graphs, streams and memory."""

import dataclasses
import gc

import numpy as np

from cupydecode import Decoder, SamplingParams

from .decoding import bitmask_of
from .graphs import allocated_bytes, bystanders, capture, side_stream, written_late

VOCAB = 20_011  # enough for a row to be split over blocks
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
        ]
    )
]


def new_decoder(gpu, slots, max_length):
    return Decoder(slots, vocab_size=VOCAB, max_length=max_length, top_logprobs=2, like=gpu.like)


def captured(gpu, decoder, logits, **options):
    decoder.step(logits, **options)  # loads the kernel; every slot is idle
    return capture(gpu, lambda: decoder.step(logits, **options))


def alone(gpu, request, max_length):
    """The request's result from plain calls, with `ROW` at every step."""
    decoder, logits = new_decoder(gpu, 1, max_length), gpu.put([ROW])
    decoder.start(0, *request)
    for _ in range(max_length):
        decoder.step(logits)
    return decoder.result(0)


def test_replays_draw_what_plain_calls_draw(gpu):
    logits = gpu.put(np.zeros((1, 1024), np.float32))
    decoder = Decoder(1, vocab_size=1024, max_length=128, like=logits)
    tokens, replay = captured(gpu, decoder, logits)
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
    bitmask = gpu.put(bitmask_of(np.ones((3, VOCAB))))
    tokens, replay = captured(gpu, decoder, logits, slots=slots, bitmask=bitmask)
    for step in range(42):
        for each in (decoder, plain):
            if step % 3 == 0:
                each.start(step % 4, *REQUESTS[step // 3 % len(REQUESTS)])
            if step % 10 == 9:
                each.cancel(step % 4)
        logits[...] = gpu.put(ROW + rng.normal(0, 1, (3, VOCAB)), np.float32)
        slots[...] = gpu.put(rng.integers(-1, 5, 3))
        bitmask[...] = gpu.put(bitmask_of(rng.random((3, VOCAB)) < 0.9))
        replay()
        expected = plain.step(logits, slots=slots, bitmask=bitmask)
        assert gpu.get(tokens).tolist() == gpu.get(expected).tolist()
    assert list(map(decoder.result, range(4))) == list(map(plain.result, range(4)))


def test_a_side_stream_orders_everything(gpu):
    prompt, params = REQUESTS[0]
    request = prompt, dataclasses.replace(params, max_new_tokens=3)
    expected = alone(gpu, request, 8)
    with side_stream(gpu):
        decoder = new_decoder(gpu, 1, 8)
        for _ in range(2):  # the second start must wait for the first request's steps
            decoder.start(0, *request)
            for _ in range(3):
                decoder.step(written_late(gpu, ROW[None]))
        assert decoder.result(0) == expected


def test_replays_leave_later_allocations_alone(gpu):
    expected = alone(gpu, REQUESTS[0], 20)
    decoder, logits = new_decoder(gpu, 2, 20), gpu.put([ROW] * 2)
    tokens, replay = captured(gpu, decoder, logits)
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
    expected = [alone(gpu, request, max_length) for request in REQUESTS]
    decoder, logits = new_decoder(gpu, slots, max_length), gpu.put([ROW] * slots)
    _tokens, replay = captured(gpu, decoder, logits)
    rng, held, served, memory = np.random.default_rng(2), {}, 0, []
    for poll in range(1000):
        for slot in set(range(slots)) - held.keys():
            held[slot] = rng.integers(len(REQUESTS))
            decoder.start(slot, *REQUESTS[held[slot]])
        for _ in range(100):
            replay()
        if poll % 7 == 0:
            decoder.cancel(poll % slots)
            tokens = decoder.result(poll % slots).tokens
            assert tokens == expected[held.pop(poll % slots)].tokens[: len(tokens)]
        for slot in decoder.finished():
            assert decoder.result(slot) == expected[held.pop(slot)]
            served += 1
        if poll in (50, 999):
            gc.collect()
            memory.append(allocated_bytes(gpu))
    assert served > 1000 and memory[1] <= memory[0]
