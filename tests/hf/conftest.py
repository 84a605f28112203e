import pytest


@pytest.fixture
def captures(monkeypatch, torch_device):
    """Lists the captures, which on the CPU are those of a stand-in for graphs."""
    from .stand_in import list_captures

    return list_captures(monkeypatch, torch_device)


@pytest.fixture
def model(torch_device, captures):
    """Returns a tiny Llama that is enabled and has captured its graphs."""
    from ..support.models import build
    from .compare import generate, hf

    model = hf.enable(build("llama", torch_device))
    generate(model)
    assert captures
    return model
