"""One description of an array, whichever library owns it, and of the place where it lives."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .references import Opaque

Shape = tuple[int, ...]
T = TypeVar("T")


class Place(Opaque, abc.ABC):
    """Where arrays live: a library and a device, such as torch on cuda:0."""

    on_gpu: bool
    device: str  # Such as "cpu" or "cuda:0". One call may mix arrays only if this is equal.

    @abc.abstractmethod
    def empty(self, shape: Shape, dtype: str) -> Any:
        """A new contiguous array."""

    @abc.abstractmethod
    def address(self, array: Any) -> int:
        """The address of the array's first element."""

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

    def allocator(self) -> Callable[[Shape, str], Any]:
        """`empty`, or a quicker function that does the same until the current call returns."""
        return self.empty

    def new_array(self, shape: Shape, dtype: str, name: str) -> View:
        array = self.empty(shape, dtype)
        itemsize, strides = _dense(shape, dtype)  # Asking a tensor for these takes longer.
        return View(name, array, self, self.address(array), dtype, itemsize, shape, strides)

    def mark_modified(self, arrays: Sequence[Any]) -> None:
        """Tells this place's library that a kernel changes these arrays without its knowledge."""

    def mark_static(self, arrays: Sequence[Any]) -> None:
        """Tells this place's library that an object will keep changing these arrays in place."""

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Warms `work` up, and returns what replays it. Without graphs, that is `work` itself."""
        work()
        return work

    def capturing(self) -> bool:
        return False

    def refuse_capture(self, reason: str) -> None:
        if self.capturing():
            raise RuntimeError(f"{reason}, which is not possible during CUDA graph capture")


@dataclass(slots=True)
class View:
    """An argument's memory. Holding the view keeps that memory alive."""

    name: str  # The argument's name, for error messages.
    array: Any
    place: Place
    pointer: int
    dtype: str  # Spelled as in NumPy.
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        """NumPy's kind letter ("b", "i", "u", "f", "c"), with bfloat16 as "f"; otherwise "?"."""
        return _KINDS.get(self.dtype, "?")

    @property
    def contiguous(self) -> bool:
        expected = self.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size > 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True

    def at_zero(self) -> View:
        """An array of the same dtype, shape and strides, at address 0."""
        return View(
            self.name, None, self.place, 0, self.dtype, self.itemsize, self.shape, self.strides
        )

    def restrided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        """Other axes over the same memory, from the same first element."""
        return View(
            self.name,
            self.array,
            self.place,
            self.pointer,
            self.dtype,
            self.itemsize,
            shape,
            strides,
        )

    def overlaps(self, other: View) -> bool:
        """Whether two arrays on one device have a byte in common."""
        start, end = _extent(self.shape, self.strides, self.itemsize)
        other_start, other_end = _extent(other.shape, other.strides, other.itemsize)
        if not start - other_end < other.pointer - self.pointer < end - other_start:
            return False
        return bool(
            self.size and other.size and np.shares_memory(self._addresses(), other._addresses())
        )

    def same_elements(self, other: View) -> bool:
        """Whether two arrays on one device are the same memory, element for element."""
        if (self.pointer, self.itemsize, self.shape) != (
            other.pointer,
            other.itemsize,
            other.shape,
        ):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or mine == its for size, mine, its in axes)

    def overlaps_itself(self) -> bool:
        """Whether elements may share memory, as in a broadcast. A slice or transpose has none."""
        return _overlaps_itself(self.shape, self.strides, self.itemsize)

    def _addresses(self) -> NDArray[Any]:
        """A NumPy array at the same addresses, which must never be read."""
        interface = {
            "data": (self.pointer, True),
            "typestr": f"|V{self.itemsize}",
            "shape": self.shape,
            "strides": self.strides,
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    def numpy(self) -> NDArray[Any]:
        """A host array's own memory. NumPy has no bfloat16, so that comes as uint16 bits."""
        assert not self.place.on_gpu
        whole = self.place.download(self.array)
        if whole.shape == self.shape and whole.strides == self.strides:
            return whole
        return np.lib.stride_tricks.as_strided(whole, self.shape, self.strides)

    def values(self) -> NDArray[Any]:
        """The numbers on the host, with bfloat16 widened to float32. Waits for a GPU array."""
        held = self.place.download(self.array) if self.place.on_gpu else self.numpy()
        return widen_bfloat16(held, self.dtype).reshape(self.shape)


def widen_bfloat16(held: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Turns the uint16 bits of bfloat16 values into float32. Other dtypes stay as they are."""
    if dtype != "bfloat16":
        return held
    return np.asarray(held.astype(np.uint32) << 16).view(np.float32)


def round_to(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Rounds to the nearest values of a float dtype, with bfloat16 as uint16 bits."""
    with np.errstate(over="ignore"):
        if dtype != "bfloat16":
            return values.astype(dtype)
        bits = values.astype(np.float32).view(np.uint32)
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16)


@functools.lru_cache(maxsize=4096)
def _dense(shape: Shape, dtype: str) -> tuple[int, tuple[int, ...]]:
    """The item size and strides of a contiguous array."""
    itemsize = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    return itemsize, tuple([itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape))])


@functools.lru_cache(maxsize=4096)
def _extent(shape: Shape, strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and end, counted from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum([r for r in reaches if r < 0]), sum([r for r in reaches if r > 0], itemsize)


@functools.lru_cache(maxsize=4096)
def _overlaps_itself(shape: Shape, strides: tuple[int, ...], itemsize: int) -> bool:
    span = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += (size - 1) * stride
    return False


def dtypes_of_kind(kinds: str) -> frozenset[str]:
    return frozenset(dtype for dtype, kind in _KINDS.items() if kind in kinds)


_KINDS = {"bool": "b", "bfloat16": "f", "complex64": "c", "complex128": "c"} | {
    f"{family}{bits}": family[0]
    for family, widths in [("int", (8,)), ("uint", (8,)), ("float", ())]
    for bits in (*widths, 16, 32, 64)
}
