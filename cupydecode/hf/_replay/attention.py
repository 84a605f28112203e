"""Attention and its mask for a few new tokens over a `FixedCache`, registered in transformers."""

import functools
from typing import Any

import torch
import transformers
from transformers.masking_utils import causal_mask_function

from . import CannotReplay

# A fused kernel gives each head of each row one block, which reads all of its keys while most of
# the GPU idles. So many keys go through matrix products, which take them in splits.
MIN_KEYS_TO_SPLIT, KEYS_PER_SPLIT = 512, 256
# In this attribute a module may have a function that attends for it, or returns None to decline.
REPLACEMENT = "_cupydecode_attend"
# These arguments change no value. The mask already shows the window, the keys that an indexer has
# chosen and causality. The others are for the rest of the model or choose between equal ways.
_NO_EFFECT = {
    *("sliding_window", "indices", "is_causal", "position_ids", "use_cache", "logits_to_keep"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_router_logits"),
}
_NO_EFFECT_ON_MASKS = {
    *("kv_offset", "local_size", "config", "use_vmap"),
    *("allow_is_causal_skip", "allow_is_bidirectional_skip"),
}


def replacement_for(implementation: str) -> str:
    """Names the attention that replaces `implementation`. sdpa ignores soft caps and sinks."""
    return "cupydecode_sdpa" if implementation == "sdpa" else "cupydecode"


def mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    attention_mask: Any,
    dtype: Any,
    device: Any,
    q_offset: Any = 0,
    **others: Any,
) -> Any:
    """Returns an additive mask, `[rows, 1, q_length, kv_length]`, or None if it hides nothing."""
    _refuse_unknown(others, _NO_EFFECT_ON_MASKS)
    if attention_mask is None and not torch.is_tensor(q_offset):
        return None
    arange = functools.partial(torch.arange, device=device)
    if torch.is_tensor(q_offset):  # This is self-attention, whose offset is on the device.
        keys, queries = arange(kv_length), q_offset.view(-1, 1, 1, 1)
        if q_length > 1:
            queries = queries + arange(q_length)[:, None]
        if mask_function is causal_mask_function and attention_mask.shape[1] == kv_length:
            allowed = (keys <= queries) & attention_mask[:, None, None]  # This saves launches.
        else:
            rows, last = arange(batch_size).view(-1, 1, 1, 1), queries[:, :, -1:]
            # This is the position at each index of the cache, and is negative if there is none.
            keys = last - (last - keys) % kv_length
            allowed = mask_function(rows, 0, queries, keys) & (keys >= 0)
            allowed = allowed & attention_mask[rows, keys]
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
    s_aux: Any = None,
    **others: Any,
) -> tuple[Any, None]:
    """`s_aux` has each head's sink: one more score in its softmax, which has no value."""
    _refuse_unknown(others, _NO_EFFECT)
    bias = attention_mask
    if bias is not None and not bias.is_floating_point():
        raise CannotReplay("it makes a mask of its own for attention")
    if position_bias is not None:
        bias = position_bias if bias is None else position_bias + bias
    if not dropout and (replacement := getattr(module, REPLACEMENT, None)):
        output = replacement(query, key, value, bias, scale=scaling, softcap=softcap, sinks=s_aux)
        if output is not None:
            return output, None

    rows, heads, length, size = query.shape
    kv_heads = key.shape[1]
    # The heads that share keys become more queries of one head, so that no key is copied.
    query = query.reshape(rows, kv_heads, -1, size)
    if bias is not None and bias.shape[1] > 1:
        bias = bias.expand(-1, -1, length, -1).reshape(len(bias), kv_heads, query.shape[2], -1)
    elif bias is not None and kv_heads < heads and length > 1:
        bias = bias.repeat(1, 1, heads // kv_heads, 1)

    keys = key.shape[2]
    is_long = bias is not None and keys >= MIN_KEYS_TO_SPLIT and _is_precise(key)
    # Without its math backend, torch may have no kernel that takes these arguments.
    if softcap is None and s_aux is None and not is_long and _has_math_backend():
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias, dropout, scale=scaling
        )
    else:
        scale = size**-0.5 if scaling is None else scaling
        # In 16 bits, the product could overflow before it is scaled.
        scores = _bmm(query, key.mT) * scale if _is_precise(key) else _bmm(query * scale, key.mT)
        if softcap is not None:
            scores = (scores / softcap).tanh() * softcap
        scores = scores if bias is None else scores + bias
        if s_aux is not None:
            sinks = s_aux.view(heads, 1).expand(-1, length).reshape(kv_heads, -1, 1)
            scores = torch.cat([scores, sinks.expand(rows, -1, -1, -1)], dim=-1)
        weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))
        weights = torch.nn.functional.dropout(weights[..., :keys], dropout)
        full, quarter = KEYS_PER_SPLIT, KEYS_PER_SPLIT // 4
        split = full if keys % full == 0 else quarter if keys % quarter == 0 else keys
        weights = weights.unflatten(3, (-1, split)).transpose(2, 3)
        weights = weights.to(value.dtype, memory_format=torch.contiguous_format)
        output = _bmm(weights, value.unflatten(2, (-1, split))).sum(2).to(value.dtype)
    return output.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None


def _refuse_unknown(arguments: dict[str, Any], known: set[str]) -> None:
    for name, value in arguments.items():
        if value is not None and name not in known:
            raise CannotReplay(
                f"its attention takes {name}, which the graph's attention does not have"
            )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_math_backend() -> bool:
    return bool(torch.backends.cuda.math_sdp_enabled())


def _is_precise(factor: Any) -> bool:
    """Says whether products of `factor` keep float32's precision, as they do in a fused kernel."""
    if factor.itemsize > 2:
        return True
    return bool(factor.is_cuda and _has_float32_output(factor.dtype, factor.device))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_float32_output(dtype: Any, device: Any) -> bool:
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return bool(torch.cuda.get_device_capability(device)[0] >= 8)


def _bmm(left: Any, right: Any) -> Any:
    wide = {"out_dtype": torch.float32} if right.itemsize == 2 and _is_precise(right) else {}
    with torch.autocast(right.device.type, enabled=False):
        product = torch.bmm(left.to(right.dtype).flatten(0, -3), right.flatten(0, -3), **wide)
    return product.unflatten(0, left.shape[:-2])


def _as_sdpa(*args: Any, softcap: Any = None, s_aux: Any = None, **kwargs: Any) -> tuple[Any, None]:
    return attend(*args, **kwargs)


for _name, _function in (("eager", attend), ("sdpa", _as_sdpa)):
    transformers.AttentionInterface.register(replacement_for(_name), _function)
    transformers.AttentionMaskInterface.register(replacement_for(_name), mask)
