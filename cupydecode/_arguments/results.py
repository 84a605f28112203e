"""What `Sample` and `Score` share: arrays by name, with a status for each row."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .._constants import Status
from .._runtime import Shape, View, common_place, untraced, view
from .checks import out_array, require_no_overlap, require_no_partial_overlap
from .rows import Rows

Shapes = dict[str, Shape]  # The shape of each field that a call returns.
Arrays = dict[str, Any]  # The array to fill for each of those fields, or a View of it.

DTYPES = {
    "tokens": "int64",
    "status": "int32",
    "logprobs": "float32",
    "ranks": "int32",
    "entropy": "float32",
    "top_tokens": "int64",
    "top_logprobs": "float32",
    "softmax": "float32",  # Only the gradient of `score` uses this one.
}


class Result:
    status: Any
    _FAILURE: ClassVar[str]  # The start of the message of `raise_for_status`.
    _IF_BAD_PARAMETER: ClassVar[str]  # What that message advises for a bad parameter.
    _OPTIONAL: ClassVar[tuple[str, ...]]  # The fields that may be None in `out=`.
    _MAY_REPLACE_PARAMETERS: ClassVar[bool]  # Whether a row's result may overwrite its parameter.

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
                advice = self._IF_BAD_PARAMETER if code == Status.BAD_PARAMETER else ""
                faults.append(f"{code.name} in rows {shown}{more}{advice}")
        if faults:
            raise ValueError(f"{self._FAILURE}: {'; '.join(faults)}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe_arrays(**vars(self))})"


def result_arrays(kind: type[Result], rows: Rows, shapes: Shapes, out: Any = None) -> Arrays:
    """New arrays of these shapes, or Views of those of `out` once they have been checked."""
    if out is None:
        empty = rows.logits.place.allocator()
        return {name: empty(shape, DTYPES[name]) for name, shape in shapes.items()}
    if not isinstance(out, kind):
        example = f"{kind.__name__}({next(iter(kind.__annotations__))})"
        raise TypeError(
            f"out must be a {kind.__name__}, such as {example}, got {type(out).__name__}"
        )
    arrays: Arrays = {}
    for name, shape in shapes.items():
        if (given := getattr(out, name)) is not None:
            array = out_array(given, f"out.{name}", shape, DTYPES[name], or_column=True)
            common_place(rows.logits, array)
            require_no_overlap(array, rows.logits, *arrays.values())
            for key, read in rows.inputs().items():
                if array.overlaps(read):
                    if key == "bitmask" or not kind._MAY_REPLACE_PARAMETERS:
                        require_no_overlap(array, read)
                    require_no_partial_overlap(array, rows.aligned()[key])
            arrays[name] = array
        elif name not in kind._OPTIONAL:
            raise ValueError(f"out.{name} is None, but this call returns {name}")
    return arrays


def row_writer(arrays: Arrays) -> Callable[[tuple[int, ...], Any], None]:
    """`write(at, found)` fills a row of each host array, from the attribute that has its name."""
    targets = [(name, view(array, name).numpy()) for name, array in arrays.items()]

    def write(at: tuple[int, ...], found: Any) -> None:
        cells: Any = (*at, None)  # With the new axis, a single cell also takes a list of one value.
        for name, target in targets:
            target[cells] = getattr(found, name)

    return write


def describe_arrays(**arrays: Any) -> str:
    """The fields of a repr: the values of a small array, and the dtype and shape of a large one."""
    given = [view(array, name) for name, array in arrays.items() if array is not None]
    return ", ".join(f"{array.name}={_describe(array)}" for array in given)


def _describe(array: View) -> str:
    if array.size > 16 or array.place.capturing():
        return f"<{array.dtype} {list(array.shape)} on {array.place.device}>"
    values = array.values()
    return str((values.astype(float).round(4) if array.kind == "f" else values).tolist())
