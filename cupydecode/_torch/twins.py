"""What torch.compile traces in place of each public call: a twin that ends in a custom op."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from . import functions, steps

_TWINS = {
    "sample": functions.sample,
    "probabilities": functions.probabilities,
    "score": functions.score,
    "Decoder.step": steps.decoder_step,
    "Decoder.verify": steps.decoder_verify,
    "BeamSearch.step": steps.beam_step,
}


def twin(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """None unless the call's logits are a tensor, and so is a method's state."""
    if "." in name:
        owner, args = args[0], args[1:]
        if not isinstance(owner._exposed[0], Tensor):
            return None
    logits = args[0] if args else kwargs.get("logits")
    return _TWINS[name] if isinstance(logits, Tensor) else None
