"""Describe arrays with any leading axes to a kernel that counts rows."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .structs import ROW_AXES, Packed, pack, pack_array
from .views import View

_MOST_ROWS = 2**32 - 1


class Numbering(NamedTuple):
    """Gives each row a number: the sum of its indices, each times its axis' stride."""

    strides: tuple[int, ...]

    def of(self, index: tuple[int, ...]) -> int:
        return sum(map(int.__mul__, index, self.strides))


def row_batches(
    shape: tuple[int, ...], views: Sequence[View | Numbering]
) -> Iterator[tuple[int, Packed, list[Packed]]]:
    """Yield (row count, `RowShape`, a struct for each view) for each launch.

    Each view starts with the axes `shape` and may have one more, along the row. Neighbouring axes
    are merged if every view's strides allow it. A kernel handles three axes, so only layouts with
    more left take several launches. No struct depends on the size of the first axis, unless that
    is 1.
    """
    if 0 in shape:
        return
    axes: list[int] = []  # For each merged axis, innermost first, its innermost original axis.
    sizes: list[int] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        if axes and all(v.strides[axis] == v.strides[axes[-1]] * sizes[-1] for v in views):
            sizes[-1] *= shape[axis]
        else:
            axes.append(axis)
            sizes.append(shape[axis])

    if (rows := math.prod(sizes[:ROW_AXES])) > _MOST_ROWS:
        raise ValueError(f"there are {rows} rows to launch; the limit is {_MOST_ROWS}")
    inner, middle = (*sizes[:-1], _MOST_ROWS, 1)[:2]
    row_shape = pack("RowShape", inner=inner, middle=middle)
    for outer in itertools.product(*map(range, sizes[ROW_AXES:])):
        arrays = [_array(v, len(shape), axes, outer) for v in views]
        yield rows, row_shape, arrays


def _array(view: View | Numbering, leading: int, axes: list[int], outer: tuple[int, ...]) -> Packed:
    strides = tuple([view.strides[axis] for axis in axes])
    offset = sum(map(int.__mul__, outer, strides[ROW_AXES:]))
    if isinstance(view, Numbering):
        inner, middle, outer_stride = (*strides, 0, 0, 0)[:ROW_AXES]
        steps = {"first": offset, "inner": inner, "middle": middle, "outer": outer_stride}
        return pack("Numbering", **{name: step % 2**32 for name, step in steps.items()})
    return pack_array(view, strides, sum(view.strides[leading:]), offset)
