"""Attention and its mask for a few new tokens over a `FixedCache`, as transformers' plug-ins."""

from __future__ import annotations

import functools
from typing import Any

import torch
import transformers

# A fused kernel gives each head of each row one block, which reads all of its keys while most of
# the GPU idles. So matrix products take many keys, in pieces.
MANY_KEYS, PIECE = 512, 256


def implementation(usual: str) -> str:
    """The name of the attention that stands in for `usual`. Only sdpa ignores a soft cap."""
    return "cupydecode_uncapped" if usual == "sdpa" else "cupydecode"


def mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    attention_mask: Any,
    dtype: Any,
    device: Any,
    q_offset: Any = 0,
    **_: Any,
) -> Any:
    """Additive, `[rows, 1, q_length, kv_length]`. Under self-attention `q_offset` is by row."""
    arange = functools.partial(torch.arange, device=device)
    rows, keys = arange(batch_size).view(-1, 1, 1, 1), arange(kv_length)
    if torch.is_tensor(q_offset):
        queries = q_offset.view(-1, 1, 1, 1) + arange(q_length)[:, None]
        last = queries[:, :, -1:]
        keys = last - (last - keys) % kv_length  # the position in each slot, negative if none
        allowed = mask_function(rows, 0, queries, keys) & (keys >= 0) & attention_mask[rows, keys]
    else:
        allowed = attention_mask[:, None, None].expand(-1, 1, q_length, -1)
    lowest = torch.full(allowed.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
    return lowest.masked_fill_(allowed, 0)


def attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Any = None,
    **_: Any,
) -> tuple[Any, None]:
    rows, heads, length, size = query.shape
    kv_heads, bias = key.shape[1], attention_mask
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    # The heads that share keys become more queries of one head, so that no key is copied.
    query = query.reshape(rows, kv_heads, -1, size)
    if bias is not None and kv_heads < heads and length > 1:
        bias = bias.repeat(1, 1, heads // kv_heads, 1)

    keys = key.shape[2]
    is_long = bias is not None and keys >= MANY_KEYS
    if softcap is None and not is_long:
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, dropout, scale=scaling
        )
    else:
        scores = _product(query, key.mT) * (size**-0.5 if scaling is None else scaling)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        weights = torch.nn.functional.dropout((scores + bias).softmax(-1), dropout)
        piece = PIECE if keys % PIECE == 0 else keys
        weights = weights.unflatten(3, (-1, piece)).transpose(2, 3)
        weights = weights.to(value.dtype, memory_format=torch.contiguous_format)
        output = _product(weights, value.unflatten(2, (-1, piece))).sum(2).to(value.dtype)
    return output.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None


def _product(left: Any, right: Any) -> Any:
    """On a GPU, 16-bit factors give float32, as they do inside a fused kernel."""
    wide = {"out_dtype": torch.float32} if right.is_cuda and right.itemsize == 2 else {}
    with torch.autocast(right.device.type, enabled=False):
        product = torch.bmm(left.to(right.dtype).flatten(0, -3), right.flatten(0, -3), **wide)
    return product.unflatten(0, left.shape[:-2])


def _uncapped(*args: Any, softcap: float | None = None, **kwargs: Any) -> tuple[Any, None]:
    return attend(*args, **kwargs)


for _usual, _function in (("eager", attend), ("sdpa", _uncapped)):
    transformers.AttentionInterface.register(implementation(_usual), _function)
    transformers.AttentionMaskInterface.register(implementation(_usual), mask)
