"""Lets the host follow a GPU's progress without waiting for all that is queued."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .driver import cupy, relaxed_capture
from .views import View

_DEVICE_TO_HOST = 2


class CudaEvent:
    def __init__(self, stream: int) -> None:
        self._event = cupy.cuda.Event(disable_timing=True)
        cupy.cuda.runtime.eventRecord(self._event.ptr, stream)

    def is_done(self) -> bool:
        with relaxed_capture():  # Another thread may be capturing a graph.
            return bool(self._event.done)

    def wait(self) -> None:
        with relaxed_capture():
            self._event.synchronize()


class CudaSideStream:
    def __init__(self, stream: Any, in_context: Callable[..., Any]) -> None:
        self._stream, self._in_context = stream, in_context

    def read(self, array: View) -> NDArray[Any]:
        values = np.empty(array.shape, array.dtype)
        copy = values.ctypes.data, array.pointer, values.nbytes, _DEVICE_TO_HOST, self._stream.ptr
        with relaxed_capture():
            self._in_context(cupy.cuda.runtime.memcpyAsync, *copy)
            self._stream.synchronize()
        return values
