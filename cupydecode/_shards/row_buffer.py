"""Several small arrays in one buffer, with a struct for each row, so one collective moves them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._runtime import Place, Shape, View, view

Fields = dict[str, tuple[str, Shape]]  # Each array's dtype, and its shape within a row.


class RowBuffer(NamedTuple):
    data: Any  # A contiguous uint8 array, whose last axis holds one row's struct.
    dtype: np.dtype[Any]  # The structured dtype of a row.

    @staticmethod
    def empty(place: Place, rows: Shape, fields: Fields) -> RowBuffer:
        dtype = np.dtype([(name, *field) for name, field in fields.items()], align=True)
        return RowBuffer(place.empty((*rows, dtype.itemsize), "uint8"), dtype)

    def at(self, index: int | slice) -> RowBuffer:
        return RowBuffer(self.data[index], self.dtype)

    def numpy(self) -> Any:
        """A host buffer as a structured array."""
        return view(self.data, "buffer").numpy().view(self.dtype)[..., 0]

    def views(self) -> dict[str, View]:
        """Each field, as an array to read or fill."""
        whole = view(self.data, "buffer")
        if not whole.place.on_gpu:
            structs = self.numpy()
            return {name: view(structs[name], name) for name in structs.dtype.names}
        views = {}
        for name, (kind, offset, *_) in (self.dtype.fields or {}).items():
            size = kind.base.itemsize
            axes = whole.shape[:-1] + kind.shape, whole.strides[:-1] + (size,) * kind.ndim
            start = whole.pointer + offset
            views[name] = View(name, self.data, whole.place, start, kind.base.name, size, *axes)
        return views

    def bytes_of(self, name: str) -> Any:
        fields: Any = self.dtype.fields
        kind, offset = fields[name]
        return self.data[..., offset : offset + kind.itemsize]
