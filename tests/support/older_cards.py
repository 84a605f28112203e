"""`--arch`: run the kernels on a newer card as an older one compiles and launches them.

NVRTC makes the older card's PTX, and the driver assembles that for the card that is there.
"""

import functools

import pytest

from cupydecode import index_sample
from cupydecode._runtime import place_like

from .nvrtc import compile_kernel

MULTIPROCESSORS = {75: 40, 80: 108}  # These are a T4's and an A100's.


def imitate(arch):
    """Changes every GPU that this process uses from now on, or raises `pytest.UsageError`."""
    try:
        _replace_card(arch)
        load = _replace_compiler(arch)
        gpu = place_like(None)
    except (ImportError, RuntimeError) as error:
        raise pytest.UsageError(f"--arch needs a GPU. {error.__cause__ or error}") from error

    # One real call shows that the library goes through both replacements.
    gathered = gpu.download(index_sample(gpu.upload([[4, 5]]), [[1]])).tolist()
    if gathered != [[5]] or gpu.has_clusters or not load.cache_info().misses:
        raise pytest.UsageError(f"--arch {arch} did not take effect: update {__file__}.")


def _replace_card(arch):
    from cupydecode._runtime.cuda import CudaGpu

    real_init = CudaGpu.__init__

    def init(self, index):
        real_init(self, index)
        self.has_clusters, self.multiprocessors = False, MULTIPROCESSORS[arch]

    CudaGpu.__init__ = init


def _replace_compiler(arch):
    from cupydecode._runtime import cuda

    driver = cuda.cupy.cuda.driver

    @functools.cache
    def load(kernel, entry, primary_context):
        compiled = compile_kernel(kernel, entry, f"-arch=compute_{arch}")
        with cuda._pushed(primary_context):
            module = cuda.cupy.cuda.function.Module()
            module.load(compiled.ptx.encode())
            function = module.get_function(compiled.symbol)  # This keeps the module alive.
            loaded = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_PTX_VERSION, function.ptr)
        assert loaded == arch, f"the driver loaded {entry} as compiled for sm_{loaded}"
        return function

    cuda._load = load
    return load
