"""Several small arrays in one buffer, a record for each row, so that one collective moves them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._runtime import Place, Shape, View, view

Fields = dict[str, tuple[str, Shape]]  # each one's dtype, and its shape within a row


class Records(NamedTuple):
    buffer: Any  # contiguous uint8 [..., bytes a record]
    dtype: np.dtype[Any]

    @staticmethod
    def empty(place: Place, rows: Shape, fields: Fields) -> Records:
        dtype = np.dtype([(name, *field) for name, field in fields.items()], align=True)
        return Records(place.result((*rows, dtype.itemsize), "uint8", "records").array, dtype)

    def at(self, index: int | slice) -> Records:
        return Records(self.buffer[index], self.dtype)

    def numpy(self) -> Any:
        """Host records as a structured array."""
        return view(self.buffer, "records").numpy().view(self.dtype)[..., 0]

    def views(self) -> dict[str, View | None]:
        """Each field, as an array to read or fill."""
        whole = view(self.buffer, "records")
        if not whole.place.on_gpu:
            records = self.numpy()
            return {name: view(records[name], name) for name in records.dtype.names}
        views: dict[str, View | None] = {}
        for name, (kind, offset, *_) in (self.dtype.fields or {}).items():
            size = kind.base.itemsize
            axes = whole.shape[:-1] + kind.shape, whole.strides[:-1] + (size,) * kind.ndim
            start = whole.pointer + offset
            views[name] = View(name, self.buffer, whole.place, start, kind.base.name, size, *axes)
        return views

    def bytes_of(self, name: str) -> Any:
        fields: Any = self.dtype.fields
        kind, offset = fields[name]
        return self.buffer[..., offset : offset + kind.itemsize]
