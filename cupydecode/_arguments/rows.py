"""The one reader of logits and of the arguments that go with their rows.

`sample`, `probabilities`, `score` and `cupydecode.distributed` all start by building a `Rows`,
which checks the values. A GPU call usually leaves the check of shapes and dtypes to the planning of
its launch, which saves time: a call that finds a plan has the same ones as a call that passed.
"""

import functools
import math
import reprlib
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import MAX_VOCAB
from .._params import Parameter, SamplingParams
from .._params.readers import Number, integer
from .._params.table import parameters_of
from .._runtime import Numbering, Place, Shape, View, view
from .._runtime.views import dtypes_of_kind, widen_bfloat16
from ..reference.logits import Row, allowed, as_float32
from .checks import on_same_device, to_device
from .masks import check_mask_width, read_mask

_U64_END = 2**64
_NUMBER_TYPES = {int, float, bool, type(None)}
_DTYPES = {int: dtypes_of_kind("iu"), float: dtypes_of_kind("iuf")}  # What an array may hold.


class HostRow(NamedTuple):
    """One row on the CPU, as the reference takes it."""

    at: tuple[int, ...]  # The row's index.
    logits: Row
    scores: Row  # The logits, with -inf where the mask bans a token.
    allowed: NDArray[np.bool_] | None
    parameters: dict[str, Any]


class Rows:
    """Logits `[..., V]`, with a mask and parameters for their rows.

    The logits may be shard number `shard` of `shards` equally wide parts of the vocabulary.

    Attributes
    ----------
    shape
        The leading axes of the logits, which count the rows.
    arrays
        The mask, and the parameters that are given as arrays, on the device of the logits.
    numbers
        Every parameter's value for all rows. For one that is in `arrays`, this is its default. A
        caller may add other numbers, or a struct's bytes, that its kernel has fields for.
    first, size
        The id of the logits' first column, and how many of their columns are in the vocabulary.
    first_stream
        What `streams` counts from. It is not 0 if these are the later rows of a batch.
    """

    TABLE: ClassVar = parameters_of(SamplingParams) | {
        "step": Parameter(0, Number(int, 0, _U64_END - 1))
    }
    shard, shards, first, first_stream = 0, 1, 0, 0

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
        self.logits = logits
        self.shape = logits.shape[:-1]
        self.vocab_size = self.size = size
        if shards > 1:
            self.shard, self.shards, self.first = shard, shards, min(shard * width, size)
            self.size = min(width, size - self.first)

        self.numbers = parameters
        self.arrays: dict[str, View] = {}
        if bitmask is not None:
            self.arrays["bitmask"] = on_same_device(logits, bitmask, "bitmask", read_mask)
        table, place = self.TABLE, logits.place
        library = place.on_gpu and type(logits.array)
        for name, value in parameters.items():
            parameter, kind = table[name], type(value)
            types, low, high = parameter.reader.plain
            if kind in types and low <= value <= high:
                continue  # This is the usual case, and it needs no conversion.
            # The values of an array on the GPU are not read here. The kernels check them.
            if kind is not library or (value := view(value, name)).place is not place:
                value = _read_from_elsewhere(value, name, parameter, place)
            if type(value) is View:
                self.arrays[name], value = value, parameter.default or 0
            parameters[name] = value

    def aligned(self) -> dict[str, View]:
        """Checks the dtypes and shapes of `arrays`, and returns them broadcast to the rows."""
        for array in self.arrays.values():
            if (
                array.name != "bitmask"
                and array.dtype not in _DTYPES[self.TABLE[array.name].reader.kind]
            ):
                raise _wrong_type(array.name, self.TABLE[array.name], f"an array of {array.dtype}")
        arrays = {name: _aligned(each, self.shape) for name, each in self.arrays.items()}
        if mask := arrays.get("bitmask"):
            check_mask_width(mask, self.vocab_size, self.logits.shape[-1] * self.shards)
        return arrays

    def inputs(self) -> dict[str, View]:
        """Every array that a kernel reads, other than the logits."""
        return self.arrays

    def streams(self) -> Numbering:
        """Numbers the rows that share a seed, so that each of them draws other random numbers."""
        seeds = self.arrays["seed"].shape if "seed" in self.arrays else ()
        shared = [1 if seeds[i : i + 1] == (n,) else n for i, n in enumerate(self.shape)]
        return Numbering(tuple(math.prod(shared[i + 1 :]) * (n > 1) for i, n in enumerate(shared)))

    def host_parameters(self) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        """Each row's index, and its parameters as Python numbers."""
        arrays = {name: each.values() for name, each in self.aligned().items() if name != "bitmask"}
        for at in np.ndindex(self.shape):
            yield at, self.numbers | {name: each[at].item() for name, each in arrays.items()}

    def on_host(self) -> Iterator[HostRow]:
        bitmask, whole = self.aligned().get("bitmask"), self.logits.numpy()
        masks = bitmask.numpy() if bitmask else None
        for at, parameters in self.host_parameters():
            row = whole[at][: self.size]
            scores = logits = as_float32(widen_bfloat16(row, self.logits.dtype))
            mask = None
            if masks is not None:
                mask = allowed(masks[at], self.first + self.size)[self.first :]
                scores = np.where(mask, logits, -np.inf)
            yield HostRow(at, logits, scores, mask, parameters)


def _aligned(array: View, shape: Shape) -> View:
    """`array` broadcast to rows of this shape, with axes matched from the left.

    A mask's last axis runs along a row. Extra axes of size 1, as in `[B, 1]`, are dropped.
    """
    count = len(array.shape) - (array.name == "bitmask")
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


def _read_from_elsewhere(value: Any, name: str, parameter: Parameter, place: Place) -> Any:
    """A number, or a View on `place`, for a value that is not an array of that GPU already."""
    if type(value) in _NUMBER_TYPES:
        return _read_number(value, name, parameter)
    array, kind = view(value, name), parameter.reader.kind
    if array.place.on_gpu:
        return to_device(place, array)
    if not array.shape:
        return _read_number(value, name, parameter)
    if array.dtype not in _DTYPES[kind]:
        if not isinstance(value, (list, tuple)):
            raise _wrong_type(name, parameter, reprlib.repr(value))
        # A list may hold None or whole floats, and NumPy also makes floats of a mix of small seeds
        # and seeds past 2^63.
        read = functools.partial(_read_number, name=name, parameter=parameter)
        array = view(np.vectorize(read, "Q" if kind is int else "d")(np.array(value, object)), name)
    if array.size:
        for end in ((values := array.values()).min(), values.max()):
            _read_number(end.item(), name, parameter)
    return to_device(place, array)


def _wrong_type(name: str, parameter: Parameter, given: str) -> TypeError:
    expected = "an integer" if parameter.reader.kind is int else "a number"
    return TypeError(f"{name} must be {expected} or an array of them, got {given}")


def _read_number(value: Any, name: str, parameter: Parameter) -> Any:
    number = parameter.reader(parameter.default if value is None else value, name)
    if isinstance(number, float):
        return number
    # The kernels take 64 bits. Only top_k may have more, and then it is off, as it is at 0.
    return number % _U64_END if abs(number) < _U64_END else 0
