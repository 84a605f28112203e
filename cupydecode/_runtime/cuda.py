"""A real GPU: compile through cupy.RawModule, launch through the driver."""

import abc
import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import graphs
from .driver import INSTALL, check, cupy, driver, relaxed_capture
from .events import CudaEvent, CudaSideStream
from .kernel import ClusterRefused, Gpu, Grid, Instance, Kernel
from .numpy_arrays import dtype_name
from .references import CAPTURED
from .toolchain import check_card, check_driver

T = TypeVar("T")

# CUlaunchConfig, and two CUlaunchAttributes for cards that have clusters. The first is programmatic
# stream serialisation (`await_earlier_kernels` in the kernels); the second, the cluster.
_CONFIG = struct.Struct("7IPPI4x")
_ATTRIBUTES = {
    size: ctypes.create_string_buffer(struct.pack("QI60xQ3I52x", 6, 1, 4, size, 1, 1))
    for size in (1, 2, 4, 8)
}
# The sampler takes longer on one of these than all the layers take on the other three.
_COMPILING_THREADS = 4
_INVALID_CLUSTER_SIZE = 912
_HOST_TO_DEVICE = 1
_MOST_ASYNC_BYTES = 2**16  # Up to this size, CUDA copies from pageable memory without waiting.

_LOADING: dict[tuple[str, int], threading.Lock] = {}
_current_context = cupy.cuda.driver.ctxGetCurrent


