"""Draw a token for each of some checked rows: in one launch on a GPU, or with the reference."""

import functools
import operator
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._arguments.launch import launch
from .._arguments.results import Arrays, row_writer
from .._arguments.rows import Rows
from .._runtime import Kernel, Template, pack
from .._runtime.scan import LOG2_E, LOGIT_TYPES
from ..reference.filters import Filters
from ..reference.noise import Noise
from ..reference.sampling import sample_row
from .results import Outputs

_SAMPLE = Kernel("sampling/sample.cu", "sample", LOGIT_TYPES)
_filter_values = operator.itemgetter(*Filters._fields)


def draw(rows: Rows, outputs: Outputs, arrays: Arrays) -> None:
    """Fills `arrays`."""
    if rows.logits.place.on_gpu:
        add_normalised_filters(rows)
        launch(_SAMPLE, rows, arrays, outputs.kernel_fields)
        return
    streams, logprobs, top = rows.streams(), outputs.logprobs, outputs.top_logprobs
    write = row_writer(arrays)
    for at, logits, scores, _, parameters in rows.on_host():
        noise = noise_of(parameters, rows.first_stream + streams.of(at))
        row = sample_row(logits, scores, filters_of(parameters), noise, logprobs, top)
        blanks = top - len(row.top_tokens)
        found = SimpleNamespace(
            tokens=outputs.invalid_token if row.status else row.token,
            status=row.status,
            logprobs=row.logprob,
            ranks=row.rank,
            top_tokens=[*row.top_tokens, *[-1] * blanks],
            top_logprobs=[*row.top_logprobs, *[-np.inf] * blanks],
        )
        write(at, found)


def add_normalised_filters(rows: Rows) -> None:
    """If all rows share their filters, a kernel saves time by reading them from this struct."""
    rows.numbers["filters"] = _packed_filters(_filter_values(rows.numbers), rows.vocab_size)


@functools.lru_cache(maxsize=1024)
def _packed_filters(values: tuple[Any, ...], vocab_size: int) -> bytes:
    """The kernels' `Filters`, bit for bit as `Filters::normalised` would make them on the GPU."""
    filters = Filters(*values).normalised(vocab_size)
    return _filters_template().fill((*filters, LOG2_E / filters.temperature))


@functools.cache
def _filters_template() -> Template:
    names = *Filters._fields, "scale"
    return Template(pack("Filters", dict.fromkeys(names, 0), valid=True), names)


def filters_of(parameters: dict[str, Any]) -> Filters:
    return Filters(*_filter_values(parameters))


def noise_of(parameters: dict[str, Any], stream: int) -> Noise:
    return Noise(parameters["seed"] % 2**64, parameters["step"], stream)


def is_greedy(rows: Rows) -> bool:
    """Whether a filter that all rows share makes them greedy."""
    given = rows.numbers
    return bool(given["temperature"] == 0 or given["top_p"] == 0 or given["top_k"] == 1)


def refuse_repeated_draws(rows: Rows) -> None:
    """Raises if a CUDA graph is capturing a random draw whose seed and step are both constants."""
    if "seed" in rows.arrays or "step" in rows.arrays:
        return
    if rows.logits.place.capturing() and not is_greedy(rows):
        raise RuntimeError(
            "seed and step are both host values, so every replay of this CUDA graph capture would "
            "repeat one draw; pass seed or step as a GPU array, and change it between replays"
        )
