"""The arguments that `sample` and `probabilities` share: logits, a mask and per-row parameters."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import beside, integer, integers, mask_words, operand, real
from .._constants import MAX_VOCAB
from .._filters import Filters
from .._runtime import Grid, Packed, View, pack, row_batches, view
from .._scan import count_mask_words, pack_filters, scan_grid
from .._values import BOUNDS
from ..reference.logits import Row, allowed, as_float32

_REALS = {name for name, (low, _) in BOUNDS.items() if isinstance(low, float)}
# Where the kernels' `Batch` holds the address of each argument that is an array.
ADDRESSES = {"logits": "batch.logits", "bitmask": "batch.bitmask"} | {
    name: f"batch.{name}.rows" for name in Filters._fields
}


def parameter(logits: View, value: Any, name: str) -> Any:
    """A number, or a View on the device of `logits`. Host values are checked here."""
    low, high = BOUNDS[name]
    if type(value) in (int, type(low)) and low <= value <= high:
        return value
    is_real = name in _REALS
    if isinstance(value, numbers.Number):
        return _number(value, name)
    if isinstance(value, (list, tuple)) and not is_real:
        # Left to itself, NumPy turns a mix of small seeds and seeds past 2^63 into floats.
        wrap = np.vectorize(lambda n: _number(n, name) % 2**64, [np.uint64])
        value = wrap(np.array(value, object))
    array = view(value, name) if is_real else integers(value, name)
    if is_real and array.kind not in "iuf":
        raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}")
    if not array.place.on_gpu and array.size:
        values = array.values()
        ends = [_number(end.item(), name) for end in (values.min(), values.max())]
        if not array.shape:
            return ends[0]
    return beside(logits.place, array)


def _number(value: Any, name: str) -> Any:
    check: Any = real if name in _REALS else integer
    return check(value, name, *BOUNDS[name])


def read_batch(logits: View, bitmask: Any, filters: Sequence[Any]) -> dict[str, Any]:
    """The arguments by name, each a View, a number or None."""
    arguments: dict[str, Any] = {"logits": logits, "bitmask": None}
    if bitmask is not None:
        arguments["bitmask"] = operand(logits, bitmask, "bitmask", lambda v, _: mask_words(v))
    for name, value in zip(Filters._fields, filters, strict=True):
        arguments[name] = parameter(logits, value, name)
    return arguments


def aligned(array: View, shape: tuple[int, ...], own_axes: int = 0) -> View:
    """`array` broadcast to rows of this shape, matching axes from the left. Its last `own_axes`
    axes run along a row. Extra axes of size 1, as in `[B, 1]`, are dropped."""
    count = len(array.shape) - own_axes
    sizes = (*array.shape[:count], *[1] * len(shape))
    strides = (*array.strides[:count], *[0] * len(shape))
    fits = all(size in (1, wanted) for size, wanted in zip(sizes, shape, strict=False))
    if count < 0 or not fits or any(size != 1 for size in sizes[len(shape) :]):
        raise ValueError(
            f"{array.name} has shape {list(array.shape)}, which does not match the leading axes of "
            f"logits, {list(shape)}. Axes match from the left, and a size of 1 broadcasts"
        )
    return array.restrided(
        shape + array.shape[count:],
        tuple(0 if sizes[i] == 1 else strides[i] for i in range(len(shape)))
        + array.strides[count:],
    )


class Batch:
    """Arguments whose shapes have been checked, each lined up with the rows of the logits."""

    def __init__(self, arguments: Mapping[str, Any], vocab_size: int | None) -> None:
        self.logits: View = arguments["logits"]
        if not self.logits.shape or not self.logits.shape[-1]:
            raise ValueError(
                f"logits must have shape [..., V] with V at least 1, got {list(self.logits.shape)}"
            )
        self.shape, columns = self.logits.shape[:-1], self.logits.shape[-1]
        self.vocab_size = columns
        if vocab_size is not None:
            self.vocab_size = integer(vocab_size, "vocab_size", 1, columns)
        if self.vocab_size > MAX_VOCAB:
            raise ValueError(f"the vocabulary has {self.vocab_size} ids; the limit is {MAX_VOCAB}")
        mask = arguments["bitmask"]
        self.bitmask = mask and aligned(mask, self.shape, own_axes=1)
        self.parameters: dict[str, Any] = {
            name: aligned(value, self.shape) if isinstance(value, View) else value
            for name, value in arguments.items()
            if name in BOUNDS
        }

    def values(self, name: str) -> Any:
        """A host parameter for each row, as Python numbers."""
        given = self.parameters[name]
        values = given.values() if isinstance(given, View) else np.array(given)
        return np.broadcast_to(values.astype(object), self.shape)

    def rows(self) -> Iterator[tuple[tuple[int, ...], Row, Row, Filters]]:
        """For each host row: its index, its logits before and after the mask, and its filters."""
        logits, filters = self.logits.values(), [self.values(name) for name in Filters._fields]
        masks = self.bitmask.numpy() if self.bitmask else None
        for index in np.ndindex(self.shape):
            scores = raw = as_float32(logits[index][: self.vocab_size])
            if masks is not None:
                scores = np.where(allowed(masks[index], self.vocab_size), raw, -np.inf)
            yield index, raw, scores, Filters(*(values[index] for values in filters))

    def launches(self, others: Mapping[str, View | None]) -> Iterator[tuple[Grid, dict[str, Any]]]:
        """For each launch, its grid and these fields: `batch`, other parameters and `others`."""
        arrays = {k: v if isinstance(v, View) else None for k, v in self.parameters.items()}
        arrays |= {"logits": self.logits, "bitmask": self.bitmask, **others}
        uniform = not any(arrays[name] for name in Filters._fields)
        filters = Filters(*(self.parameters[name] for name in Filters._fields if uniform))
        for rows, shape, packed in row_batches(self.shape, list(arrays.values())):
            fields = dict(zip(arrays, packed, strict=True))
            for name, value in self.parameters.items():
                fields[name] = _pack_parameter(name, fields[name], value)
            grid = scan_grid(self.logits.place, rows, self.vocab_size)
            batch = pack(
                "Batch",
                shape=shape,
                vocab_size=self.vocab_size,
                blocks=grid.cluster,
                mask_words=count_mask_words(self.bitmask),
                uniform=uniform,
                filters=pack_filters(filters, self.vocab_size),
                **{name: fields.pop(name) for name in ADDRESSES},
            )
            yield grid, fields | {"batch": batch}


def _pack_parameter(name: str, rows: Packed, value: View | float) -> Packed:
    scalar = 0 if isinstance(value, View) else value
    if name in _REALS:
        return pack("Real", rows=rows, scalar=scalar)
    return pack("Integer", rows=rows, scalar=scalar % 2**64)
