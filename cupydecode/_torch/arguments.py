"""Turn what callers pass into what a custom op takes, in code that torch.compile can trace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def tensor(value: Any, logits: Tensor, dtype: Any = None) -> Any:
    """None, or a tensor beside the logits, which has `dtype` if it comes from a list."""
    if value is None:
        return None
    if isinstance(value, (list, tuple, int, float)):
        return torch.tensor(value, dtype=dtype, device=logits.device)
    return torch.as_tensor(value).detach().to(logits.device)


def integers(value: Any, logits: Tensor) -> Any:
    """Floats stay floats, for the call to refuse, but torch also takes an empty list for floats."""
    array = tensor(value, logits)
    return array.long() if isinstance(value, (list, tuple)) and not array.numel() else array


def mask(bitmask: Any, logits: Tensor) -> Any:
    """A list's integers become 32-bit words, and its booleans stay booleans."""
    array = integers(bitmask, logits)
    is_words = isinstance(bitmask, (list, tuple)) and array.dtype == torch.int64
    return array.to(torch.int32) if is_words else array


def real(value: Any, logits: Tensor) -> tuple[Tensor | None, float]:
    """A parameter as a tensor, or else as a number."""
    if isinstance(value, (int, float)):
        return None, float(value)
    return tensor(value, logits, torch.float64), 0.0


def whole(value: Any, logits: Tensor) -> tuple[Tensor | None, int]:
    if isinstance(value, int):
        return None, value
    return integers(value, logits), 0


def signed(seed: Any) -> Any:
    """Seeds as int64 holds them."""
    if isinstance(seed, (list, tuple)):
        return [signed(each) for each in seed]
    return seed - 2**64 if isinstance(seed, int) and seed > 2**63 - 1 else seed


def delivered(result: Tensor, out: Tensor | None, name: str) -> Tensor:
    """`result`, or `out` with a copy of it."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{name} must be {result.dtype}, got {out.dtype}")
    if out.shape != result.shape and out.shape != (*result.shape, 1):
        raise ValueError(f"{name} must have shape {list(result.shape)}, got {list(out.shape)}")
    return out.copy_(result.reshape(out.shape))


def delivered_fields(
    result: Any, out: Any, names: tuple[str, ...], optional: tuple[str, ...]
) -> Any:
    """As `delivered`, for a Sample or a Score. `out` may lack the `optional` fields."""
    if out is None:
        return result
    for name in names:
        if (array := getattr(result, name)) is not None:
            if getattr(out, name) is None and name not in optional:
                raise ValueError(f"out.{name} is None, but this call returns {name}")
            delivered(array, getattr(out, name), f"out.{name}")
    return out
