"""The rows that a scoring kernel is given: logits, a mask, a temperature and some ids for each."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import beside, integer, integers, operand, real
from .._arguments.masks import as_words, check_mask_width, read_mask
from .._constants import MAX_TEMPERATURE, MAX_VOCAB
from .._runtime import Grid, Kernel, Shape, View, launch_rows, view
from .._runtime.scan import count_mask_words, scan_grid
from .._sample.batch import aligned
from ..reference.logits import Ids, Row, allowed, as_float32

_COLDEST = float(np.finfo(np.float32).tiny)
_LOG2_E = float(np.float32(np.log2(np.e)))


class HostRow(NamedTuple):
    at: tuple[int, ...]
    scores: Row  # after the mask
    allowed: NDArray[np.bool_] | None
    temperature: float
    ids: Ids  # in the whole vocabulary


@dataclass(slots=True)
class Rows:
    """Checked arguments. The logits are the columns of the vocabulary from `first` on."""

    logits: View
    tokens: View | None
    temperature: View | float
    bitmask: View | None
    vocab_size: int
    first: int = 0
    _words: View | None = None  # the mask as the kernels read it, from the first launch on

    @staticmethod
    def read(
        logits: View,
        tokens: Any,
        temperature: Any,
        bitmask: Any,
        vocab_size: int | None,
        shard: int = 0,
        shards: int = 1,
    ) -> Rows:
        if not logits.shape or not logits.shape[-1]:
            raise ValueError(
                f"logits must have shape [..., V] with V at least 1, got {list(logits.shape)}"
            )
        shape, columns = logits.shape[:-1], logits.shape[-1] * shards
        size = columns if vocab_size is None else integer(vocab_size, "vocab_size", 1, columns)
        if size > MAX_VOCAB:
            raise ValueError(f"the vocabulary has {size} ids; the limit is {MAX_VOCAB}")
        if tokens is not None:
            tokens = operand(logits, tokens, "tokens", lambda v, _: _tokens(v, shape, size))
        if bitmask is not None:
            bitmask = aligned(operand(logits, bitmask, "bitmask", read_mask), shape, own_axes=1)
            check_mask_width(bitmask, size, columns)
        first = min(shard * logits.shape[-1], size)
        return Rows(logits, tokens, _temperature(logits, temperature), bitmask, size, first)

    @property
    def shape(self) -> Shape:
        return self.logits.shape[:-1]

    @property
    def size(self) -> int:
        """How many of the columns are in the vocabulary."""
        return min(self.logits.shape[-1], self.vocab_size - self.first)

    @property
    def count(self) -> int:
        """Of ids a row."""
        if not self.tokens:
            return 0
        return self.tokens.shape[-1] if len(self.tokens.shape) == len(self.logits.shape) else 1

    @property
    def temperatures(self) -> View | None:
        return self.temperature if isinstance(self.temperature, View) else None

    def on_host(self) -> Iterator[HostRow]:
        logits, size, end = self.logits.numpy(), self.size, self.first + self.size
        tokens = self.tokens.numpy() if self.tokens else np.empty((*self.shape, 0), np.intp)
        masks = self.bitmask.numpy() if self.bitmask else None
        given = self.temperatures.values() if self.temperatures else None
        for at in np.ndindex(self.shape):
            row = logits[at][:size]
            if self.logits.dtype == "bfloat16":
                row = (row.astype(np.uint32) << 16).view(np.float32)
            scores, mask = as_float32(row), None
            if masks is not None:
                mask = allowed(masks[at], end)[self.first :]
                scores = np.where(mask, scores, -np.inf)
            temperature = _rounded(self.temperature if given is None else given[at].item())
            yield HostRow(at, scores, mask, temperature, np.ravel(tokens[at]).astype(np.intp))

    def scan_grid(self, rows: int) -> Grid:
        return scan_grid(self.logits.place, rows, self.size)

    def launch(
        self,
        kernel: Kernel,
        grid: Callable[[int], Grid],
        arrays: Mapping[str, View | None],
        numbers: Mapping[str, int],
    ) -> None:
        """Queue `kernel` on `grid(a row count)`. Keys are the paths of its fields beside `rows`."""
        logits, per_row = self.logits, self.temperatures
        temperature = 1.0 if per_row else _rounded(self.temperature)
        if self.bitmask and not self._words:
            self._words = as_words(self.bitmask, logits.place, self.vocab_size)
        own_arrays = {
            "rows.logits": logits,
            "rows.tokens": self.tokens,
            "rows.bitmask": self._words,
            "rows.temperatures": per_row,
        }
        own_numbers = {
            "rows.first": self.first,
            "rows.size": self.size,
            "rows.vocab_size": self.vocab_size,
            "rows.mask_words": count_mask_words(self._words),
            "rows.temperature": temperature,
            "rows.scale": _LOG2_E / temperature,
            "rows.count": self.count,
        }
        launch_rows(
            kernel,
            logits.dtype if len(kernel.entries) > 1 else "",
            logits.place,
            self.shape,
            grid,
            {**own_arrays, **arrays},
            {**own_numbers, **numbers},
            self.size,
        )


def _tokens(value: Any, shape: Shape, vocab_size: int) -> View:
    tokens = integers(value, "tokens")
    if shape not in (tokens.shape, tokens.shape[:-1]):
        several = ", ".join([*map(str, shape), "n"])
        raise ValueError(
            f"tokens must have shape {list(shape)}, like the leading axes of logits, or "
            f"[{several}] for n ids a row; got {list(tokens.shape)}"
        )
    if not tokens.place.on_gpu and tokens.size and (top := tokens.numpy().max()) >= vocab_size:
        raise ValueError(f"tokens holds the id {top}, but the vocabulary has {vocab_size} ids")
    return tokens


def _temperature(logits: View, value: Any) -> View | float:
    if type(value) is float or isinstance(value, numbers.Number):
        return _positive(value)
    array = view(value, "temperature")
    if array.kind not in "iuf":
        raise TypeError(f"temperature must be a number or an array of numbers, got {value!r}")
    if not array.place.on_gpu and array.size:
        values = array.values()
        ends = [_positive(end.item()) for end in (values.min(), values.max())]
        if not array.shape:
            return ends[0]
    return aligned(beside(logits.place, array), logits.shape[:-1])


def _positive(temperature: Any) -> float:
    if temperature == 0:
        raise ValueError("temperature must be above 0; use 1 to score tokens drawn greedily")
    return real(temperature, "temperature", _COLDEST, sys.float_info.max)


def _rounded(temperature: Any) -> float:
    return float(np.float32(min(temperature, MAX_TEMPERATURE)))
