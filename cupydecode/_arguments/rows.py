"""The one reader of logits and of the arguments that go with their rows.

`sample`, `probabilities`, `score` and `cupydecode.distributed` all start by building a `Rows`.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import MAX_VOCAB
from .._params import Parameter, SamplingParams
from .._params.readers import Number, integer
from .._params.table import parameters_of
from .._runtime import Grid, Kernel, Numbering, Shape, View, launch_rows, view
from .._runtime.scan import count_mask_words, scan_grid
from .._runtime.views import widen_bfloat16
from ..reference.logits import Row, allowed, as_float32
from .checks import integers, on_same_device, to_device
from .masks import as_words, check_mask_width, read_mask

_U64_END = 2**64


class HostRow(NamedTuple):
    """One row on the CPU, as the reference takes it."""

    at: tuple[int, ...]  # The row's index.
    logits: Row
    scores: Row  # The logits, with -inf where the mask bans a token.
    allowed: NDArray[np.bool_] | None
    parameters: dict[str, Any]


class Rows:
    """Logits `[..., V]` with a mask and parameters, checked and lined up with their rows.

    The logits may be shard number `shard` of `shards` equally wide parts of the vocabulary.

    Attributes
    ----------
    shape
        The leading axes of the logits, which count the rows.
    parameters
        Each is a number for all rows, or a View of that shape on the device of the logits.
    first, size
        The id of the logits' first column, and how many of their columns are in the vocabulary.
    streams
        Numbers the rows that share a seed, so that each of them draws other random numbers.
    """

    TABLE: ClassVar = parameters_of(SamplingParams) | {
        "step": Parameter(0, Number(int, 0, _U64_END - 1))
    }
    _mask_words: View | None = None

    def __init__(
        self,
        logits: View,
        parameters: dict[str, Any],
        bitmask: Any = None,
        vocab_size: Any = None,
        shard: int = 0,
        shards: int = 1,
    ) -> None:
        if not logits.shape or not (width := logits.shape[-1]):
            raise ValueError(
                f"logits must have shape [..., V] with V at least 1, got {list(logits.shape)}"
            )
        columns = width * shards
        size = columns if vocab_size is None else integer(vocab_size, "vocab_size", 1, columns)
        if size > MAX_VOCAB:
            raise ValueError(f"the vocabulary has {size} ids; the limit is {MAX_VOCAB}")
        self.logits, self.vocab_size, self.parameters = logits, size, parameters
        self.shape = shape = logits.shape[:-1]
        self.shard, self.shards, self.first, self.size = shard, shards, 0, size
        if shards > 1:
            self.first = min(shard * width, size)
            self.size = min(width, size - self.first)

        self.bitmask = None
        if bitmask is not None:
            self.bitmask = aligned(on_same_device(logits, bitmask, "bitmask", read_mask), shape, 1)
            check_mask_width(self.bitmask, size, columns)

        table = self.TABLE
        seed_shape: Shape = ()
        for name, value in parameters.items():
            reader = table[name].reader
            is_plain = type(value) is reader.kind or type(value) is int
            if is_plain and reader.low <= value <= reader.high and 0 <= value < _U64_END:
                continue  # This is the usual case, and it needs no conversion.
            value = _read_parameter(logits, value, name, table[name])
            if type(value) is View:
                seed_shape = value.shape if name == "seed" else seed_shape
                value = aligned(value, shape)
            parameters[name] = value
        self.streams = _streams(shape, seed_shape)

    def arrays(self) -> list[View]:
        """The arguments that are arrays, other than the logits and the mask."""
        return [each for each in self.parameters.values() if type(each) is View]

    def scan_grid(self, rows: int) -> Grid:
        return scan_grid(self.logits.place, rows, self.size)

    def launch(
        self,
        kernel: Kernel,
        grid_for: Callable[[int], Grid],
        varying: dict[str, Any],
        constants: dict[str, Any],
    ) -> None:
        """`launch_rows`, with the fields for the logits and the mask added to those given."""
        logits = varying["logits"] = self.logits
        constants["vocab_size"], constants["mask_words"] = self.vocab_size, -1
        if self.bitmask:
            self._mask_words = self._mask_words or as_words(
                self.bitmask, logits.place, self.vocab_size
            )
            varying["bitmask"] = self._mask_words
            constants["mask_words"] = count_mask_words(self._mask_words)
        instance = "" if "" in kernel.entries else logits.dtype
        launch_rows(kernel, logits.place, instance, self.shape, grid_for, varying, constants)

    def host_parameters(self) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        """Each row's index, and its parameters as Python numbers."""
        arrays = {n: each.values() for n, each in self.parameters.items() if type(each) is View}
        for at in np.ndindex(self.shape):
            yield at, self.parameters | {name: each[at].item() for name, each in arrays.items()}

    def on_host(self) -> Iterator[HostRow]:
        masks, whole = self.bitmask.numpy() if self.bitmask else None, self.logits.numpy()
        for at, parameters in self.host_parameters():
            row = whole[at][: self.size]
            scores = logits = as_float32(widen_bfloat16(row, self.logits.dtype))
            mask = None
            if masks is not None:
                mask = allowed(masks[at], self.first + self.size)[self.first :]
                scores = np.where(mask, logits, -np.inf)
            yield HostRow(at, logits, scores, mask, parameters)


def aligned(array: View, shape: Shape, own_axes: int = 0) -> View:
    """`array` broadcast to rows of this shape, with axes matched from the left.

    Its last `own_axes` axes run along a row. Extra axes of size 1, as in `[B, 1]`, are dropped.
    """
    count = len(array.shape) - own_axes
    if count >= 0 and array.shape[:count] == shape:
        return array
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


def _read_parameter(logits: View, value: Any, name: str, parameter: Parameter) -> Any:
    """A number, or a View on the device of `logits`. The kernels check values that are on a GPU."""
    if type(value) is not type(logits.array) and isinstance(value, _NUMBER_OR_NONE):
        return _read_number(value, name, parameter)
    is_real = parameter.reader.kind is float
    array = view(value, name)
    if array.kind not in ("iuf" if is_real else "iu"):
        if isinstance(value, (list, tuple)):
            # The list may hold None or whole floats, and NumPy also makes floats of a mix of small
            # seeds and seeds past 2^63.
            read = functools.partial(_read_number, name=name, parameter=parameter)
            value = np.vectorize(read, "d" if is_real else "Q")(np.array(value, object))
        elif is_real:
            raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}")
        array = view(value, name) if is_real else integers(value, name)
    if not array.place.on_gpu and array.size:
        values = array.values()
        ends = [_read_number(end.item(), name, parameter) for end in (values.min(), values.max())]
        if not array.shape:
            return ends[0]
    return to_device(logits.place, array)


_NUMBER_OR_NONE = int, float, type(None), numbers.Number


def _read_number(value: Any, name: str, parameter: Parameter) -> Any:
    number = parameter.reader(parameter.default if value is None else value, name)
    if isinstance(number, float):
        return number
    # The kernels take 64 bits. Only top_k may have more, and then it is off, as it is at 0.
    return number % _U64_END if abs(number) < _U64_END else 0


@functools.lru_cache(maxsize=4096)
def _streams(shape: Shape, seed_shape: Shape) -> Numbering:
    shared = [1 if seed_shape[i : i + 1] == (size,) else size for i, size in enumerate(shape)]
    return Numbering(tuple(math.prod(shared[i + 1 :]) * (n > 1) for i, n in enumerate(shared)))
