import gc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from .support import older_cards
from .support.backends import require
from .support.passed_file import PassedFile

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
        "--arch",
        type=int,
        choices=list(older_cards.MULTIPROCESSORS),
        help="run the kernels on this GPU as an older card compiles and launches them",
    )
    parser.addoption(
        "--passed-file",
        type=Path,
        help="leave out the tests that this file lists, and add to it those that pass",
    )


def pytest_configure(config):
    """This runs in the main process and in each of xdist's workers."""
    if arch := config.getoption("--arch"):
        older_cards.imitate(arch)
    if path := config.getoption("--passed-file"):
        config.pluginmanager.register(PassedFile(path))


def pytest_collection_finish():
    """Spares each later garbage collection a walk over torch and transformers."""
    gc.collect()
    gc.freeze()


def pytest_report_header(config):
    if arch := config.getoption("--arch"):
        return f"The kernels run as sm_{arch} compiles them."


@pytest.fixture(scope="session", params=["numpy", "torch_cpu", "emulator", "cupy", "torch_cuda"])
def backend(request):
    """Every kind of array."""
    return require(request.param)


@pytest.fixture(scope="session", params=["emulator", "cupy", "torch_cuda"])
def device(request):
    """The backends that run kernels, for comparing with the reference."""
    return require(request.param)


@pytest.fixture(scope="session", params=["cupy", "torch_cuda"])
def gpu(request):
    """The backends with streams and graphs."""
    return require(request.param)


@pytest.fixture(scope="session", params=["emulator"])
def emulator(request):
    return require(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def torch_device(request):
    """Where a transformers model runs."""
    require(f"torch_{request.param}")
    return request.param
