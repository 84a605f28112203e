"""Runs the modules of a model's copy on `cupydecode.layers`, where that is known to be equal.

No family has code of its own. A module's children say which `Piece` may stand in for its forward,
and a `Probe` of that very module then says whether it does, and in which variant.
"""

import functools
from typing import Any

from ..attention import REPLACEMENT
from .attention import SelfAttention, attend
from .feed_forward import Experts, GatedMlp
from .layer import DecoderLayer
from .piece import Fusion
from .products import Linear, RmsNorm

__all__ = ["Fusion", "fuse"]
_PIECES = Linear, RmsNorm, GatedMlp, Experts, SelfAttention, DecoderLayer


def fuse(model: Any) -> Fusion:
    """Changes the model in place. Each piece is checked when a step first reaches it."""
    fusion = Fusion([name for name, _ in model.named_modules()])
    for name, module in model.named_modules():
        note_use = functools.partial(fusion.used.add, name)
        vars(module)[REPLACEMENT] = functools.partial(attend, note_use)
        kind = next((each for each in _PIECES if each.may_replace(module)), None)
        if kind and "forward" not in vars(module):
            module.forward = kind(module, note_use, fusion.verdicts)
    return fusion
