"""CuPy, and the calls of CUDA's driver that CuPy does not wrap."""

import ctypes
import functools
import sys
from typing import Any

INSTALL = "install cupydecode's cuda12 extra, or cuda13 if your other packages use CUDA 13"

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
