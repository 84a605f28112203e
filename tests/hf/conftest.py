import pytest


@pytest.fixture
def captures(monkeypatch, torch_device):
    """Lists the captures, and makes caches small enough to grow within a test.

    On the CPU a graph is the function that it would have captured, which later calls run again.
    The loop also learns of an end one step late, as it does on a GPU.
    """
    from cupydecode.hf import _graphs, _loop, _static, _workspace

    seen, capture = [], _graphs.capture

    def listed(work, device):
        seen.append(device)
        return capture(work, device) if torch_device == "cuda" else work

    monkeypatch.setattr(_graphs, "capture", listed)
    monkeypatch.setattr(_workspace, "LEAST_STEP", 8)
    monkeypatch.setattr(_static, "HEADROOM", 2)
    if torch_device == "cpu":
        monkeypatch.setattr(_graphs, "available", lambda device: True)
        monkeypatch.setattr(_loop._News, "is_late", True)
        monkeypatch.setattr(_static, "_memory", lambda device: 2**33)
    return seen
