"""A real GPU: compile through cupy.RawModule, launch through the driver."""

from __future__ import annotations

import abc
import ctypes
import functools
import struct
import sys
from typing import Any

from .kernel import Grid, Kernel
from .places import Gpu

_INSTALL = "install cupydecode's cuda12 extra, or cuda13 if your other packages use CUDA 13"

try:
    import cupy as cupy
except ImportError as error:
    raise ImportError(f"cupydecode needs CuPy to run on a GPU: {_INSTALL}.") from error

# CUlaunchConfig, and two CUlaunchAttributes for cards that have clusters. The first is programmatic
# stream serialisation (`await_earlier_kernels` in the kernels); the second, the cluster.
_CONFIG = struct.Struct("7IPPI4x")
_ATTRIBUTES = {
    size: ctypes.create_string_buffer(struct.pack("QI60xQ3I52x", 6, 1, 4, size, 1, 1))
    for size in (1, 2, 4, 8)
}


class CudaGpu(Gpu):
    """What CuPy's and torch's view of a device have in common."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = f"cuda:{index}"
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.multiprocessors = properties["multiProcessorCount"]
        self.has_clusters = properties["major"] >= 9

    @abc.abstractmethod
    def stream(self) -> int:
        """The handle of the library's current stream on this device."""

    def capturing(self) -> bool:
        return bool(cupy.cuda.runtime.streamIsCapturing(self.stream()))

    def run(self, kernel: Kernel, entry: str, grid: Grid, args: bytes) -> None:
        blocks, threads, cluster, shared = grid
        # RawKernel's own launch cannot choose a cluster size, and a size fixed in the source
        # would need a compilation for each batch size.
        attributes = ctypes.addressof(_ATTRIBUTES[cluster]), self.has_clusters + (cluster > 1)
        config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared, self.stream(), *attributes)
        runtime = cupy.cuda.runtime
        previous = runtime.getDevice()
        runtime.setDevice(self.index)  # also gives a new thread its context
        try:
            function = _load(kernel, entry, self.index)
            code = _launcher()(config, function.ptr, ctypes.c_char_p(args), None)
        finally:
            if previous != self.index:
                runtime.setDevice(previous)
        if code:
            raise cupy.cuda.driver.CUDADriverError(code)


def current_device() -> int:
    try:
        return int(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CuPy found no usable GPU ({error}): install or update the NVIDIA driver."
        ) from error


@functools.cache
def _load(kernel: Kernel, entry: str, device: int) -> Any:
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"cupydecode needs NVRTC to compile its kernels: {_INSTALL}.") from error
    module = cupy.RawModule(
        code=kernel.source(), options=kernel.options(), name_expressions=[entry]
    )
    return module.get_function(entry).kernel


@functools.cache
def _launcher() -> Any:
    launch = ctypes.CDLL("nvcuda" if sys.platform == "win32" else "libcuda.so.1").cuLaunchKernelEx
    pointer = ctypes.c_void_p
    launch.argtypes = [ctypes.c_char_p, pointer, ctypes.POINTER(ctypes.c_char_p), pointer]
    return launch
