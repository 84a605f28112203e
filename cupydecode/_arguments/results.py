"""What `Sample` and `Score` share: arrays by name, with a status for each row."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from .._constants import Status
from .._runtime import Shape, View, common_place, untraced, view
from .checks import writable

DTYPES = {
    "tokens": "int64",
    "status": "int32",
    "logprobs": "float32",
    "ranks": "int32",
    "entropy": "float32",
    "top_tokens": "int64",
    "top_logprobs": "float32",
}


class Result:
    status: Any
    _FAILURE: ClassVar[str]

    @untraced
    def raise_for_status(self) -> None:
        """Raise `ValueError`, naming the rows, if any has a bad status. Waits for the GPU."""
        if self.status is None:
            raise ValueError(
                f"this {type(self).__name__} has no status array, so its rows cannot be checked"
            )
        status = np.atleast_1d(view(self.status, "status").values())
        faults = []
        for code in list(Status)[1:]:
            if len(rows := np.argwhere(status == code)):
                shown = (rows[:10, 0] if status.ndim == 1 else rows[:10]).tolist()
                more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
                faults.append(f"{code.name} in rows {shown}{more}")
        if faults:
            raise ValueError(f"{self._FAILURE}: {'; '.join(faults)}")

    def __repr__(self) -> str:
        arrays = [view(array, name) for name, array in vars(self).items() if array is not None]
        fields = ", ".join(f"{array.name}={_describe(array)}" for array in arrays)
        return f"{type(self).__name__}({fields})"


def _describe(array: View) -> str:
    if array.size > 16 or array.place.capturing():
        return f"<{array.dtype} {list(array.shape)} on {array.place.device}>"
    values = array.values()
    return str((values.astype(float).round(4) if array.kind == "f" else values).tolist())


def target(logits: View, given: Any, name: str, shape: Shape) -> View:
    """The field `name` of an `out=`."""
    array = writable(given, f"out.{name}")
    common_place(logits, array)
    if array.dtype != DTYPES[name]:
        raise TypeError(f"out.{name} must be {DTYPES[name]}, got {array.dtype}")
    if array.shape == (*shape, 1):
        array = array.restrided(shape, array.strides[:-1])
    if array.shape != shape:
        raise ValueError(f"out.{name} must have shape {list(shape)}, got {list(array.shape)}")
    return array
