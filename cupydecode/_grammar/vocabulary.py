"""A vocabulary as llguidance reads it."""

import functools
from collections.abc import Sequence

from .._constants import SLAB
from .parsers import Parsers, llguidance

_SPECIAL = b"\xff"  # To llguidance, this byte marks a special token. No UTF-8 text has it.


def mask_words(vocab_size: int) -> int:
    """A mask has a bit for each id of whole slabs, and then four words.

    The first bit of those four says whether the text may end.
    """
    return -(-vocab_size // SLAB) * SLAB // 32 + 4


class Vocabulary:
    """A token without bytes is never allowed. Requests differ in their end ids, so none is here."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        library = llguidance()
        self.size, self.words = len(token_bytes), mask_words(len(token_bytes))
        table = _Table([b"" if _SPECIAL in piece else piece for piece in token_bytes], self.words)
        tokenizer = library.LLTokenizer(library.TokenizerWrapper(table))
        # This gives the `Parsers` of a grammar's Lark.
        self.parsers = functools.lru_cache(maxsize=64)(functools.partial(Parsers, tokenizer))


@functools.lru_cache(maxsize=4)
def vocabulary_of(token_bytes: tuple[bytes, ...]) -> Vocabulary:
    """Building one takes some tenths of a second, so decoders with equal tokens share it."""
    return Vocabulary(token_bytes)


class _Table:
    """Has what llguidance reads of a tokenizer. Its end token is the bit after the slabs."""

    bos_token_id = None

    def __init__(self, pieces: list[bytes], words: int) -> None:
        self.tokens = pieces + [b""] * (32 * words - len(pieces))
        self.eos_token_id = 32 * (words - 4)
        self.tokens[self.eos_token_id] = _SPECIAL + b"end"

    def __call__(self, text: bytes) -> list[int]:
        return []  # Text is split into tokens only to force them.
