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
        self._is_done = False

    def is_done(self) -> bool:
        if not self._is_done:
            with relaxed_capture():  # Another thread may be capturing a graph.
                self._is_done = self._event.done
        return self._is_done

    def wait(self) -> None:
        if not self._is_done:
            with relaxed_capture():
                self._event.synchronize()
            self._is_done = True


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
