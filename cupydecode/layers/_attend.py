"""Attention of a few new tokens over a cache."""

import sys
from typing import Any, NamedTuple

import numpy as np

from .._arguments.checks import integer, on_same_device, require_no_overlap
from .._constants import ATTEND_QUERIES, ATTEND_TILE, MAX_LAYER_AXIS, PART_HEADER
from .._params.readers import FLOAT32_TINY
from .._runtime import Grid, Kernel, Plan, View, planned, untraced
from ..reference import layers as reference
from . import _operands as operands
from . import _variants as variants

_MAX_SPLITS = 64
_ROUNDS_UNSPLIT = 2  # A warp is quicker through so many tiles than a second launch would be.

KERNEL = Kernel(
    "layers/attend.cu",
    "attend",
    [variants.instance(dtype, *each) for dtype in operands.DTYPES for each in variants.ATTEND],
)
MERGE_KERNEL = Kernel("layers/merge_splits.cu", "merge_splits", operands.DTYPES)


@untraced
def attend(
    query: Any,
    keys: Any,
    values: Any,
    lengths: Any,
    *,
    mask: Any = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    bias: Any = None,
    out: Any = None,
) -> Any:
    """Softmax attention of n new tokens a row over a cache that already holds them.

    What a token does not see, NaN included, has no effect on it. If it sees nothing, it gets zeros.

    Parameters
    ----------
    query : float32, float16 or bfloat16 [B, n, H, D]
        D is at most 256.
    keys, values : [B, G, S, D]
        Head h reads key head ``h // (H // G)``. A value may have another number of features than a
        key, and at most 256 too.
    lengths : integer [B], or None
        Token j sees the positions up to ``lengths + j``. With None it sees all, as in
        cross-attention.
    mask : bool [B or 1, S], optional
        A token sees only the positions where this is true.
    window : int, optional
        A token sees only this many positions, which end with its own.
    scale : float, optional
        Multiplies the scores. The default is ``D ** -0.5``.
    softcap : float, optional
        A scaled score s becomes ``softcap * tanh(s / softcap)``.
    sinks : any of the three dtypes [H], optional
        One more score in each softmax of a head, which has no value.
    bias : any of the three dtypes [B or 1, H or 1, n or 1, S], optional
        Is added to the scores last. Where it is -inf, the position is not seen.
    out : [B, n, H, D], optional
        Receives the result.

    Returns
    -------
    [B, n, H, D], of the dtype, library and device of `query`, with as many features as a value

    Examples
    --------
    >>> keys, values = [[[[0.0], [0.0], [0.0]]]], [[[[2.0], [4.0], [float("nan")]]]]
    >>> attend([[[[1.0]]]], keys, values, lengths=[1])
    array([[[[3.]]]], dtype=float32)
    """
    queries = operands.require_shape(operands.floats(query, "query"), tuple("BnHD"))
    rows, tokens, heads, features = queries.shape
    key_cache = operands.floats(keys, "keys", queries)
    _, key_heads, room, _ = operands.require_shape(key_cache, (rows, "G", "S", features)).shape
    value_cache = operands.floats(values, "values", queries)
    operands.require_shape(value_cache, (rows, key_heads, room, "D"))
    operands.require_features(key_cache, value_cache)
    if not key_heads or heads % key_heads:
        raise ValueError(
            f"the {heads} heads of query must be a multiple of the {key_heads} of keys"
        )
    if tokens * heads > MAX_LAYER_AXIS:
        raise ValueError(f"a row of query may have at most {MAX_LAYER_AXIS} heads in all")
    if window is not None and lengths is None:
        raise ValueError("window counts back from each token's position, so it needs lengths")
    settings = _Settings(
        window=None if window is None else integer(window, "window", 1, sys.maxsize),
        scale=features**-0.5 if scale is None else operands.read_number(scale, "scale"),
        softcap=None if softcap is None else operands.read_number(softcap, "softcap", FLOAT32_TINY),
    )
    others = [
        None if lengths is None else operands.read_lengths(lengths, queries),
        None if mask is None else _read_mask(mask, queries, room),
        operands.optional(sinks, "sinks", queries, (heads,), any_dtype=True),
        None if bias is None else _read_bias(bias, queries, room),
    ]
    result = operands.result(out, queries, (rows, tokens, heads, value_cache.shape[3]))
    if out is not None:
        require_no_overlap(result, queries, key_cache, value_cache, *others)

    if result.size:
        run = _queue if queries.place.on_gpu else _on_host
        run(settings, queries, key_cache, value_cache, *others, result)
    return result.array


