"""Where arrays live: a library and a device, and how to make, move and view arrays there."""

from __future__ import annotations

import abc
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .views import View

if TYPE_CHECKING:
    from .kernel import Grid, Kernel

Shape = tuple[int, ...]


class Place(abc.ABC):
    on_gpu: bool
    device: str  # "cpu" or "cuda:0": equal for arrays that one call may mix

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Any:
        """A new contiguous array."""

    @abc.abstractmethod
    def upload(self, values: NDArray[Any]) -> Any:
        """`values` as an array of this place, without waiting. On the host it shares memory."""

    @abc.abstractmethod
    def download(self, array: Any) -> NDArray[Any]:
        """`array` in NumPy, with bfloat16 as uint16 bits. On the host it shares memory."""

    def full(self, shape: Shape, dtype: str, fill: float) -> Any:
        array = self.empty(shape, dtype)
        array[...] = fill
        return array

    def zeros(self, shape: Shape, dtype: str) -> Any:
        return self.full(shape, dtype, 0)

    def result(self, shape: Shape, dtype: str, name: str) -> View:
        """A new small array, which a captured graph may go on writing after the caller drops it."""
        return view(self.empty(shape, dtype), name)

    def capturing(self) -> bool:
        return False

    def refuse_capture(self, reason: str) -> None:
        if self.capturing():
            raise RuntimeError(f"{reason}, which is not possible during CUDA graph capture")


class Host(Place):
    """NumPy's memory. Calls on it run `cupydecode.reference`."""

    on_gpu = False
    device = "cpu"

    def empty(self, shape: Shape, dtype: str) -> Any:
        return np.empty(shape, dtype)

    def upload(self, values: NDArray[Any]) -> Any:
        return values

    def download(self, array: Any) -> NDArray[Any]:
        return np.asarray(array.view(np.uint16) if dtype_name(array.dtype) == "bfloat16" else array)


class Gpu(Place):
    """A device that runs kernels."""

    on_gpu = True
    multiprocessors: int
    has_clusters: bool

    @abc.abstractmethod
    def run(self, kernel: Kernel, entry: str, grid: Grid, args: bytes) -> None:
        """Queue `entry`, an instantiation of `kernel`, on the current stream."""


NUMPY = Host()


@functools.cache
def dtype_name(dtype: Any) -> str:
    """NumPy builds `dtype.name` anew each time, which takes longer than a launch."""
    return str(dtype.name)


def view(value: Any, name: str) -> View:
    """View an array of any supported library, or a list or number as a NumPy array."""
    return _viewer(value.__class__)(value, name)


@functools.cache
def _viewer(kind: type) -> Callable[[Any, str], View]:
    # Whoever holds a library's array has imported that library.
    if sys.modules.get("cupy") and issubclass(kind, sys.modules["cupy"].ndarray):
        from .cupy_arrays import view_cupy

        return view_cupy
    if sys.modules.get("torch") and issubclass(kind, sys.modules["torch"].Tensor):
        from .torch_arrays import view_torch

        return view_torch
    return view_numpy


def view_numpy(value: Any, name: str) -> View:
    place: Place = getattr(value, "_cupydecode_place", NUMPY)  # set by the kernel emulator's arrays
    if not isinstance(value, np.ndarray):
        value = _as_numpy(value, name)
    if not value.dtype.isnative:
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to native byte order")
    dtype = dtype_name(value.dtype)
    return View(
        name, value, place, value.ctypes.data, dtype, value.itemsize, value.shape, value.strides
    )


def _as_numpy(value: Any, name: str) -> NDArray[Any]:
    dlpack_cpu = 1
    if hasattr(value, "__dlpack_device__"):
        foreign = value.__dlpack_device__()[0] != dlpack_cpu
    else:
        foreign = hasattr(value, "__cuda_array_interface__")
    if foreign:
        raise TypeError(
            f"{name} is a GPU array of type {type(value).__name__}; expected CuPy or torch. "
            "cupy.from_dlpack converts it without a copy"
        )
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be read as an array: {error}") from error


def common_place(first: View, *others: View | None) -> Place:
    """The place of `first`, which gives a call its stream and its results' library."""
    for other in others:
        if other is not None and other.place.device != first.place.device:
            raise ValueError(
                f"{first.name} is on {first.place.device} but {other.name} is on "
                f"{other.place.device}; move them to one device"
            )
    return first.place


def place_like(like: Any) -> Place:
    """The place that a stateful object's `like=` asks for: by default, CuPy's current device."""
    if like is not None:
        if not isinstance(getattr(like, "shape", None), tuple):  # `cupy.shape` is a function
            raise TypeError(f"like must be a CuPy, torch or NumPy array, got {type(like).__name__}")
        return view(like, "like").place
    try:
        from .cupy_arrays import current_place

        return current_place()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"{error} To run on the CPU, pass like=numpy.empty(0).") from error
