"""Mask the attention scores of trailing pads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import (
    integer,
    integers,
    on_same_device,
    output,
    per_row,
    require_no_overlap,
    to_device,
)
from .._constants import IN_FLIGHT
from .._runtime import WORDS, Kernel, View, row_batches, untraced, view
from .._runtime.views import round_to
from ..reference import attention_padding_mask as reference

_FIND = Kernel("blocks/attention_padding_mask.cu", "find_pad_begin")
_MASK = Kernel(
    "blocks/attention_padding_mask.cu",
    "mask_scores",
    [f"{WORDS[size]}, {WORDS[chunk]}" for size in (1, 2, 4, 8) for chunk in (size, 16)],
)
_THREADS = 256
_MAX_COLUMNS = 2**31 - 256  # A thread's last chunk may pass the row's end, and must fit int32.


@untraced
def attention_padding_mask(
    scores: Any,
    source_ids: Any,
    *,
    pad_id: int,
    mask_value: float,
    source_offsets: Any = None,
    out: Any = None,
) -> tuple[Any, Any]:
    """Replace the scores of each source row's trailing pads with `mask_value`.

    ``scores[a]`` belongs to source row ``a % N``. A pad that is followed by another id is not
    masked. The call never waits for the GPU.

    Parameters
    ----------
    scores : float or integer [A, ..., S]
        A is a multiple of N.
    source_ids : integer or float [N, S]
        With `source_offsets`, all rows end to end: [T] or [T, 1].
    pad_id : int
    mask_value : number
        Rounded to the dtype of `scores`, so -1e9 is -inf in float16.
    source_offsets : integer [N + 1], optional
        Row n is ``source_ids[source_offsets[n]:source_offsets[n + 1]]``, and the columns past its
        end are masked too. Host offsets that fall or leave `source_ids` raise; GPU offsets are
        clamped.
    out : [A, ..., S], optional
        Receives the result, and has the dtype of `scores`. With ``out=scores``, only the masked
        cells are written.

    Returns
    -------
    masked : [A, ..., S]
        Of the dtype, library and device of `scores`.
    pad_begin : int32 [N]
        One past each row's last id that is not `pad_id`: the first masked column.

    Examples
    --------
    >>> import numpy as np
    >>> ids = np.array([[5, 0, 6, 0], [7, 0, 0, 0]])
    >>> masked, pad_begin = attention_padding_mask(np.ones((2, 4)), ids, pad_id=0, mask_value=-9)
    >>> masked
    array([[ 1.,  1.,  1., -9.],
           [ 1., -9., -9., -9.]])
    >>> pad_begin
    array([3, 1], dtype=int32)
    """
    source = view(scores, "scores")
    place = source.place
    if source.kind not in "iuf":
        raise TypeError(f"scores must hold floats or integers, got {source.dtype}")
    if len(source.shape) < 2 or source.shape[-1] > _MAX_COLUMNS:
        raise ValueError(
            f"scores must have shape [A, ..., S] with S up to {_MAX_COLUMNS}, "
            f"got {list(source.shape)}"
        )
    if isinstance(pad_id, (float, np.floating)) and float(pad_id).is_integer():
        pad_id = int(pad_id)
    pad_id = integer(pad_id, "pad_id", -(2**63), 2**63 - 1)
    fill = _rounded(mask_value, source)
    ids, offsets, count = _source_rows(source, source_ids, source_offsets)
    result = output(out, source, source.shape)
    in_place = result.same_elements(source)
    if out is not None and not in_place:
        # The ids and offsets may overlap `out`, since they are read before anything is written.
        require_no_overlap(result, source)

    if not place.on_gpu:
        bounds = None if offsets is None else offsets.numpy()
        begins = reference.find_pad_begin(ids.values(), pad_id, bounds)
        if not in_place:
            result.numpy()[...] = source.numpy()
        reference.mask_scores(result.numpy(), begins, fill)
        return result.array, place.upload(begins)

    pad_begin = place.new_array((count,), "int32", "pad_begin")
    _FIND.launch(
        place,
        count,
        32 * min(source.shape[-1] // 64 + 1, 32),
        ids=ids,
        offsets=offsets,
        length=ids.shape[-1],
        pad_id=pad_id,
        pad_begin=pad_begin,
    )
    if source.size:
        _launch_mask(source, result, pad_begin, fill, in_place)
    return result.array, pad_begin.array


def _rounded(mask_value: Any, scores: View) -> NDArray[Any]:
    """`mask_value` as one element of `scores`, with bfloat16 as its bits."""
    if not isinstance(mask_value, (int, float, np.integer, np.floating)):
        raise TypeError(f"mask_value must be a number, got {mask_value!r}")
    value = mask_value.item() if isinstance(mask_value, np.generic) else mask_value
    if scores.kind != "f":
        limits = np.iinfo(scores.dtype)
        if not limits.min <= value <= limits.max or value % 1:
            raise ValueError(f"mask_value is {value}, which {scores.dtype} scores cannot hold")
        return np.array(int(value), scores.dtype)
    return round_to(np.array(float(value)), scores.dtype)


def _source_rows(
    scores: View, source_ids: Any, source_offsets: Any
) -> tuple[View, View | None, int]:
    """The ids and their offsets on the device of `scores`, and the number of rows."""
    ids, offsets = on_same_device(scores, source_ids, "source_ids"), None
    if ids.kind not in "iuf":
        raise TypeError(f"source_ids must hold integers or floats, got {ids.dtype}")
    if source_offsets is None:
        if ids.shape[1:] != scores.shape[-1:]:
            raise ValueError(
                f"source_ids must have shape [N, {scores.shape[-1]}] to match the last axis of "
                f"scores, got {list(ids.shape)}"
            )
        count = ids.shape[0]
    else:
        ids, offsets = per_row(ids), per_row(integers(source_offsets, "source_offsets"))
        _check_offsets(offsets, ids.size)
        offsets, count = to_device(scores.place, offsets), offsets.size - 1
    if scores.shape[0] % count if count else scores.shape[0]:
        raise ValueError(
            f"the first axis of scores must be a multiple of the {count} rows of source_ids, "
            f"got {scores.shape[0]}"
        )
    return ids, offsets, count


def _check_offsets(offsets: View, total: int) -> None:
    if not offsets.size:
        raise ValueError("source_offsets must have shape [N + 1], got [0]")
    if not offsets.place.on_gpu:
        values = offsets.numpy()
        if values[0] < 0 or values[-1] > total or (values[1:] < values[:-1]).any():
            raise ValueError(
                f"source_offsets must never fall, and must lie from 0 to {total}, the length of "
                f"source_ids; got {values}"
            )


def _launch_mask(
    scores: View, out: View, pad_begin: View, fill: NDArray[Any], in_place: bool
) -> None:
    # As [A / N, N, ..., S], the scores have an axis along which pad_begin broadcasts.
    count, columns = pad_begin.size, scores.shape[-1]
    shape = (scores.shape[0] // count, count, *scores.shape[1:])
    scores, out = (v.restrided(shape, (v.strides[0] * count, *v.strides)) for v in (scores, out))
    begins = pad_begin.restrided(shape[:-1], (0, pad_begin.itemsize, *[0] * (len(shape) - 3)))

    def row_moves(v: View) -> list[int]:
        """How far each step to another row moves from a 16-byte boundary."""
        strides = [stride for size, stride in zip(shape[:-1], v.strides, strict=False) if size > 1]
        return [move % 16 for move in (v.pointer, *strides)]

    dense = scores.strides[-1] == out.strides[-1] == scores.itemsize
    chunk = 16 if dense and row_moves(scores) == row_moves(out) else scores.itemsize
    greatest_skew = chunk - scores.itemsize if any(row_moves(out)) else 0
    chunks = -(-(columns * scores.itemsize + greatest_skew) // chunk)
    # Pairs of threads cover whole 32-byte sectors.
    threads_per_row = min(chunks, 2 * -(-chunks // (2 * IN_FLIGHT)))
    for rows, row_shape, arrays in row_batches(shape[:-1], [scores, out, begins]):
        _MASK.launch(
            scores.place,
            -(-rows * threads_per_row // _THREADS),
            _THREADS,
            instance=f"{WORDS[scores.itemsize]}, {WORDS[chunk]}",
            scores=arrays[0],
            out=arrays[1],
            pad_begin=arrays[2],
            shape=row_shape,
            rows=rows,
            threads_per_row=threads_per_row,
            fill=int.from_bytes(fill.tobytes() * (8 // scores.itemsize), "little"),
            columns=columns,
            in_place=in_place,
        )
