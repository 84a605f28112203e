"""`capture`, and the memory that a graph of our calls keeps alive."""

import functools
import gc
import random
import sys
import time
import types

import numpy as np
import pytest

from cupydecode import (
    BeamHypotheses,
    BeamSearch,
    Decoder,
    Sample,
    SamplingParams,
    attention_padding_mask,
    capture,
    index_sample,
    probabilities,
    sample,
    score,
)
from cupydecode._runtime import arrays_in

from ..support import graphs
from ..support.backends import require
from ..support.graphs import allocated_bytes, bystanders, side_stream, synchronize

TABLE = np.random.default_rng(0).normal(0, 3, (300, 300)).astype(np.float32)


@pytest.fixture(params=["numpy", "torch_cpu", "cupy"])
def library(request):
    return require(request.param)


@pytest.fixture(params=["cupy"])
def cupy(request):
    return require(request.param)


def started(decoder):
    decoder.start(0, [5, 6], SamplingParams(top_p=0.9, repetition_penalty=1.2, seed=0))
    decoder.start(1, [7], SamplingParams(temperature=0, max_new_tokens=8))
    return decoder


def new_decoder(like):
    return Decoder(2, vocab_size=300, max_length=32, like=like)


def expected_tokens(steps):
    decoder = started(new_decoder(TABLE))
    return [decoder.step(TABLE[decoder.state.last_tokens]).tolist() for _ in range(steps)]


def unharmed(backend, arrays):
    return all((backend.get(array) == 7).all() for array in arrays)


def test_a_graph_gives_what_its_work_gives(library):
    table = library.put(TABLE)
    decoder = new_decoder(table)
    graph = capture(lambda: decoder.step(table[decoder.state.last_tokens]), like=table)
    started(decoder)
    assert [library.get(graph()).tolist() for _ in range(12)] == expected_tokens(12)


def test_the_work_runs_once_to_warm_up(library):
    count = library.put([0])

    def work():
        count[...] += 1
        return count

    graph = capture(work, like=count)
    assert library.get(count).tolist() == [1]
    assert graph() is count and library.get(count).tolist() == [2]


def test_bad_arguments():
    with pytest.raises(TypeError, match="work must be a function with no arguments, got ndarray"):
        capture(TABLE, like=TABLE)
    with pytest.raises(TypeError, match="like must be"):
        capture(list, like="cuda")


def test_cuda_tensors_are_refused(cupy):
    tensor = require("torch_cuda").put(TABLE)
    with pytest.raises(TypeError, match=r"use torch\.cuda\.graph"):
        capture(list, like=tensor)
    for work in (lambda: tensor + 1, lambda: sample(tensor)):
        with pytest.raises(RuntimeError, match=r"use torch\.cuda\.graph"):
            capture(work)


def test_work_that_waits_raises_and_leaves_cuda_usable(cupy):
    table = cupy.put(TABLE)
    with pytest.raises(RuntimeError, match="capture"):
        capture(new_decoder(table).done)
    with pytest.raises(RuntimeError, match=r"(?i)captur"):
        capture(lambda: table.sum().item())
    inner = capture(lambda: table + 1)
    with pytest.raises(RuntimeError, match="a graph is replayed"):
        capture(inner)
    assert (cupy.get(inner()) == TABLE + 1).all()


def test_a_replay_is_ordered_on_the_current_stream(cupy):
    ballast = cupy.place.zeros((2**26,), "int32")
    graph = capture(lambda: ballast[-1] + 1)
    with side_stream(cupy):
        for _ in range(50):
            ballast += 1
        result = graph()
    assert cupy.get(result) == 51


class Model:
    def __init__(self, table):
        self.layers = [{"table": table}]

    def __call__(self, ids):
        return self.layers[0]["table"][ids] * scale


scale = None


@pytest.mark.parametrize("seed", range(4))
def test_graphs_own_their_memory(cupy, seed):
    """Graphs come and go, and nothing else refers to their arrays."""

    def new_graph():
        global scale
        model, decoder, scale = Model(cupy.put(TABLE)), new_decoder(cupy.like), cupy.put(1, "f")
        graph = capture(lambda: decoder.step(model(decoder.state.last_tokens) + 0))
        started(decoder)
        model.layers.clear()
        decoder = scale = None
        return graph, iter(expected_tokens(30))

    rng, live = random.Random(seed), []
    for _ in range(30):
        if not live or rng.random() < 0.3:
            live.append(new_graph())
        elif rng.random() < 0.2 and live[1:]:
            live.pop(rng.randrange(len(live)))
        gc.collect()
        others = bystanders(cupy) + [cupy.put(np.full(TABLE.shape, 7, "i")) for _ in range(2)]
        for graph, expected in live:
            assert cupy.get(graph()).tolist() == next(expected)
        assert unharmed(cupy, others)


