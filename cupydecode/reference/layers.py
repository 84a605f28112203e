"""The definitions of `cupydecode.layers`. They compute in the dtype of their arguments."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import Activation

Array = NDArray[Any]
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def rms_norm(x: Array, weight: Array, eps: float, offset: float = 0.0) -> Array:
    mean_square = (x * x).sum(-1, keepdims=True) / x.shape[-1]
    return np.asarray(x / np.sqrt(mean_square + eps) * (weight + offset))


def activate(x: Array, activation: Activation) -> Array:
    if activation == Activation.RELU:
        return np.asarray(np.maximum(x, 0))
    if activation == Activation.GELU:
        return np.asarray(x / 2 * _erfc(-x / math.sqrt(2)), x.dtype)
    if activation == Activation.GELU_TANH:
        return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
    return np.asarray(x / (1 + np.exp(-x)))


def linear(
    x: Array, weight: Array, bias: Array | None, gate: Array | None, activation: Activation
) -> Array:
    y = x @ weight.T if bias is None else x @ weight.T + bias
    return np.asarray(y if gate is None else y * activate(x @ gate.T, activation))


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    """Rotates the first features of `x`, `[B, n, heads, D]`, by `cos` and `sin`, `[B, n, R]`."""
    half = cos.shape[-1] // 2
    first, second, rest = np.split(x, [half, 2 * half], axis=-1)
    turned = np.concatenate([-second, first], axis=-1)
    rotated = x[..., : 2 * half] * cos[:, :, None] + turned * sin[:, :, None]
    return np.concatenate([rotated, rest], axis=-1)


def store(cache: Array, new: Array, lengths: Array, ring: bool) -> None:
    """Writes `new`, `[B, n, G, D]`, into `cache`, `[B, G, S, D]`."""
    room = cache.shape[2]
    for row, length in enumerate(lengths.astype(np.int64).tolist()):
        for position, token in enumerate(new[row], length):
            if 0 <= position < room or (ring and position >= room > 0):
                cache[row, :, position % room] = token


def visible(lengths: Array | None, tokens: int, room: int, window: int | None) -> Array:
    """Says which positions each token may see, as a boolean `[B or 1, n, S]`."""
    if lengths is None:
        return np.ones((1, tokens, room), bool)
    last = lengths.astype(np.int64).astype(np.float64)[:, None, None] + np.arange(tokens)[:, None]
    distance = last - np.arange(room)
    return np.asarray((distance >= 0) & (distance < (window or math.inf)))


def attend(
    query: Array,
    keys: Array,
    values: Array,
    is_seen: Array,
    bias: Array | None,
    scale: float,
    softcap: float | None,
    sinks: Array | None,
) -> Array:
    """Attends one token's heads, `[H, D]`, over `keys` and `values`, `[G, S, D]`.

    `is_seen` is `[S]`, and `bias` is `[H, S]`.
    """
    heads, groups = len(query), len(keys)
    keys, values = keys[:, is_seen], values[:, is_seen]
    scores = query.reshape(groups, heads // groups, -1) @ keys.transpose(0, 2, 1) * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if bias is not None:
        bias = bias[:, is_seen].reshape(scores.shape)
        scores = np.where(bias == -np.inf, bias, scores + bias)
        if not np.isfinite(values).all():  # Each head then needs a copy without what it cannot see.
            is_hidden = (bias == -np.inf)[..., None]
            values = np.where(is_hidden, 0, values[:, None]).reshape(heads, *values.shape[1:])
            scores = scores.reshape(heads, 1, -1)

    sinks = np.full(heads, -np.inf, scores.dtype) if sinks is None else sinks
    scores = np.concatenate([scores, sinks.reshape(*scores.shape[:2], 1)], axis=-1)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=np.finfo(scores.dtype).min))
    total = weights.sum(-1, keepdims=True)
    return np.asarray(weights[..., :-1] @ values / np.where(total, total, 1)).reshape(heads, -1)
