"""What torch.compile traces in place of each public call: a twin that ends in a custom op."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import functions

_TWINS = {
    "sample": functions.sample,
    "probabilities": functions.probabilities,
    "score": functions.score,
}


def twin(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None unless the call's logits are a tensor."""
    position = name.count(".")  # a method's come after `self`
    logits = args[position] if len(args) > position else kwargs.get("logits")
    return _TWINS[name] if isinstance(logits, Tensor) else None
