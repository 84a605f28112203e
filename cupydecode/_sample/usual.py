"""`sample` at little host cost, for the usual call: `[B, V]` logits on a GPU, no `out`, and each
parameter a plain number or an array of the same library.

The first call of each form has the full checks. Later ones test only the ranges of their numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

from .._arguments.results import DTYPES
from .._params.filters import pack_filters
from .._params.numbers import BOUNDS
from .._runtime import Grid, Launch, Place, Plans, Shape, View, view
from .._runtime.scan import scan_grid
from .batch import FILTERS
from .fill import plan_sample, read_draw
from .results import Report, Sample, result_arrays, result_shapes

_NAMES = (*FILTERS, "seed", "step")
_LIMITS = [(name, type(BOUNDS[name][0]), BOUNDS[name][1]) for name in _NAMES]


class _Plan(NamedTuple):
    launch: Launch
    vocab_size: int
    uniform: bool  # no filter is an array
    repeats: bool  # neither seed nor step is one, so a graph would repeat its draw


_plans: Plans[_Plan] = Plans()


def sample_if_usual(
    logits: View, bitmask: Any, parameters: tuple[Any, ...], vocab_size: Any, report: Report
) -> Sample | None:
    """`parameters` are the filters, the seed and the step. Returns None for any other call."""
    place, library = logits.place, type(logits.array)
    if not place.on_gpu or len(logits.shape) != 2 or not logits.shape[0]:
        return None
    if vocab_size is not None and type(vocab_size) is not int:
        return None
    rows, columns = logits.shape
    form = [place, logits.dtype, logits.strides, columns, rows > 1, vocab_size, report]
    values: list[Any] = [logits.pointer]
    if bitmask is not None:
        if type(bitmask) is not library or (mask := view(bitmask, "bitmask")).place is not place:
            return None
        if mask.dtype == "bool":  # it needs a launch of its own
            return None
        form += mask.shape[-1:], _form(mask, rows)
        values.append(mask.pointer)
    for value, (name, number, high) in zip(parameters, _LIMITS, strict=True):
        kind = type(value)
        if (kind is number or kind is int) and 0 <= value <= high:
            values.append(value)
        elif kind is library and (array := view(value, name)).place is place:
            form.append(_form(array, rows))
            values.append(array.pointer)
        else:
            return None

    key = tuple(form)
    launch, vocab_size, uniform, repeats = _plans.get(key) or _plans.keep(
        key, _plan(logits, bitmask, parameters, vocab_size, report)
    )
    if repeats and place.capturing():
        return None
    grid, forms = _sized(place, rows, vocab_size, report)
    results = place.results(forms)
    values += map(place.address, results)
    values.append(pack_filters(parameters[:4] if uniform else (), vocab_size).data)
    values.append(grid.cluster - launch.grid.cluster)
    launch.on(grid, values)
    return Sample(*results)


def _form(array: View, rows: int) -> Hashable:
    shape = array.shape
    return array.name, array.dtype, array.strides, shape[1:] if shape[:1] == (rows,) else shape


def _plan(
    logits: View, bitmask: Any, parameters: tuple[Any, ...], vocab_size: int | None, report: Report
) -> _Plan:
    arguments = read_draw(logits, bitmask, parameters[:4], *parameters[4:])
    arrays = [type(arguments[name]) is View for name in _NAMES]
    arguments |= result_arrays(arguments, report, None)
    vocab_size, (launch,) = plan_sample(arguments, vocab_size, report)
    return _Plan(launch, vocab_size, not any(arrays[:4]), not any(arrays[4:]))


@functools.lru_cache(maxsize=4096)
def _sized(
    place: Place, rows: int, vocab_size: int, report: Report
) -> tuple[Grid, list[tuple[Shape, str]]]:
    shapes = result_shapes((rows, vocab_size), *report[:2])
    return scan_grid(place, rows, vocab_size), [(shapes[name], DTYPES[name]) for name in shapes]
