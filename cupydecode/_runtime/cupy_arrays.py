"""CuPy arrays."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cuda import CudaGpu, cupy, current_device
from .places import NUMPY, Shape, dtype_name
from .views import View

_kept_for_graphs: list[Any] = []


class CupyGpu(CudaGpu):
    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def empty(self, shape: Shape, dtype: str) -> Any:
        if cupy.cuda.runtime.getDevice() == self.index:  # spares each call a context manager
            return cupy.ndarray(shape, dtype)
        with cupy.cuda.Device(self.index):
            return cupy.ndarray(shape, dtype)

    def full(self, shape: Shape, dtype: str, fill: float) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.full(shape, fill, dtype)

    def result(self, shape: Shape, dtype: str, name: str) -> View:
        array = self.empty(shape, dtype)
        # CuPy's pool knows nothing of graphs and would hand a dropped array's memory out again.
        if self.capturing():
            _kept_for_graphs.append(array)  # for good: nothing tells us when the graph dies
        return View(name, array, self, array.data.ptr, dtype, array.itemsize, shape, array.strides)

    def upload(self, values: NDArray[Any]) -> Any:
        with cupy.cuda.Device(self.index):
            # The copy is taken from pinned memory later, so the caller may reuse `values` now.
            return cupy.array(np.array(values, order="C"))

    def download(self, array: Any) -> NDArray[Any]:
        self.refuse_capture("reading an array waits for the GPU")
        with cupy.cuda.Device(self.index):
            return NUMPY.download(array.get())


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
