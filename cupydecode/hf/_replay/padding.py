"""Pads a batch to one of a few sizes, so that calls with different numbers of rows share graphs.

The extra rows repeat the last request, in the model and in the sampler. So they bring in no other
experts, and change no maximum over the whole batch, such as a quantiser's scale.
"""

from typing import Any

import torch

from . import model_types
from .cache_layers import is_supported, layers_with_keys, split_cache, states_of

_SMALL_SIZES = (1, 2, 4, 6, 8, 12, 16)
MAX_PADDING_BYTES = 2**28  # Each step reads the extra rows of the cache, so they may take this.
# These adapters treat each row by itself. Others, such as Lily, take a mean over the batch.
_ROWWISE_ADAPTERS = "LORA", "IA3"


def can_pad(model: Any) -> bool:
    """Says whether the model is known to give its rows the same logits beside repeated ones."""
    configs = (vars(module).get("peft_config", {}).values() for module in model.modules())
    is_rowwise = all(each.peft_type in _ROWWISE_ADAPTERS for some in configs for each in some)
    return is_rowwise and bool(model_types.support(model))


def padded_rows(rows: int, beams: int, cache: Any) -> int:
    """Returns how many rows a graph runs for `rows`, which is at most a third more."""
    requests = rows // beams
    step = 1 << max((requests - 1).bit_length() - 3, 0)
    size = next((each for each in _SMALL_SIZES if each >= requests), -(-requests // step) * step)
    if size == requests or not is_supported(cache):
        return rows
    tensors = [*states_of(split_cache(cache)[0]).values()]
    for part in split_cache(cache):
        tensors += [each for layer in layers_with_keys(part) for each in (layer.keys, layer.values)]
    extra_bytes = sum(each.nbytes for each in tensors) // requests * (size - requests)
    return size * beams if extra_bytes <= MAX_PADDING_BYTES else rows


def pad_rows(tensor: Any, rows: int, beams: int, axis: int = 0) -> Any:
    """Repeats the last request's rows until the axis has `rows`."""
    if not (missing := rows - tensor.shape[axis]):
        return tensor
    return torch.cat([tensor] + [tensor.narrow(axis, -beams, beams)] * (missing // beams), axis)
