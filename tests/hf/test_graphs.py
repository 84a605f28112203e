"""On a real GPU, graphs work beside other tensors, other graphs and other threads."""

import contextlib
import gc
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..support.backends import require
from ..support.models import build, torch
from ..support.sources import run_python
from .compare import _replay, assert_same, generate, hf, no_fallback, plain

enable = hf.enable


@pytest.fixture(params=["cuda"])
def cuda(request):
    require("torch_cuda")
    return request.param


@pytest.mark.parametrize("seed", range(3))
def test_replays_write_only_their_own_memory(cuda, seed):
    """At this width cuBLAS uses its workspace, which torch frees at anyone's request."""

    def new_model():
        sizes = {"hidden_size": 1024, "intermediate_size": 8192, "head_dim": 256}
        return enable(build("llama", cuda, **sizes, initializer_range=0.05, dtype=torch.bfloat16))

    def replace_a_model():
        models[rng.randrange(2)] = new_model()
        gc.collect()

    def train():
        model = rng.choice(models)
        generate(model.train())
        model.eval()

    def run_compiled():
        torch._dynamo.reset()
        function = torch.compile(lambda x: x + 1, mode="reduce-overhead")
        for _ in range(3):
            function(torch.ones(4, device=cuda))

    def on_another_stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            generate(rng.choice(models))

    rng, models = random.Random(seed), [new_model(), new_model()]
    expected = generate(models[0])
    events = [replace_a_model, train, run_compiled, on_another_stream]
    events += [lambda: enable(rng.choice(models)), torch._C._cuda_clearCublasWorkspaces]
    for event in rng.sample(events * 3, 18):
        event()
        torch.cuda.empty_cache()
        guards = [torch.ones(2**power, device=cuda) for power in range(8, 24) for _ in range(3)]
        for model in rng.sample(models, rng.randint(1, 2)):
            with no_fallback():
                assert_same(generate(model), expected)
            assert hf.info(model).graph
        assert all((guard == 1).all() for guard in guards)
        del guards


def test_a_graph_leaves_nothing_alive_in_its_pool(cuda):
    """What outlived a capture there could be used by a later graph, after the pool has gone."""
    for kind in ("llama", "gpt2"):  # A bias makes cuBLAS use another workspace.
        model = enable(build(kind, cuda, dtype=torch.float16))
        generate(model)
        pool = vars(model)["_cupydecode"].pool.idle[0].recorder._pool
        assert pool.count("active_size") == 0 < pool.count("total_size")


@contextlib.contextmanager
def in_another_thread(action):
    """Repeats `action` in another thread, and yields the errors that it raises."""

    def repeat():
        while not done.is_set():
            try:
                action()
            except RuntimeError as error:
                errors.append(error)
            time.sleep(0.001)

    done, errors = threading.Event(), []
    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield errors
    finally:
        done.set()
        thread.join()


def test_another_thread_draws_random_numbers(cuda):
    model, draws = build("llama", cuda), []
    expected = generate(model)
    with in_another_thread(lambda: draws.append(torch.randn(4, device=cuda).tolist())) as errors:
        for _ in range(10):
            with no_fallback():
                assert_same(generate(enable(model)), expected)
    assert not errors and len({*map(tuple, draws)}) == len(draws) > 10


def test_another_thread_synchronizes(cuda):
    """If a thread synchronises during a capture, CUDA fails both."""
    model = build("llama", cuda)
    expected = generate(model)
    with in_another_thread(torch.cuda.synchronize), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cupydecode.hf runs.*its capture failed")
        for _ in range(10):
            assert_same(generate(enable(model)), expected)
            assert torch.randn(9, device=cuda).std() > 0
    with no_fallback():
        assert_same(generate(model), expected)
    assert hf.info(model).graph and torch.randn(9, device=cuda).std() > 0


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(torch_device, own_streams):
    def work(job):
        stream = torch.cuda.Stream() if own_streams else None
        with torch.cuda.stream(stream):
            return [generate(model, **job).tolist() for _ in range(3)]

    if own_streams and torch_device == "cpu":
        pytest.skip("no streams")
    model = enable(build("llama", torch_device))
    jobs = [{}, {"repetition_penalty": 2.0}, {"num_beams": 2}, {"suppress_tokens": [*range(9, 30)]}]
    expected = [[plain(model, **job).tolist()] * 3 for job in jobs]
    with no_fallback(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, jobs)) == expected


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_failed_capture(cuda, monkeypatch, fault):
    def spoiled(recorder, work):
        def spoil():
            work()
            if fault is KeyboardInterrupt:
                raise KeyboardInterrupt
            torch.zeros(1, device=cuda).item()

        return capture(recorder, spoil)

    model, capture = enable(build("llama", cuda)), _replay.graphs.GraphRecorder.capture
    monkeypatch.setattr(_replay.graphs.GraphRecorder, "capture", spoiled)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            generate(model)
    else:
        with pytest.warns(UserWarning, match="its capture failed"):
            for _ in range(3):
                assert_same(generate(model), plain(model))
    monkeypatch.undo()
    assert torch.randn(9, device=cuda).std() > 0
    torch.empty(2**28, device=cuda)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30
    with no_fallback():
        assert_same(generate(enable(model)), plain(model))


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "no caching"])
def test_an_allocator_without_pools_runs_eagerly(cuda, monkeypatch, setting):
    if setting == "no caching":
        monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    else:
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    done = run_python("""
        from tests.hf.compare import assert_same, generate, hf, plain
        from tests.support.models import build
        model = hf.enable(build("llama", "cuda"))
        assert_same(generate(model), plain(model))
        print(hf.info(model))
    """)
    assert "Use torch's default allocator" in done.stdout, done.stderr
