"""The arguments that `sample` and `probabilities` share: logits, a mask and per-row parameters."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._arguments.checks import beside, integer, integers, operand, real
from .._arguments.masks import check_mask_width, read_mask
from .._constants import MAX_VOCAB
from .._params.filters import Filters, pack_filters
from .._params.numbers import BOUNDS
from .._runtime import Grid, Numbering, Packed, View, pack, row_batches, view
from .._runtime.scan import count_mask_words, scan_grid
from ..reference.logits import Row, allowed, as_float32

_REALS = {name for name, (low, _) in BOUNDS.items() if isinstance(low, float)}
FILTERS = Filters._fields
_IN_BATCH = ("logits", "bitmask", *FILTERS)  # the kernels' struct holds these


def parameter(logits: View, value: Any, name: str) -> Any:
    """A number, or a View on the device of `logits`. Host values are checked here."""
    low, high = BOUNDS[name]
    if type(value) in (int, type(low)) and 0 <= value <= high:
        return value
    if isinstance(value, (int, float, np.number)):
        return _number(value, name)
    array = view(value, name)
    if name in _REALS:
        if array.kind not in "iuf":
            if isinstance(value, numbers.Number):
                return _number(value, name)
            raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}")
    elif array.kind not in "iu":
        if isinstance(value, (list, tuple, numbers.Number)):
            # NumPy takes a mix of small seeds and seeds past 2^63 for floats.
            value = np.vectorize(lambda n: _number(n, name), [np.uint64])(np.array(value, object))
        array = integers(value, name)
    if not array.place.on_gpu and array.size:
        values = array.values()
        ends = [_number(end.item(), name) for end in (values.min(), values.max())]
        if not array.shape:
            return ends[0]
    return beside(logits.place, array)


def _number(value: Any, name: str) -> Any:
    if name in _REALS:
        return real(value, name, *BOUNDS[name])
    return integer(value, name, *BOUNDS[name]) % 2**64


def read_batch(logits: View, bitmask: Any, filters: Sequence[Any]) -> dict[str, Any]:
    """The arguments by name, each a View, a number or None."""
    arguments: dict[str, Any] = {"logits": logits, "bitmask": None}
    if bitmask is not None:
        arguments["bitmask"] = operand(logits, bitmask, "bitmask", read_mask)
    for name, value in zip(FILTERS, filters, strict=True):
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
        mask, seed = arguments["bitmask"], arguments.get("seed")
        self._seed_shape = seed.shape if isinstance(seed, View) else ()
        self.bitmask = mask and aligned(mask, self.shape, own_axes=1)
        if mask:
            check_mask_width(mask, self.vocab_size, columns)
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

    def streams(self) -> Numbering:
        """Counts the rows that share each seed."""
        own = self._seed_shape
        shared = [1 if own[i : i + 1] == (size,) else size for i, size in enumerate(self.shape)]
        return Numbering(tuple(math.prod(shared[i + 1 :]) * (n > 1) for i, n in enumerate(shared)))

    def path(self, name: str) -> str:
        """The field of the kernel's arguments that holds an argument's address or number."""
        path = f"batch.{name}" if name in _IN_BATCH else name
        if name not in self.parameters:
            return path
        return f"{path}.rows" if isinstance(self.parameters[name], View) else f"{path}.scalar"

    def rows(self) -> Iterator[tuple[tuple[int, ...], Row, Row, Filters]]:
        """For each host row: its index, its logits before and after the mask, and its filters."""
        logits, filters = self.logits.values(), [self.values(name) for name in FILTERS]
        masks = self.bitmask.numpy() if self.bitmask else None
        for index in np.ndindex(self.shape):
            scores = raw = as_float32(logits[index][: self.vocab_size])
            if masks is not None:
                scores = np.where(allowed(masks[index], self.vocab_size), raw, -np.inf)
            yield index, raw, scores, Filters(*(values[index] for values in filters))

    def launches(self, others: Mapping[str, View | None]) -> Iterator[tuple[Grid, dict[str, Any]]]:
        """For each launch, its grid and these fields: `batch`, other parameters and `others`."""
        arrays: dict[str, View | Numbering | None] = {
            name: value if isinstance(value, View) else None
            for name, value in self.parameters.items()
        }
        if "seed" in arrays:
            arrays["stream"] = self.streams()
        arrays |= {"logits": self.logits, "bitmask": self.bitmask, **others}
        uniform = not any(arrays[name] for name in FILTERS)
        filters = Filters(*(self.parameters[name] for name in FILTERS if uniform))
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
                **{name: fields.pop(name) for name in _IN_BATCH},
            )
            yield grid, fields | {"batch": batch}


def _pack_parameter(name: str, rows: Packed, value: View | float) -> Packed:
    scalar = 0 if isinstance(value, View) else value
    if name in _REALS:
        return pack("Real", rows=rows, scalar=scalar)
    return pack("Integer", rows=rows, scalar=scalar)
