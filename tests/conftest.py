import pytest
from hypothesis import HealthCheck, settings

from .backends import require

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--no-clusters", action="store_true", help="launch as on a card older than sm_90"
    )


def _backend(request):
    backend = require(request.param)
    if backend.runs_kernels and request.config.getoption("--no-clusters"):
        backend.place.has_clusters = False
    return backend


@pytest.fixture(scope="session", params=["numpy", "torch_cpu", "emulator", "cupy", "torch_cuda"])
def backend(request):
    """Every kind of array."""
    return _backend(request)


@pytest.fixture(scope="session", params=["emulator", "cupy", "torch_cuda"])
def device(request):
    """The backends that run kernels, for comparing with the reference."""
    return _backend(request)


@pytest.fixture(scope="session", params=["cupy", "torch_cuda"])
def gpu(request):
    """The backends with streams and graphs."""
    return _backend(request)


@pytest.fixture(scope="session", params=["emulator"])
def emulator(request):
    return _backend(request)


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    """Where a transformers model runs."""
    require(f"torch_{request.param}")
    return request.param
