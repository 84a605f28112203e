"""CuPy arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from .cuda import CudaGpu, cupy, current_device, relaxed_capture
from .numpy_arrays import NUMPY, dtype_name
from .views import Shape, View

_kept_for_graphs: list[Any] = []


class CupyGpu(CudaGpu):
    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def empty(self, shape: Shape, dtype: str) -> Any:
        return self.inside(_outside_the_graph if self.capturing() else cupy.ndarray, shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def full(self, shape: Shape, dtype: str, fill: float) -> Any:
        array = self.empty(shape, dtype)
        self.inside(array.fill, fill)
        return array

    def results(self, forms: Iterable[tuple[Shape, str]]) -> list[Any]:
        if not self.capturing():
            return self.inside(list, itertools.starmap(cupy.ndarray, forms))
        # CuPy's pool knows nothing of graphs and would hand a dropped array's memory out again.
        arrays = super().results(forms)
        _kept_for_graphs.extend(arrays)  # for good: nothing tells us when the graph dies
        return arrays

    def _upload_through_pinned(self, values: NDArray[Any]) -> Any:
        # CuPy would read later from values that are themselves pinned.
        return self.inside(cupy.array, values.copy())

    def download(self, array: Any) -> NDArray[Any]:
        self.refuse_capture("reading an array waits for the GPU")
        return NUMPY.download(self.inside(array.get))


def _outside_the_graph(shape: Shape, dtype: str) -> Any:
    """A new array during capture. A stream-ordered allocator, such as `MemoryAsyncPool`, would
    record an allocation that nothing frees, and a graph with one can be launched only once."""
    with relaxed_capture(), cupy.cuda.using_allocator(cupy.get_default_memory_pool().malloc):
        return cupy.ndarray(shape, dtype)


_place = functools.cache(CupyGpu)


def current_place() -> CupyGpu:
    return _place(current_device())


def view_cupy(array: Any, name: str) -> View:
    memory, dtype = array.data, array.dtype
    place = _place(memory.device_id if memory.device_id >= 0 else current_device())
    return View(
        name,
        array,
        place,
        memory.ptr,
        dtype_name(dtype),
        dtype.itemsize,
        array.shape,
        array.strides,
    )
