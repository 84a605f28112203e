"""Argument checks that several calls share. Each message names the argument."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from .._params.readers import NOT_TEXT
from .._params.readers import integer as integer
from .._params.readers import real as real
from .._runtime import Place, View, common_place, view
from .._runtime.scan import LOGIT_TYPES


def integers(value: Any, name: str) -> View:
    """An array of any integer width."""
    array = view(value, name)
    if array.kind not in "iu":
        if array.size == 0 and not hasattr(value, "dtype"):  # NumPy takes [] for floats.
            return view(array.array.astype(np.int64), name)
        if array.dtype.startswith(("str", "bytes")):
            raise TypeError(f"{name} {NOT_TEXT}")
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    return array


def logit_array(value: Any) -> View:
    logits = view(value, "logits")
    if logits.dtype not in LOGIT_TYPES:
        raise TypeError(f"logits must be float32, float16 or bfloat16, got {logits.dtype}")
    return logits


def per_row(array: View) -> View:
    """A `[B]` or `[B, 1]` array as `[B]`."""
    if len(array.shape) == 1:
        return array
    if array.shape[1:] != (1,):
        raise ValueError(f"{array.name} must have shape [B] or [B, 1], got {list(array.shape)}")
    return array.restrided(array.shape[:1], array.strides[:1])


def writable(value: Any, name: str) -> View:
    """An array that a call writes in place. From here on, autograd counts it as changed."""
    array = view(value, name)
    if array.array is not value:
        raise TypeError(
            f"{name} is written in place: expected an array, got {type(value).__name__}"
        )
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        raise ValueError(f"{name} is written in place, but it is read-only")
    if array.overlaps_itself():
        raise ValueError(f"{name} is written in place, but it is a broadcast or overlapping view")
    array.place.mark_modified((value,))
    return array


def to_device(place: Place, parameter: View) -> View:
    """A small parameter on `place`'s device, copied there if it came from the host."""
    if parameter.place.device == place.device:
        return parameter
    if parameter.place.on_gpu:
        raise ValueError(
            f"{parameter.name} is on {parameter.place.device} but the data is on {place.device}; "
            "move them to one device"
        )
    place.refuse_capture(f"{parameter.name} is a host array and must be copied to the GPU")
    return view(place.upload(parameter.values()), parameter.name)


def on_same_device(
    data: View, value: Any, name: str, read: Callable[[Any, str], View] = view
) -> View:
    """An array that is on the device of `data` already, or a list, which is copied there."""
    array = read(value, name)
    if array.place is data.place:
        return array
    if not hasattr(value, "shape"):
        return to_device(data.place, array)
    common_place(data, array)
    return array


def first_rows(state: View, batch: View) -> View:
    """The rows of a state array that belong to the batch. It may have more."""
    rows = batch.shape[0]
    if state.shape[0] == rows:
        return state
    if state.shape[0] < rows:
        raise ValueError(
            f"{state.name} must have at least the {rows} rows of {batch.name}, got {state.shape[0]}"
        )
    return dataclasses.replace(state, array=state.array[:rows], shape=(rows, *state.shape[1:]))


def out_array(out: Any, name: str, shape: tuple[int, ...], dtype: str, or_column: bool) -> View:
    """An array that the caller passed to be filled. `or_column` allows one more axis, of size 1."""
    array = writable(out, name)
    if array.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {array.dtype}")
    if or_column and array.shape == (*shape, 1):
        array = array.restrided(shape, array.strides[:-1])
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(array.shape)}")
    return array


def output(out: Any, source: View, shape: tuple[int, ...]) -> View:
    """`out`, or else a new array, with this shape and the dtype and device of `source`."""
    if out is None:
        return view(source.place.empty(shape, source.dtype), "out")
    common_place(source, array := out_array(out, "out", shape, source.dtype, or_column=False))
    return array


def require_no_overlap(written: View, *others: View | None) -> None:
    """Refuse arguments that a kernel could overwrite before it has read them, or write twice."""
    for array in others:
        if array is not None and written.overlaps(array):
            raise ValueError(f"{written.name} shares memory with {array.name}; copy one of them")


def require_no_partial_overlap(written: View, *read: View | None) -> None:
    """As `require_no_overlap`, for a kernel that reads each element before it overwrites it."""
    for array in read:
        if array is not None and written.overlaps(array) and not written.same_elements(array):
            require_no_overlap(written, array)
