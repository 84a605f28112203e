"""The rows that a scoring kernel is given: logits, a mask, a temperature and some ids for each."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from .._arguments.checks import integers, on_same_device
from .._arguments.launch import launch
from .._arguments.rows import HostRow, Rows
from .._constants import MAX_TEMPERATURE
from .._params import Parameter
from .._params.readers import FLOAT32_TINY, Number
from .._runtime import Grid, Kernel, View
from .._runtime.scan import LOG2_E
from ..reference.logits import Ids

FOR_GREEDY_ROWS = "pass 1 for a row whose token was drawn greedily"


class ScoredRows(Rows):
    """`tokens` holds the ids to score, which count from the start of the whole vocabulary."""

    TABLE: ClassVar = {
        "temperature": Parameter(
            1.0, Number(float, FLOAT32_TINY, sys.float_info.max, if_zero=FOR_GREEDY_ROWS)
        )
    }

    def __init__(
        self,
        logits: View,
        tokens: Any,
        temperature: Any,
        bitmask: Any,
        vocab_size: Any,
        shard: int = 0,
        shards: int = 1,
    ) -> None:
        super().__init__(logits, {"temperature": temperature}, bitmask, vocab_size, shard, shards)
        self.tokens, self.ids_per_row = None, 0
        if tokens is not None:
            self.tokens = ids = on_same_device(logits, tokens, "tokens", self._read_tokens)
            self.ids_per_row = 1 if ids.shape == self.shape else ids.shape[-1]
        if "temperature" in self.arrays:  # The kernels take the array in a separate field.
            self.arrays["temperatures"] = self.arrays.pop("temperature")
        shared = _clamp_to_float32(self.numbers["temperature"])
        self.numbers = {"temperature": shared, "scale": LOG2_E / shared}

    def inputs(self) -> dict[str, View]:
        return super().inputs() | present(tokens=self.tokens)

    def launch(
        self,
        kernel: Kernel,
        others: dict[str, Any],
        constants: dict[str, Any],
        grid_for: Callable[[int], Grid] | None = None,
    ) -> None:
        """`launch`, for a kernel that takes `ScoredRows` (kernels/scoring/rows.cuh)."""
        own = {"rows.first": self.first, "rows.size": self.size, "rows.count": self.ids_per_row}
        launch(kernel, self, others | present(tokens=self.tokens), constants | own, grid_for)

    def with_ids_on_host(self) -> Iterator[tuple[HostRow, float, Ids]]:
        """Each row on the CPU, with its temperature and its ids."""
        tokens = self.tokens.numpy() if self.tokens else np.empty((*self.shape, 0), np.intp)
        for row in self.on_host():
            temperature = row.parameters.get("temperatures", row.parameters["temperature"])
            yield row, _clamp_to_float32(temperature), np.ravel(tokens[row.at]).astype(np.intp)

    def _read_tokens(self, value: Any, name: str) -> View:
        tokens = integers(value, name)
        if self.shape not in (tokens.shape, tokens.shape[:-1]):
            several = ", ".join([*map(str, self.shape), "n"])
            raise ValueError(
                f"tokens must have shape {list(self.shape)}, like the leading axes of logits, or "
                f"[{several}] for n ids a row; got {list(tokens.shape)}"
            )
        size = self.vocab_size
        if not tokens.place.on_gpu and tokens.size and (top := tokens.numpy().max()) >= size:
            raise ValueError(f"tokens holds the id {top}, but the vocabulary has {size} ids")
        return tokens


def present(**values: View | None) -> dict[str, View]:
    """The arrays that are not None."""
    return {name: value for name, value in values.items() if value is not None}


def _clamp_to_float32(temperature: float) -> float:
    return float(np.float32(min(temperature, MAX_TEMPERATURE)))
