"""`Decoder`. Stored results name this module."""

from .decoder import Completion, Decoder, DecoderState

__all__ = ["Completion", "Decoder", "DecoderState"]
