"""Apply a rotary embedding, and write the new keys and values into a cache."""

from typing import Any

import numpy as np

from .._arguments.checks import require_no_overlap, writable
from .._runtime import Grid, Kernel, Plan, View, planned, untraced
from .._runtime.views import round_to
from ..reference import layers as reference
from . import _operands as operands

KERNEL = Kernel("layers/rotate_and_store.cu", "rotate_and_store", operands.DTYPES)


@untraced
def rotate_and_store(
    query: Any,
    key: Any,
    value: Any,
    cos: Any,
    sin: Any,
    keys: Any,
    values: Any,
    lengths: Any,
    *,
    query_norm: Any = None,
    key_norm: Any = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    ring: bool = False,
) -> Any:
    """Rotate `query` in place, and write the rotated `key` and `value` into the cache.

    The rotation is by halves, as in Llama: ``x * cos + concatenate([-second, first]) * sin``.

    Parameters
    ----------
    query : float32, float16 or bfloat16 [B, n, H, D], or None
        With None, only the cache is written.
    key, value : [B, n, G, D]
        A value may have another number of features than a key, and at most 256 too.
    cos, sin : any of the three dtypes [B or 1, n, R], or None
        The first R features of each head rotate. R is even, and usually D. With None, none does.
    keys, values : [B, G, S, D]
        The cache. Token j goes to position ``lengths + j``, unless that lies outside the cache.
    lengths : integer [B]
        The positions that were in the cache before these n. The call does not change them.
    query_norm, key_norm : [D], optional
        The weights of an `rms_norm` of each head, before it rotates, as in Qwen3.
    eps, norm_offset : float
        The `eps` and `offset` of those norms.
    ring : bool
        Write a position p past the cache's end at ``p % S``. Then n may be at most S.

    Returns
    -------
    `query` itself

    Examples
    --------
    >>> import numpy as np
    >>> query, key, value = np.float32([1, 0, 2, 0, 3, 4]).reshape(3, 1, 1, 1, 2)
    >>> keys, values = np.zeros((2, 1, 1, 2, 2), np.float32)
    >>> rotate_and_store(query, key, value, [[[0, 0]]], [[[1, 1]]], keys, values, [1]).tolist()
    [[[[0.0, 1.0]]]]
    >>> keys.tolist(), values.tolist()
    ([[[[0.0, 0.0], [0.0, 2.0]]]], [[[[0.0, 0.0], [3.0, 4.0]]]])
    """
    first = operands.floats(*((keys, "keys") if query is None else (query, "query")))
    new_keys = operands.require_shape(operands.floats(key, "key", first), tuple("BnGD"))
    rows, tokens, key_heads, features = new_keys.shape

    def read(array: Any, name: str, *shape: int | str) -> View:
        return operands.require_shape(operands.floats(array, name, first), shape)

    queries = None if query is None else read(query, "query", rows, tokens, "H", features)
    new_values = read(value, "value", rows, tokens, key_heads, "D")
    key_cache = read(keys, "keys", rows, key_heads, "S", features)
    value_cache = read(values, "values", *key_cache.shape[:3], new_values.shape[3])
    operands.require_features(new_keys, new_values)
    if ring and tokens > key_cache.shape[2]:
        raise ValueError(f"a ring of {key_cache.shape[2]} positions cannot take {tokens} tokens")
    cosines, sines = _read_angles(cos, sin, first, new_keys.shape)
    norms = [
        operands.optional(each, name, first, (features,))
        for each, name in ((query_norm, "query_norm"), (key_norm, "key_norm"))
    ]
    eps, offset = (
        operands.read_number(eps, "eps", 0),
        operands.read_number(norm_offset, "norm_offset"),
    )
    inputs = [new_keys, new_values, cosines, sines, *norms, operands.read_lengths(lengths, first)]
    written = [queries, key_cache, value_cache]
    for i, (array, checked) in enumerate(zip((query, keys, values), written, strict=True)):
        if checked:
            require_no_overlap(writable(array, checked.name), *inputs, *written[:i])

    run = _launch if first.place.on_gpu else _on_host
    run((eps, offset, bool(ring)), *written, *inputs)
    return query


def _read_angles(cos: Any, sin: Any, first: View, key_shape: tuple[int, ...]) -> list[View | None]:
    if cos is None and sin is None:
        return [None, None]
    if cos is None or sin is None:
        raise TypeError("cos and sin must both be arrays, or both be None")
    pair = [operands.floats(cos, "cos", first, True), operands.floats(sin, "sin", first, True)]
    rotated = operands.require_shape(pair[0], ("B", key_shape[1], "R")).shape[2]
    if rotated % 2 or rotated > key_shape[3]:
        raise ValueError(
            f"cos must have an even number of features, at most the {key_shape[3]} of a head, got "
            f"{rotated}"
        )
    operands.require_shape(pair[1], ("B", key_shape[1], rotated))
    return [operands.broadcast(each, (*key_shape[:2], rotated)) for each in pair]


def _on_host(constants: tuple[float, float, bool], *arrays: Any) -> None:
    query, keys, values, key, value, cos, sin, query_norm, key_norm, lengths = arrays
    eps, offset, ring = constants

    def prepared(heads: View, norm: View | None) -> Any:
        x = operands.on_host(heads)
        with np.errstate(all="ignore"):
            x = reference.rms_norm(x, operands.on_host(norm), eps, offset) if norm else x
            x = reference.rotate(x, operands.on_host(cos), operands.on_host(sin)) if cos else x
        return round_to(x, heads.dtype)

    if query:
        query.numpy()[...] = prepared(query, query_norm)
    reference.store(keys.numpy(), prepared(key, key_norm), lengths.numpy()[:, 0], ring)
    reference.store(values.numpy(), value.numpy(), lengths.numpy()[:, 0], ring)


_FIELDS = "query.from key.to value.to key.from value.from cos sin query.norm key.norm lengths"


@planned
def _launch(constants: tuple[float, float, bool], *views: Any) -> Plan:
    arrays = dict(zip(_FIELDS.split(), views, strict=True))
    (rows, tokens, _, features), cache = arrays["key.from"].shape, arrays["value.to"]
    numbers: dict[str, Any] = dict(zip(("eps", "norm_offset", "ring"), constants, strict=True))
    numbers |= {"tokens": tokens, "room": cache.shape[2]}
    all_heads = 0
    for kind in ("query", "key", "value"):
        heads, width = arrays[f"{kind}.from"].shape[2:] if arrays[f"{kind}.from"] else (0, 0)
        rotated = arrays["cos"].shape[2] if arrays["cos"] and kind != "value" else 0
        numbers |= {f"{kind}.heads": heads, f"{kind}.features": width, f"{kind}.rotated": rotated}
        all_heads += heads
    threads = operands.whole_warps((max(features, cache.shape[3]) + 1) // 2)
    grid, place = Grid(rows * tokens * all_heads, threads), (views[0] or views[1]).place
    return [operands.plan_launch(KERNEL, place, cache.dtype, grid, arrays, numbers)]
