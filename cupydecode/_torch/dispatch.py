"""What torch.compile traces in place of a public call: a function that ends in a custom op."""

from typing import Any

from torch import Tensor

from . import functions, steps

_TRACEABLE = {
    "sample": functions.sample,
    "probabilities": functions.probabilities,
    "score": functions.score,
    "Decoder.step": steps.decoder_step,
    "Decoder.edit": steps.decoder_edit,
    "Decoder.verify": steps.decoder_verify,
    "BeamSearch.step": steps.beam_step,
}


def traceable(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The traceable form of a call, or None if its logits or its object's state are no tensors."""
    if "." in name:
        owner, args = args[0], args[1:]
        if not isinstance(owner._public_arrays[0], Tensor):
            return None
    logits = args[0] if args else kwargs.get("logits")
    return _TRACEABLE[name] if isinstance(logits, Tensor) else None
