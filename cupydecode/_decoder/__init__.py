"""`Decoder`. Stored results name this module."""

from .decoder import Decoder
from .results import Completion, DecoderState, Update

__all__ = ["Completion", "Decoder", "DecoderState", "Update"]
