import pytest


@pytest.fixture
def captures(monkeypatch, torch_device):
    """Lists the captures, and makes caches small enough to grow within a test.

    On the CPU a graph is the function that it would have captured, which later calls run again.
    The loop also learns of an end one step late, as it does on a GPU.
    """
    from cupydecode.hf import _loop
    from cupydecode.hf._replay import graph_runner as _static
    from cupydecode.hf._replay import graphs as _graphs
    from cupydecode.hf._replay import memory as _memory

    seen, capture = [], _graphs.Recorder.capture

    def listed(recorder, work):
        seen.append(None)
        return capture(recorder, work) if torch_device == "cuda" else work

    monkeypatch.setattr(_graphs.Recorder, "capture", listed)
    monkeypatch.setattr(_memory, "LEAST_STEP", 8)
    monkeypatch.setattr(_static, "HEADROOM", 2)
    if torch_device == "cpu":
        monkeypatch.setattr(_graphs, "available", lambda device: True)
        monkeypatch.setattr(_loop._News, "is_late", True)
    return seen


@pytest.fixture
def model(torch_device, captures):
    """Enabled, and with graphs."""
    from ..support.models import build
    from .compare import generate, hf

    model = hf.enable(build("llama", torch_device))
    generate(model)
    assert captures
    return model
