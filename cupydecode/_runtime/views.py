"""One description of an array, whichever library owns it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from .places import Place

Form = tuple[str, "Place", str, int, tuple[int, ...], tuple[int, ...]]


@dataclass(slots=True)
class View:
    """An argument's memory. Holding the view keeps that memory alive."""

    name: str  # the argument's, for messages
    array: Any
    place: Place
    pointer: int
    dtype: str  # as NumPy spells it
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes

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

    @property
    def form(self) -> Form:
        """All but the memory: a key under which checks and launches can be remembered."""
        return self.name, self.place, self.dtype, self.itemsize, self.shape, self.strides

    @staticmethod
    def of_form(form: Form) -> View:
        """An array of that form at address 0."""
        name, place, dtype, itemsize, shape, strides = form
        return View(name, None, place, 0, dtype, itemsize, shape, strides)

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
        (start, end), (other_start, other_end) = self._extent(), other._extent()
        if start >= other_end or other_start >= end or not (self.size and other.size):
            return False
        return bool(np.shares_memory(self._addresses(), other._addresses()))

    def _extent(self) -> tuple[int, int]:
        start, end = self.pointer, self.pointer + self.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        return start, end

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
        if self.dtype == "bfloat16":
            held = np.asarray(held.astype(np.uint32) << 16).view(np.float32)
        return held.reshape(self.shape)


_KINDS = {"bool": "b", "bfloat16": "f", "complex64": "c", "complex128": "c"} | {
    f"{family}{bits}": family[0]
    for family, widths in [("int", (8,)), ("uint", (8,)), ("float", ())]
    for bits in (*widths, 16, 32, 64)
}
