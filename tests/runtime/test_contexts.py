"""Calls leave the caller's CUDA context alone, and work with its partition and its allocator."""

import contextlib
import ctypes

import numpy as np
import pytest

from cupydecode import BeamParams, BeamSearch, Decoder, SamplingParams, probabilities, sample

from ..support.backends import require
from ..support.graphs import capture, side_stream
from ..support.logits import make_rows

LOGITS = make_rows(np.random.default_rng(0), 2, 70_000, "peaked")  # wide enough for 8 blocks a row


def use_every_cluster(logits):
    """The results of each call that launches clusters."""
    decoder = Decoder(1, vocab_size=70_000, max_length=4, like=logits)
    decoder.start(0, [1], SamplingParams(top_k=9, seed=0))
    search = BeamSearch(1, beam_width=2, vocab_size=70_000, max_length=4, like=logits)
    search.start(0, [1], BeamParams())
    return [
        sample(logits[:1], top_p=0.9, seed=0).tokens.tolist(),
        (probabilities(logits[:1], top_k=3) > 0).tolist(),
        decoder.step(logits[:1]).tolist(),
        search.step(logits)[0].tolist(),
    ]


@pytest.mark.parametrize("largest", [1, 2])
def test_a_refused_cluster_is_halved(emulator, monkeypatch, largest):
    monkeypatch.setattr(emulator.place, "largest_cluster", largest)
    assert use_every_cluster(emulator.put(LOGITS)) == use_every_cluster(LOGITS)


@contextlib.contextmanager
def partition(multiprocessors):
    require("torch_cuda")
    green = pytest.importorskip("torch.cuda.green_contexts")
    context = green.GreenContext.create(num_sms=multiprocessors, device_id=0)
    context.set_context()
    try:
        yield
    finally:
        context.pop_context()


@pytest.mark.parametrize("multiprocessors", [4, 12, 64])
def test_a_green_context_stays_current_and_gets_clusters_that_fit(multiprocessors):
    logits = require("torch_cuda").put(LOGITS)
    current = pytest.importorskip("cupy").cuda.driver.ctxGetCurrent

    primary = current()
    with partition(multiprocessors):
        green = current()
        for _ in range(2):
            assert use_every_cluster(logits) == use_every_cluster(LOGITS)
        assert current() == green != primary
    assert use_every_cluster(logits) == use_every_cluster(LOGITS)
    assert current() == primary


def test_a_thread_without_a_context_gets_its_devices_primary_one(gpu):
    """CuPy sees to a thread's context only once, and that may be during our call."""
    current = pytest.importorskip("cupy").cuda.driver.ctxGetCurrent

    logits, driver = gpu.put(LOGITS), ctypes.CDLL("libcuda.so.1")
    out, primary = sample(logits), current()
    driver.cuCtxSetCurrent(None)
    try:
        sample(logits, temperature=0, out=out)
        assert current() == primary
    finally:
        driver.cuCtxSetCurrent(ctypes.c_void_p(primary))
    assert (gpu.get(out.tokens) == LOGITS.argmax(1)).all()


def test_arrays_on_another_device_than_the_current_one(gpu):
    import cupy

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("one GPU")
    with cupy.cuda.Device(1):
        logits = gpu.put(LOGITS)
    before = cupy.cuda.driver.ctxGetCurrent()
    assert use_every_cluster(logits) == use_every_cluster(LOGITS)
    assert cupy.cuda.driver.ctxGetCurrent() == before


def test_a_graph_made_under_the_stream_ordered_allocator_replays():
    gpu = require("cupy")
    import cupy

    pool = cupy.cuda.MemoryAsyncPool()
    with side_stream(gpu), cupy.cuda.using_allocator(pool.malloc):
        logits = gpu.put(LOGITS)
        decoder = Decoder(2, vocab_size=70_000, max_length=9, like=logits)

        def calls():
            return decoder.step(logits), sample(logits, top_k=1).tokens, probabilities(logits)

        calls()
        (stepped, sampled, chances), replay = capture(gpu, calls)
        decoder.start(0, [1], SamplingParams(temperature=0))
        for _ in range(3):
            replay()
        best = LOGITS[0].argmax()
        assert decoder.result(0).tokens == [best] * 3
        assert [stepped[0], sampled[0], chances[0].argmax()] == [best] * 3
