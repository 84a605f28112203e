"""CuPy, and the calls of CUDA's driver that CuPy does not wrap."""

import ctypes
import functools
import sys
from typing import Any

INSTALL = "install cupydecode's cuda12 extra, or cuda13 if your other packages use CUDA 13"
_RELAXED_CAPTURE = 2

try:
    import cupy as cupy
except ImportError as error:
    raise ImportError(f"cupydecode needs CuPy to run on a GPU: {INSTALL}.") from error


def check(code: int) -> None:
    if code:
        raise cupy.cuda.driver.CUDADriverError(code)


@functools.cache
def driver() -> Any:
    """Its functions declare no argument types, so a handle must be passed as a `c_void_p`."""
    return ctypes.CDLL("nvcuda" if sys.platform == "win32" else "libcuda.so.1")


class relaxed_capture:
    """Lets this thread call cudaMalloc, which a strict graph capture forbids."""

    def __enter__(self) -> None:
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        check(driver().cuThreadExchangeStreamCaptureMode(self._mode))

    def __exit__(self, *error: object) -> None:
        check(driver().cuThreadExchangeStreamCaptureMode(self._mode))
