"""CuPy arrays."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from . import graphs
from .cuda import CudaGpu, current_device
from .driver import cupy, relaxed_capture
from .numpy_arrays import NUMPY, dtype_name
from .references import arrays_in
from .views import Shape, View

T = TypeVar("T")
_current_stream = cupy.cuda.get_current_stream


class CupyGpu(CudaGpu):
    def stream(self) -> int:
        stream: int = _current_stream(self.index).ptr
        return stream

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self.in_context(self._for_graph if self.capturing() else cupy.ndarray, shape, dtype)

    address: Any = operator.attrgetter("data.ptr")

    def full(self, shape: Shape, dtype: str, fill: float) -> Any:
        array = self.empty(shape, dtype)
        self.in_context(array.fill, fill)
        return array

    def allocator(self) -> Callable[[Shape, str], Any]:
        stream = _current_stream(self.index).ptr
        if self.is_current() and not (stream and cupy.cuda.runtime.streamIsCapturing(stream)):
            return cupy.ndarray  # type: ignore[no-any-return]
        return self.empty

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        self.refuse_capture("capture runs its work once")
        with _without_tensors():
            graph, result = self.in_context(lambda: self._warm_up_and_record(work))

        def replay() -> T:
            graph.launch()
            return result

        return replay

    def _warm_up_and_record(self, work: Callable[[], T]) -> tuple[graphs.Graph, T]:
        work()
        read = arrays_in(work, through_code=True)  # Its variables may be rebound later.
        stream, pool = self.new_stream(), cupy.cuda.MemoryPool()
        with stream, cupy.cuda.using_allocator(pool.malloc):
            graph, result = self.record(stream, work)
        graph.kept += work, read, pool, stream
        return graph, result

    def _for_graph(self, shape: Shape, dtype: str) -> Any:
        """A new array during capture, which CuPy's pool will not hand out while the graph lives."""
        # A stream-ordered allocator, such as `MemoryAsyncPool`, would record an allocation that
        # nothing frees, and a graph with one can be launched only once.
        pool = getattr(cupy.cuda.get_allocator(), "__self__", None)
        if not isinstance(pool, cupy.cuda.MemoryPool):
            pool = cupy.get_default_memory_pool()
        with relaxed_capture(), cupy.cuda.using_allocator(pool.malloc):
            array = cupy.ndarray(shape, dtype)
        graphs.kept_by(self.stream()).append(array)
        return array

    def _upload_through_pinned(self, values: NDArray[Any]) -> Any:
        # If the values were pinned already, CuPy would read them after this call has returned.
        return self.in_context(cupy.array, values.copy())

    def download(self, array: Any) -> NDArray[Any]:
        self.refuse_capture("reading an array waits for the GPU")
        return NUMPY.download(self.in_context(array.get))


def _without_tensors() -> Any:
    """A context that refuses CUDA tensors, whose kernels a CuPy capture would silently miss."""
    if not (sys.modules.get("torch") and sys.modules["torch"].cuda.is_initialized()):
        return contextlib.nullcontext()
    from .torch_arrays import NoCudaTensors

    return NoCudaTensors()


_place = functools.cache(CupyGpu)


def current_place() -> CupyGpu:
    return _place(current_device())


def view_cupy(array: Any, name: str) -> View:
    memory = array.data
    device = memory.device_id  # It is negative for an array that has no memory.
    place, dtype, itemsize = _describe(device if device >= 0 else current_device(), array.dtype)
    return View(name, array, place, memory.ptr, dtype, itemsize, array.shape, array.strides)


@functools.cache
def _describe(device: int, dtype: Any) -> tuple[CupyGpu, str, int]:
    return _place(device), dtype_name(dtype), dtype.itemsize
