"""Gather along each row."""

from typing import Any

from .._arguments.checks import integers, on_same_device, output, require_no_overlap
from .._constants import IN_FLIGHT
from .._runtime import WORDS, Kernel, View, untraced, view
from ..reference import index_sample as reference

_KERNEL = Kernel("blocks/index_sample.cu", "index_sample", list(WORDS.values()))
_THREADS = 128
_NOT_NUMBERS = ("object", "str", "bytes", "void", "record")


@untraced
def index_sample(x: Any, index: Any, *, out: Any = None, check: bool = True) -> Any:
    """Pick columns from each row: ``out[b, k] = x[b, index[b, k]]``.

    Parameters
    ----------
    x : [B, N]
        Of any numeric dtype, or bool.
    index : integer [B, K]
        K may exceed N. A negative index is out of range; it does not count from the end.
    out : [B, K], optional
        Receives the result. It has the dtype of `x` and shares no memory with the inputs.
    check : bool
        If true, wait for the GPU and check the indices first. If false, never wait, and give zero
        for an index that is out of range.

    Returns
    -------
    [B, K], of the dtype, library and device of `x`

    Raises
    ------
    IndexError
        With `check`, if an index is out of range. Nothing is written.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.array([[10, 11, 12], [20, 21, 22]])
    >>> index_sample(x, [[2, 0], [1, 1]])
    array([[12, 10],
           [21, 21]])
    >>> index_sample(x, [[3], [0]], check=False)
    array([[ 0],
           [20]])
    """
    source = view(x, "x")
    if len(source.shape) != 2:
        raise ValueError(f"x must have shape [B, N], got {list(source.shape)}")
    if source.itemsize not in WORDS or source.dtype.lower().startswith(_NOT_NUMBERS):
        raise TypeError(f"x must hold numbers or bools, got {source.dtype}")
    picks = on_same_device(source, index, "index", integers)
    if len(picks.shape) != 2 or picks.shape[0] != source.shape[0]:
        raise ValueError(
            f"index must have shape [{source.shape[0]}, K], a row for each row of x; "
            f"got {list(picks.shape)}"
        )
    if check:
        _check(source, picks)
    result = output(out, source, picks.shape)
    if out is not None:
        require_no_overlap(result, source, picks)

    if source.place.on_gpu:
        _launch(source, picks, out=result)
    else:
        result.numpy()[...] = reference.index_sample(source.numpy(), picks.numpy())
    return result.array


def _check(x: View, index: View) -> None:
    if x.place.on_gpu:
        x.place.refuse_capture("check=True waits for the GPU")
        # The indices come to the host only when there is an error to describe.
        flag = view(x.place.zeros((1,), "int32"), "flag")
        _launch(x, index, out_of_range=flag)
        if not flag.values()[0]:
            return
    reference.check_index(index.values(), x.shape[1])


def _launch(
    x: View, index: View, out: View | None = None, out_of_range: View | None = None
) -> None:
    threads_per_row = -(-index.shape[1] // IN_FLIGHT)
    _KERNEL.launch(
        x.place,
        -(-x.shape[0] * threads_per_row // _THREADS),
        _THREADS,
        instance=WORDS[x.itemsize],
        x=x,
        index=index,
        out=out,
        rows=x.shape[0],
        columns=x.shape[1],
        samples=index.shape[1],
        threads_per_row=threads_per_row,
        out_of_range=out_of_range,
    )
