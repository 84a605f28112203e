"""Make a model's caches follow their beams."""

import math
from typing import Any

from .._arguments.checks import integer, integers, per_row, require_no_overlap, to_device, writable
from .._constants import IN_FLIGHT, MAX_BEAM_WIDTH
from .._runtime import WORDS, Kernel, View, row_batches, untraced
from ..reference import reorder_beams as reference

_KERNEL = Kernel("beam/reorder.cu", "reorder_beams", list(WORDS.values()))


@untraced
def reorder_beams(array: Any, parents: Any, beam_width: int) -> None:
    """Give each beam its parent's row, in place: ``array[i] = array[parents[i]]``, all at once.

    Rows that keep their parent are not written. On the GPU the call needs no scratch memory and
    never waits.

    Parameters
    ----------
    array : [B * K, ...]
        Of any dtype and strides, such as the filled part of a key or value cache.
    parents : integer [B * K] or [B * K, 1]
        Flat row numbers, each within its own request, as `BeamSearch.step` returns them. In a GPU
        array, a parent outside the request leaves its row as it was.
    beam_width : int
        K, up to 1,024.

    Raises
    ------
    IndexError
        If `parents` is on the host and one lies outside its request. Nothing is written.

    Examples
    --------
    >>> import numpy as np
    >>> cache = np.array([[0, 0], [1, 1], [2, 2], [3, 3]])
    >>> reorder_beams(cache, [1, 0, 2, 2], beam_width=2)
    >>> cache
    array([[1, 1],
           [0, 0],
           [2, 2],
           [2, 2]])
    """
    beams = writable(array, "array")
    beam_width = integer(beam_width, "beam_width", 1, MAX_BEAM_WIDTH)
    if not beams.shape or beams.shape[0] % beam_width:
        raise ValueError(
            f"array must have shape [B * {beam_width}, ...] for this beam_width, "
            f"got {list(beams.shape)}"
        )
    sources = per_row(integers(parents, "parents"))
    if sources.size != beams.shape[0]:
        raise ValueError(
            f"parents must have an entry for each of the {beams.shape[0]} rows of array, "
            f"got {sources.size}"
        )
    if not sources.place.on_gpu:
        reference.check_parents(sources.numpy(), beam_width)
    sources = to_device(beams.place, sources)
    require_no_overlap(beams, sources)

    if not beams.place.on_gpu:
        reference.reorder_beams(beams.numpy(), sources.numpy())
    elif beams.size:
        _launch(beams, sources, beam_width)


def _in_units(beams: View) -> tuple[View, int]:
    """The array as [..., B * K] in the widest units that its layout allows, and their size."""
    # Every position in a beam is treated alike, so the axes may be taken in the order of memory.
    axes = [axis for axis in zip(beams.shape[1:], beams.strides[1:], strict=True) if axis[0] > 1]
    axes.sort(key=lambda axis: -abs(axis[1]))
    run = beams.itemsize
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    unit = math.gcd(16, run, beams.pointer, beams.strides[0], *(stride for _, stride in axes))
    shape, strides = zip(
        *axes, (run // unit, unit), (beams.shape[0], beams.strides[0]), strict=True
    )
    return beams.restrided(shape, strides), unit


def _launch(beams: View, parents: View, beam_width: int) -> None:
    units, unit = _in_units(beams)
    threads_a_column = -(-beam_width // IN_FLIGHT)
    # Wide searches take the largest block, which keeps the most neighbouring columns together.
    most_lanes = (256 if threads_a_column <= 16 else 1024) // threads_a_column
    for columns, shape, (array,) in row_batches(units.shape[:-1], [units]):
        lanes = 1 << min(most_lanes.bit_length() - 1, (columns - 1).bit_length())
        tiles = -(-columns // lanes)
        _KERNEL.launch(
            beams.place,
            beams.shape[0] // beam_width * tiles,
            -(-lanes * threads_a_column // 32) * 32,
            instance=WORDS[unit],
            array=array,
            parents=parents,
            shape=shape,
            columns=columns,
            tiles=tiles,
            lanes=lanes,
            beam_width=beam_width,
        )
