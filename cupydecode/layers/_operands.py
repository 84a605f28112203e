"""Read and check the arrays of a layer, and hand them to a kernel or to NumPy."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import integers, output, per_row, real, to_device
from .._constants import MAX_HEAD_FEATURES, MAX_LAYER_AXIS
from .._params.readers import FLOAT32_MAX
from .._runtime import (
    Grid,
    Kernel,
    Launch,
    Packed,
    Place,
    Shape,
    View,
    common_place,
    pack_array,
    view,
)
from .._runtime.views import round_to, widen_bfloat16

DTYPES = ("bfloat16", "float16", "float32")
PACK_BYTES = 16


def floats(value: Any, name: str, first: View | None = None, any_dtype: bool = False) -> View:
    """An array on the device of `first`, the call's first array, and usually of its dtype."""
    array, wanted = view(value, name), DTYPES if any_dtype or not first else (first.dtype,)
    if not hasattr(value, "shape") and array.kind in "iuf":  # A list has no dtype of its own.
        array = view(round_to(array.array, wanted[-1]), name)
        array = to_device(first.place, array) if first else array
        array = dataclasses.replace(array, dtype=wanted[-1])
    if array.dtype not in wanted:
        alike = f"{first.dtype}, as {first.name} is" if first and not any_dtype else ""
        expected = alike or "float32, float16 or bfloat16"
        raise TypeError(f"{name} must be {expected}, got {array.dtype}")
    if max(array.shape, default=0) > MAX_LAYER_AXIS:
        raise ValueError(
            f"each axis of {name} may have at most {MAX_LAYER_AXIS} elements, got "
            f"{list(array.shape)}"
        )
    common_place(first or array, array)
    return array


def optional(
    value: Any, name: str, first: View, shape: Shape, any_dtype: bool = False
) -> View | None:
    if value is None:
        return None
    return require_shape(floats(value, name, first, any_dtype), shape)


def require_shape(array: View, shape: tuple[int | str, ...]) -> View:
    """A letter in `shape` stands for any size."""
    sizes = zip(shape, array.shape, strict=False)
    if len(array.shape) != len(shape) or any(isinstance(a, int) and a != b for a, b in sizes):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{array.name} must have shape [{expected}], got {list(array.shape)}")
    return array


def require_features(*heads: View | None) -> None:
    for each in heads:
        if each and not 0 < each.shape[-1] <= MAX_HEAD_FEATURES:
            raise ValueError(
                f"a head of {each.name} must have 1 to {MAX_HEAD_FEATURES} features, got "
                f"{each.shape[-1]}"
            )


def broadcast(array: View, shape: Shape) -> View:
    """Repeats any axis of size 1, but for the last, up to `shape`."""
    sizes = zip(array.shape[:-1], shape, strict=False)
    require_shape(array, (*[1 if a == 1 else b for a, b in sizes], *shape[len(array.shape) - 1 :]))
    strides = [0 if a == 1 else step for a, step in zip(array.shape, array.strides, strict=True)]
    return array.restrided(shape, tuple(strides))


def read_lengths(lengths: Any, first: View) -> View:
    """`lengths` as `[B, 1]`, on the device of `first`."""
    array = require_shape(per_row(integers(lengths, "lengths")), first.shape[:1])
    return as_column(to_device(first.place, array))


def read_number(value: Any, name: str, low: float = -FLOAT32_MAX) -> float:
    return real(value, name, low, FLOAT32_MAX)


def as_column(array: View) -> View:
    return array.restrided((*array.shape, 1), (*array.strides, 0))


def result(out: Any, first: View, shape: Shape) -> View:
    if out is None:
        return first.place.new_array(shape, first.dtype, "out")
    return output(out, first, shape)


def is_aligned(*arrays: View | None) -> bool:
    """Says whether all rows are contiguous and made of whole, aligned packs of 16 bytes."""
    for each in filter(None, arrays):
        steps = [step for size, step in zip(each.shape, each.strides, strict=True) if size > 1]
        common = math.gcd(each.pointer, each.shape[-1] * each.itemsize, *steps[:-1])
        if common % PACK_BYTES or each.strides[-1] != each.itemsize:
            return False
    return True


def plan_launch(
    kernel: Kernel,
    place: Place,
    instance: str,
    grid: Grid,
    arrays: Mapping[str, View | Packed | None],
    numbers: Mapping[str, Any],
) -> Launch:
    """Plans a launch that leaves open the address of each of `arrays`, in their order.

    Both mappings go by the path of a field. An array that the kernel has no field for is skipped.
    """
    fields, paths = dict(numbers), []
    for path, array in arrays.items():
        is_used = array is not None and ("." in path or kernel.arguments.paths(path))
        paths.append(path := path if is_used else "")
        if path and isinstance(array, View) and kernel.arguments.locate(path)[1] == "Array":
            fields[path] = pack_array(array, array.strides[-2::-1], array.strides[-1])
        elif path:
            fields[path] = array
    return Launch(kernel, place, grid, instance, kernel.arguments.nest(fields), paths)


def whole_warps(threads: int) -> int:
    return min(max(-(-threads // 32), 1), 32) * 32


def on_host(array: View | None, index: Any = ...) -> Any:
    """The values of `array[index]` in float32, or None for no array."""
    return array and widen_bfloat16(array.numpy()[index], array.dtype).astype(
        np.float32, copy=False
    )


def write_on_host(out: View, values: NDArray[Any]) -> None:
    out.numpy()[...] = round_to(values, out.dtype)
