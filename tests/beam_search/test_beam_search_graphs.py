"""BeamSearch on a real GPU: graphs, streams and memory."""

import gc

import numpy as np

from cupydecode import BeamParams, BeamSearch

from ..support.graphs import allocated_bytes, bystanders, capture, delayed_array, side_stream

VOCAB, WIDTH = 20_011, 4  # A row this long is split over several blocks.
ROWS = np.random.default_rng(0).normal(0, 2, (WIDTH, VOCAB)).astype(np.float32)
ROWS[:, :8] += 10
REQUESTS = [
    ([1, 2], BeamParams(end_ids=[0, 1], repetition_penalty=1.3, min_new_tokens=5)),
    ([], BeamParams(no_repeat_ngram_size=2, max_new_tokens=9)),
    ([3] * 9, BeamParams(end_ids=range(4), early_stopping="never", length_penalty=2)),
    ([4], BeamParams(logit_bias={VOCAB - 1: 12.0}, bad_words=[[0], [VOCAB - 1] * 2])),
]
STEPS = 24


def new_search(gpu, slots):
    return BeamSearch(slots, beam_width=WIDTH, vocab_size=VOCAB, max_length=STEPS, like=gpu.like)


def eager_result(gpu, request, steps=STEPS):
    """The request's result alone and without a graph, with `ROWS` at every step."""
    search, logits = new_search(gpu, 1), gpu.put(ROWS)
    search.start(0, *request)
    for _ in range(steps):
        search.step(logits)
    return search.result(0)


def test_one_graph_serves_later_requests(gpu):
    rng = np.random.default_rng(1)
    search, plain, logits = new_search(gpu, 2), new_search(gpu, 2), gpu.put(np.tile(ROWS, (2, 1)))

    def step(each):
        return [*each.step(logits), *vars(each.results()).values()]

    step(search)  # This loads the kernels while every slot is idle.
    outputs, replay = capture(gpu, lambda: step(search))
    for n in range(30):
        for each in (search, plain):
            if n % 7 == 0:
                each.start(n % 2, *REQUESTS[n // 7 % len(REQUESTS)])
            if n == 17:
                each.cancel(1)
        logits[...] = gpu.put(np.tile(ROWS, (2, 1)) + rng.normal(size=logits.shape), np.float32)
        replay()
        for got, want in zip(outputs, step(plain), strict=True):
            np.testing.assert_array_equal(gpu.get(got), gpu.get(want))


def test_all_work_runs_on_the_current_stream(gpu):
    expected = eager_result(gpu, REQUESTS[0], steps=3)
    with side_stream(gpu):
        search = new_search(gpu, 1)
        for _ in range(2):  # The second start must wait for the first request's steps.
            search.start(0, *REQUESTS[0])
            for _ in range(3):
                search.step(delayed_array(gpu, ROWS))
        assert search.result(0) == expected


def test_replays_do_not_overwrite_later_allocations(gpu):
    expected = eager_result(gpu, REQUESTS[0])
    search, logits = new_search(gpu, 1), gpu.put(ROWS)
    # The graph also writes `parents` and the other results, to which the test keeps no reference.
    (_tokens, counts), replay = capture(
        gpu, lambda: (search.step(logits)[0], search.results().counts)
    )
    search.start(0, *REQUESTS[0])
    gc.collect()
    others = bystanders(gpu)
    for _ in range(STEPS):
        replay()
    assert search.result(0) == expected and gpu.get(counts).tolist() == [WIDTH]
    assert all((gpu.get(array) == 7).all() for array in others)


def test_soak(gpu):
    """5,000 replays of one graph, with searches ending and starting."""
    expected = [eager_result(gpu, request) for request in REQUESTS]
    search, logits = new_search(gpu, 3), gpu.put(np.tile(ROWS, (3, 1)))
    search.step(logits)
    _moves, replay = capture(gpu, lambda: search.step(logits))
    rng, in_slot, served, memory = np.random.default_rng(2), {}, 0, []
    for poll in range(500):
        for slot in {0, 1, 2} - in_slot.keys():
            in_slot[slot] = rng.integers(len(REQUESTS))
            search.start(slot, *REQUESTS[in_slot[slot]])
        for _ in range(10):
            replay()
        for slot in search.finished():
            assert search.result(slot) == expected[in_slot.pop(slot)]
            served += 1
        if poll in (20, 499):
            gc.collect()
            memory.append(allocated_bytes(gpu))
    assert served > 400 and memory[1] <= memory[0]