class CudaGpu(Gpu):
    """What CuPy's and torch's view of a device have in common.

    Nothing here sets the current device. That would replace the caller's context, which may be a
    green one, and setting it back would make a context on a device that the caller does not use.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.device = f"cuda:{index}"
        properties = _supported_properties(index)
        self.multiprocessors = properties["multiProcessorCount"]
        self.has_clusters = properties["major"] >= 9
        primary = ctypes.c_void_p()
        check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(primary), index))
        self._primary = primary.value or 0
        self._launch_kernel = driver().cuLaunchKernelEx
        self._refused_clusters: set[tuple[int, int]] = set()  # Pairs of a context and a size.

    @abc.abstractmethod
    def stream(self) -> int:
        """The handle of the library's current stream on this device."""

    def is_current(self) -> bool:
        """Whether this device's primary context is the current one."""
        return bool(_current_context() == self._primary)

    def in_context(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` in a context of this device. A caller who has a context keeps it."""
        current = _current_context()
        if current == self._primary:
            return function(*args)
        if not current and current_device() == self.index:
            # CuPy would now make this one current, and from then on take it for granted.
            check(driver().cuCtxSetCurrent(ctypes.c_void_p(self._primary)))
            return function(*args)
        if not current or cupy.cuda.driver.ctxGetDevice() != self.index:
            current = self._primary
        with _pushed(current):  # CuPy would replace even the caller's own with the primary context.
            return function(*args)

    def capturing(self) -> bool:
        stream = self.stream()  # 0 is the default stream, which cannot be captured.
        return bool(stream and self.in_context(cupy.cuda.runtime.streamIsCapturing, stream))

    def new_stream(self) -> Any:
        """A CuPy stream that nothing else uses, and that the default stream does not order."""
        return self.in_context(functools.partial(cupy.cuda.Stream, non_blocking=True))

    def record(self, stream: Any, work: Callable[[], T]) -> tuple[graphs.Graph, T]:
        """A graph of what `work` queues on `stream`, which is current, and what `work` returns."""
        return self.in_context(graphs.record, self, stream, work)

    def upload(self, values: NDArray[Any]) -> Any:
        values = np.asarray(values, order="C")
        if values.nbytes > _MOST_ASYNC_BYTES:
            return self._upload_through_pinned(values)
        array = self.empty(values.shape, dtype_name(values.dtype))
        copy = self.address(array), values.ctypes.data, values.nbytes, _HOST_TO_DEVICE
        self.in_context(cupy.cuda.runtime.memcpyAsync, *copy, self.stream())
        return array

    @abc.abstractmethod
    def _upload_through_pinned(self, values: NDArray[Any]) -> Any:
        """Uploads large contiguous values without waiting. The caller may reuse them at once."""

    def pinned(self, count: int) -> NDArray[np.int32]:
        memory = self.in_context(cupy.cuda.alloc_pinned_memory, 4 * count)
        return np.frombuffer(memory, np.int32, count)

    def event(self) -> CudaEvent:
        return self.in_context(CudaEvent, self.stream())

    def side_stream(self) -> CudaSideStream:
        return CudaSideStream(self.new_stream(), self.in_context)

    def run(self, kernel: Kernel, entry: str, grid: Grid, args: bytes) -> None:
        if _current_context() == self._primary:  # This usual case saves the time of a call.
            self._launch(kernel, entry, grid, args)
        else:
            self.in_context(self._launch, kernel, entry, grid, args)

    def precompile(self, kernels: Sequence[Instance]) -> None:
        def load(kernel: Kernel, instance: str) -> None:
            with relaxed_capture():  # Another thread may be capturing a graph.
                _load_once(kernel, kernel.entries[instance], self._primary)

        # An error is dropped here, since the kernel's first launch raises it again.
        threads = ThreadPoolExecutor(_COMPILING_THREADS, "cupydecode-nvrtc")
        with contextlib.suppress(RuntimeError):  # No thread starts after the main one has ended.
            for each in kernels:
                threads.submit(load, *each)
        threads.shutdown(wait=False)

    def _launch(self, kernel: Kernel, entry: str, grid: Grid, args: bytes) -> None:
        stream, refused = self.stream(), self._refused_clusters
        if refused and (cupy.cuda.driver.streamGetCtx(stream), grid.cluster) in refused:
            raise ClusterRefused
        # RawKernel's own launch cannot choose a cluster size, and a size fixed in the source
        # would need a compilation for each batch size.
        config, handle = _launch_config(self, kernel, entry, grid, stream)
        if code := self._launch_kernel(config, handle, ctypes.byref(ctypes.c_char_p(args)), None):
            if code == _INVALID_CLUSTER_SIZE and grid.cluster > 1:
                refused.add((cupy.cuda.driver.streamGetCtx(stream), grid.cluster))
                raise ClusterRefused
            check(code)
        if stream and cupy.cuda.runtime.streamIsCapturing(stream):
            CAPTURED[threading.get_ident()] = graphs.kept_by(stream)


@functools.lru_cache(maxsize=4096)
def _launch_config(gpu: CudaGpu, kernel: Kernel, entry: str, grid: Grid, stream: int) -> Any:
    """The first two arguments of cuLaunchKernelEx."""
    blocks, threads, cluster, shared = grid
    attributes = ctypes.addressof(_ATTRIBUTES[cluster]), gpu.has_clusters + (cluster > 1)
    config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared, stream, *attributes)
    return config, ctypes.c_void_p(_load_once(kernel, entry, gpu._primary).ptr)


def current_device() -> int:
    try:
        return int(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        _raise_no_usable_gpu(error)


def _supported_properties(index: int) -> dict[str, Any]:
    """The device's properties. Raises if the driver, the card or NVRTC cannot run the kernels."""
    try:
        properties: dict[str, Any] = cupy.cuda.runtime.getDeviceProperties(index)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        _raise_no_usable_gpu(error)
    try:
        version, archs = cupy.cuda.nvrtc.getVersion(), cupy.cuda.nvrtc.getSupportedArchs()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"cupydecode needs NVRTC to compile its kernels: {INSTALL}.") from error
    check_driver(cupy.cuda.runtime.driverGetVersion(), 1000 * version[0])
    arch = 10 * properties["major"] + properties["minor"]
    check_card(properties["name"].decode(), arch, version, archs)
    return properties


def _raise_no_usable_gpu(error: Exception) -> NoReturn:
    check_driver(cupy.cuda.runtime.driverGetVersion(), cupy.cuda.driver.get_build_version())
    raise RuntimeError(
        f"CuPy found no usable GPU ({error}): install or update the NVIDIA driver."
    ) from error


@contextlib.contextmanager
def _pushed(context: int) -> Iterator[None]:
    check(driver().cuCtxPushCurrent_v2(ctypes.c_void_p(context)))
    try:
        yield
    finally:
        check(driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())))


def _load_once(kernel: Kernel, entry: str, primary_context: int) -> Any:
    """Waits for any thread that is already compiling this entry."""
    with _LOADING.setdefault((entry, primary_context), threading.Lock()):
        return _load(kernel, entry, primary_context)


@functools.cache
def _load(kernel: Kernel, entry: str, primary_context: int) -> Any:
    """Loads into the primary context, which outlives green contexts. They can launch it too."""
    with _pushed(primary_context):
        module = cupy.RawModule(
            code=kernel.source(), options=kernel.options(), name_expressions=[entry]
        )
        return module.get_function(entry).kernel
