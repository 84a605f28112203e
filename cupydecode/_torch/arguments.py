"""Turn what callers pass into what a custom op takes, in code that torch.compile can trace."""

import math
from typing import Any

import torch
from torch import Tensor

from .._arguments.results import DTYPES
from .._params import Parameter


def tensor(value: Any, logits: Tensor, dtype: Any = None) -> Any:
    """None, or a tensor on the device of the logits. One that is made from a list has `dtype`."""
    if value is None:
        return None
    if isinstance(value, (list, tuple, int, float)):
        return torch.tensor(value, dtype=dtype, device=logits.device)
    return torch.as_tensor(value).detach().to(logits.device)


def integers(value: Any, logits: Tensor) -> Any:
    """As `tensor`, with integers for an empty list. Floats stay floats, for the op to refuse."""
    array = tensor(value, logits)
    return array.long() if isinstance(value, (list, tuple)) and not array.numel() else array


def mask(bitmask: Any, logits: Tensor) -> Any:
    """A list's integers become 32-bit words, and its booleans stay booleans."""
    array = integers(bitmask, logits)
    is_words = isinstance(bitmask, (list, tuple)) and array.dtype == torch.int64
    return array.to(torch.int32) if is_words else array


def tensor_or_number(value: Any, parameter: Parameter, logits: Tensor) -> tuple[Any, Any]:
    """A per-row parameter as an op takes it: a tensor and 0, or None and a number."""
    value = _normalised(value, parameter)
    if parameter.reader.kind is int:
        return (None, value) if isinstance(value, int) else (integers(value, logits), 0)
    if isinstance(value, (int, float)):
        return None, float(value)
    return tensor(value, logits, torch.float64), 0.0


def _normalised(value: Any, parameter: Parameter) -> Any:
    """Applies the default to None, makes 5.0 an integer, and wraps unsigned 64 bits into int64."""
    if isinstance(value, (list, tuple)):
        return [_normalised(each, parameter) for each in value]
    if value is None:
        return parameter.default
    if parameter.reader.kind is float:
        return value
    if isinstance(value, float) and value == int(value):
        value = int(value)
    if isinstance(value, int) and parameter.reader.high == math.inf and abs(value) >= 2**63:
        return 0  # This is a top_k that is off.
    wraps = isinstance(value, int) and parameter.reader.low < 0 and 2**63 <= value < 2**64
    return value - 2**64 if wraps else value


def copy_to_out(result: Tensor, out: Tensor | None, name: str) -> Tensor:
    """`result`, or `out` with a copy of it."""
    if out is None:
        return result
    if out.dtype != result.dtype:
        raise TypeError(f"{name} must be {result.dtype}, got {out.dtype}")
    if out.shape != result.shape and out.shape != (*result.shape, 1):
        raise ValueError(f"{name} must have shape {list(result.shape)}, got {list(out.shape)}")
    return out.copy_(result.reshape(out.shape))


def copy_fields_to_out(result: Any, out: Any) -> Any:
    """As `copy_to_out`, for a Sample or a Score."""
    if out is None:
        return result
    for name in DTYPES:
        if (array := getattr(result, name, None)) is not None:
            if getattr(out, name) is None and name not in result._OPTIONAL:
                raise ValueError(f"out.{name} is None, but this call returns {name}")
            copy_to_out(array, getattr(out, name), f"out.{name}")
    return out