def test_a_dropped_graph_frees_its_memory(cupy):
    import cupy as cp

    def work(table):
        pools.append(cp.cuda.get_allocator().__self__)
        return sample(table * 2, temperature=0).tokens

    gc.collect()
    before, pools = allocated_bytes(cupy), []
    graph = capture(functools.partial(work, cupy.put(TABLE)))
    assert (cupy.get(graph()) == TABLE.argmax(1)).all()
    usual, own = pools
    assert usual is cp.get_default_memory_pool() and own.total_bytes() > TABLE.nbytes
    pools.clear()
    del graph
    lone = object()  # a pool frees its memory once nothing refers to it
    assert sys.getrefcount(own) == sys.getrefcount(lone) and allocated_bytes(cupy) == before


def test_the_arrays_that_work_refers_to():
    torch = pytest.importorskip("torch")
    global scale
    table, default, scale = (torch.zeros(1) for _ in range(3))
    model = Model(table)
    found = arrays_in(lambda extra=default: sample(model(0)), through_code=True)
    assert {*map(id, found)} == {id(table), id(default), id(scale)}
    assert [*map(id, arrays_in(model))] == [id(table)]


def test_the_arrays_that_work_reaches_through_a_module():
    torch = pytest.importorskip("torch")
    package, inner = types.ModuleType("package"), types.ModuleType("package.inner")
    package.inner, inner.package = inner, package
    inner.table, inner.state, inner.unused = torch.zeros(1), {"w": torch.zeros(1)}, torch.zeros(1)
    exec("def forward(): return table", vars(inner))
    work = eval("lambda: package.inner.forward() + package.inner.state['w']", {"package": package})
    assert {*map(id, arrays_in(work, through_code=True))} == {id(inner.table), id(inner.state["w"])}


def owner_calls(gpu):
    """Each makes its objects, and returns a function that uses them."""

    def step():
        decoder, logits = started(new_decoder(gpu.like)), gpu.put(TABLE[:2])
        return lambda: decoder.step(logits), logits

    def beams():
        search = BeamSearch(2, beam_width=3, vocab_size=300, max_length=32, like=gpu.like)
        search.start_many([0, 1], [[1], [2]])
        logits = gpu.put(TABLE[:2])
        return lambda: (search.step(logits), search.results()), logits

    def pool():
        pool = BeamHypotheses.empty(like=gpu.like)
        pool.reshape(4, 4, 16)
        return lambda: pool.init(3), None

    return [step, beams, pool]


def function_calls(gpu):
    def of(call):
        def make():
            x, ids = gpu.put(TABLE), gpu.put(np.ones((300, 300), np.int32))
            out = Sample(gpu.put([0] * 300))
            return lambda: call(x, ids, out), (x, ids, out) if gpu.name == "torch_cuda" else None

        return make

    return [
        of(lambda x, ids, out: probabilities(x, top_k=5, bitmask=x > 0)),
        of(lambda x, ids, out: sample(x, seed=0, step=ids[0], out=out)),
        of(lambda x, ids, out: score(x, ids[0], entropy=True)),
        of(lambda x, ids, out: index_sample(x, ids, check=False)),
        of(lambda x, ids, out: attention_padding_mask(x, ids, pad_id=0, mask_value=0)),
    ]


@pytest.mark.parametrize("number", range(8))
def test_any_graph_keeps_what_our_calls_use(gpu, number):
    """With the library's own capture. Under torch, the tensors that are passed are the caller's."""
    with side_stream(gpu):
        work, _passed = (owner_calls(gpu) + function_calls(gpu))[number]()
        work()
        synchronize()
        replay = graphs.capture(gpu, work)[1]
        del work
        gc.collect()
        others = bystanders(gpu) + [gpu.put(np.full(TABLE.shape, 7, "i")) for _ in range(4)]
        for _ in range(3):
            replay()
        assert unharmed(gpu, others)


def test_a_graph_and_the_state_are_enough(gpu):
    table = gpu.put(TABLE)
    decoder = new_decoder(table)
    state = decoder.state
    decoder.step(logits := table[state.last_tokens])
    _, replay = graphs.capture(gpu, functools.partial(decoder.step, logits))
    started(decoder)
    del decoder
    gc.collect()
    others = bystanders(gpu)
    for _ in range(8):
        logits[...] = table[state.last_tokens]
        replay()
    assert gpu.get(state.tokens)[:, :8].T.tolist() == expected_tokens(8) and unharmed(gpu, others)


def test_what_a_graph_keeps_goes_with_it(gpu):
    def capture_once():
        search = BeamSearch(8, beam_width=4, vocab_size=300, max_length=4096, like=gpu.like)
        search.results()
        synchronize()
        graphs.capture(gpu, search.results)[1]()

    gc.collect()
    before = allocated_bytes(gpu)
    for _ in range(100):
        capture_once()
    assert allocated_bytes(gpu) - before < 2**27  # of some 700 MiB in all
    deadline = time.monotonic() + 30  # CUDA tells us on a thread of its own
    while allocated_bytes(gpu) - before > 2**16:
        assert time.monotonic() < deadline
        synchronize()
        gc.collect()
