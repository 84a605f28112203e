"""Structured output on llguidance: grammars, and the masks of the tokens that they allow."""

from .grammar import Grammar
from .matcher import Block, Matcher, append_tokens, fill_masks
from .vocabulary import Vocabulary, mask_words, vocabulary_of

__all__ = [
    "Block",
    "Grammar",
    "Matcher",
    "Vocabulary",
    "append_tokens",
    "fill_masks",
    "mask_words",
    "vocabulary_of",
]
