"""Says which tensors `cupydecode.layers` takes, and is faster on than torch's own operations."""

import functools
from typing import Any

import torch

from ..._constants import MAX_HEAD_FEATURES

MAX_TOKENS = 32  # cuBLAS is faster for a product of more tokens.
MAX_QUERIES = 64  # With more queries for each key head, reading the keys again costs too much.
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
# From this compute capability on, a card has tensor cores for the dtype.
_TENSOR_CORES = {torch.float16: (7, 5), torch.bfloat16: (8, 0), torch.float32: (8, 0)}


def are_alike(first: Any, *others: Any) -> bool:
    """Says whether all are plain tensors of one dtype, which no autocast would change."""
    if type(first) not in _PLAIN_TYPES or first.dtype not in _TENSOR_CORES:
        return False
    kind = first.device.type
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != first.dtype:
        return False
    return all(type(each) in _PLAIN_TYPES and each.dtype == first.dtype for each in others)


def can_multiply(first: Any, *others: Any) -> bool:
    """Says whether they are alike, and suit the tensor cores and loads of 16 bytes."""
    return (
        are_alike(first, *others)
        and _has_tensor_cores(first.dtype, first.device)
        and all(t.stride(-1) == 1 and t.shape[-1] * t.itemsize % 16 == 0 for t in (first, *others))
    )


def are_heads(*tensors: Any) -> bool:
    return all(each.dim() == 4 and 0 < each.shape[3] <= MAX_HEAD_FEATURES for each in tensors)


@functools.cache
def _has_tensor_cores(dtype: Any, device: Any) -> bool:
    is_cuda = device.type == "cuda"
    return bool(not is_cuda or torch.cuda.get_device_capability(device) >= _TENSOR_CORES[dtype])
