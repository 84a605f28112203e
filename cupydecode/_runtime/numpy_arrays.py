"""NumPy arrays, and whatever NumPy can read as one."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .views import Place, Shape, View

_DLPACK_CPU = 1


class Host(Place):
    """NumPy's memory. Calls on it run `cupydecode.reference`."""

    on_gpu = False
    device = "cpu"

    def empty(self, shape: Shape, dtype: str) -> Any:
        return np.empty(shape, dtype)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def upload(self, values: NDArray[Any]) -> Any:
        return values

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.view(np.uint16) if dtype_name(array.dtype) == "bfloat16" else array)


NUMPY = Host()


@functools.cache
def dtype_name(dtype: Any) -> str:
    """NumPy builds `dtype.name` anew each time, which takes longer than a launch."""
    return str(dtype.name)


def view_numpy(value: Any, name: str) -> View:
    if not isinstance(value, np.ndarray):
        value = _as_numpy(value, name)
    if not value.dtype.isnative:
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to native byte order")
    dtype = dtype_name(value.dtype)
    return View(
        name, value, NUMPY, value.ctypes.data, dtype, value.itemsize, value.shape, value.strides
    )


def _as_numpy(value: Any, name: str) -> NDArray[Any]:
    # Both steps run another library's code, which may raise anything.
    try:
        if not _is_on_gpu(value):
            return np.asarray(value)
    except MemoryError:
        raise
    except Exception as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(
            f"{name} ({type(value).__name__}) cannot be read as an array: {error}"
        ) from error
    raise TypeError(
        f"{name} is a GPU array of type {type(value).__name__}; expected CuPy or torch. "
        "cupy.from_dlpack converts it without a copy"
    )


def _is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return bool(value.__dlpack_device__()[0] != _DLPACK_CPU)
    return hasattr(value, "__cuda_array_interface__")
