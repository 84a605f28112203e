import pytest


@pytest.fixture
def captures(monkeypatch, torch_device):
    """Lists the captures, and makes caches small enough to grow within a test.

    On the CPU a graph is the function that it would have captured, which later calls run again.
    The loop also learns of an end one step late, as it does on a GPU.
    """
    from cupydecode.hf import _loop
    from cupydecode.hf._replay import graph_runner, graphs, memory

    seen, capture = [], graphs.GraphRecorder.capture

    def listed(recorder, work):
        seen.append(None)
        return capture(recorder, work) if torch_device == "cuda" else work

    monkeypatch.setattr(graphs.GraphRecorder, "capture", listed)
    monkeypatch.setattr(memory, "GROWTH_STEP", 8)
    monkeypatch.setattr(graph_runner, "HEADROOM", 2)
    if torch_device == "cpu":
        monkeypatch.setattr(graphs, "available", lambda device: True)
        monkeypatch.setattr(_loop.Readback, "is_async", True)
    return seen


@pytest.fixture
def model(torch_device, captures):
    """Returns a tiny Llama that is enabled and has captured its graphs."""
    from ..support.models import build
    from .compare import generate, hf

    model = hf.enable(build("llama", torch_device))
    generate(model)
    assert captures
    return model