class _Settings(NamedTuple):
    window: int | None
    scale: float
    softcap: float | None


def _read_mask(mask: Any, query: View, room: int) -> View:
    flags = on_same_device(query, mask, "mask")
    if flags.dtype != "bool":
        raise TypeError(f"mask must be bool, got {flags.dtype}; a float mask goes in bias")
    return operands.broadcast(operands.require_shape(flags, ("B", room)), (query.shape[0], room))


def _read_bias(bias: Any, query: View, room: int) -> View:
    """Returns it as `[B, n, H, S]`."""
    rows, tokens, heads, _ = query.shape
    array = operands.require_shape(operands.floats(bias, "bias", query, True), (*"BHn", room))
    by_row, by_head, by_token, step = operands.broadcast(array, (rows, heads, tokens, room)).strides
    return array.restrided((rows, tokens, heads, room), (by_row, by_token, by_head, step))


def _on_host(settings: _Settings, *arrays: Any) -> None:
    query, keys, values, lengths, mask, sinks, bias, out = arrays
    (rows, tokens, _, _), room = query.shape, keys.shape[2]
    is_seen = reference.visible(lengths and lengths.numpy()[:, 0], tokens, room, settings.window)
    is_seen = is_seen & (mask.numpy() if mask else np.ones((rows, room), bool))[:, None]
    query, keys, values, sinks, bias = map(operands.on_host, (query, keys, values, sinks, bias))
    found = np.empty(out.shape, np.float32)
    with np.errstate(all="ignore"):
        for at in np.ndindex(rows, tokens):
            cache, its_bias = (keys[at[0]], values[at[0]]), None if bias is None else bias[at]
            found[at] = reference.attend(
                query[at], *cache, is_seen[at], its_bias, settings.scale, settings.softcap, sinks
            )
    operands.write_on_host(out, found)


def _queue(settings: _Settings, *arrays: Any) -> None:
    query, keys, values, *_, out = arrays
    (rows, key_heads, room, _), multiprocessors = keys.shape, query.place.multiprocessors
    blocks, variant = rows * key_heads * _count_query_tiles(query, keys), variants.UNALIGNED_ATTEND
    if operands.is_aligned(query, keys, values):
        variant = variants.for_attend(multiprocessors, max(keys.shape[3], values.shape[3]), blocks)
    # If the GPU has room for more blocks, several share each query's keys.
    rounds, parts = -(-room // (ATTEND_TILE * variant.warps)), None
    splits = min(multiprocessors * variant.blocks // blocks, rounds, _MAX_SPLITS)
    if splits > 1 and rounds > _ROUNDS_UNSPLIT:
        shape = *out.shape[:3], splits, PART_HEADER + -(-out.shape[3] // 4) * 4
        parts = query.place.new_array(shape, "float32", "parts")
    _launch((settings, variant), *arrays, parts)


def _count_query_tiles(query: View, keys: View) -> int:
    return -(-query.shape[1] * query.shape[2] // (keys.shape[1] * ATTEND_QUERIES))


@planned
def _launch(constants: tuple[_Settings, variants.AttendVariant], *views: Any) -> Plan:
    (settings, variant), (query, keys, values, *_, parts) = constants, views
    (rows, tokens, heads, _), (_, key_heads, room, _) = query.shape, keys.shape
    splits, part_size = parts.shape[3:] if parts else (1, 0)
    query_tiles = _count_query_tiles(query, keys)
    names = ["query", "keys", "values", "lengths", "mask", "sinks", "bias", "out", "parts"]
    arrays = dict(zip(names, views, strict=True))
    both = {"parts": None, "tokens": tokens, "splits": splits, "part_size": part_size}
    numbers = both | {
        "window": min(settings.window or 0, 2**62),
        "key_heads": key_heads,
        "group": heads // key_heads,
        "room": room,
        "key_features": keys.shape[3],
        "value_features": values.shape[3],
        "query_tiles": query_tiles,
        "scale": settings.scale / (settings.softcap or 1),
        "softcap": settings.softcap or 0.0,
    }
    place, instance = query.place, variants.instance(query.dtype, *variant)
    grid = Grid(rows * key_heads * query_tiles * splits, 32 * variant.warps)
    plan = [operands.plan_launch(KERNEL, place, instance, grid, arrays, numbers)]
    if parts:
        grid = Grid(rows * tokens * heads, operands.whole_warps(-(-values.shape[3] // 4)))
        numbers = both | {"heads": heads, "features": values.shape[3]}
        plan.append(operands.plan_launch(MERGE_KERNEL, place, query.dtype, grid, arrays, numbers))
    return plan
