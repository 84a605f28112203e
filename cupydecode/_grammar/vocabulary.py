"""A vocabulary as llguidance reads it, and the compiling of grammars for it."""

import functools
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from .._constants import SLAB

# llguidance would otherwise allow only one way to split a fixed text into tokens.
_ANY_TOKENISATION = '\n%llguidance {"no_forcing": true}\n'
# The compiler recurses along chains of references and rules, and an overflow would end the process.
# This is enough for the largest grammar that `Grammar` accepts. Only the part in use takes memory.
_STACK_BYTES = 255 * 2**20 if sys.platform == "win32" else 2**30  # Windows allows no more.
_STACK_LOCK = threading.Lock()
_MAX_ITEMS = 10_000  # The parser follows four items for each optional property that may come next.
_SPECIAL = b"\xff"  # To llguidance, this byte marks a special token. No UTF-8 text has it.


def llguidance() -> Any:
    try:
        import llguidance
    except ModuleNotFoundError as error:
        raise ImportError(
            "a Grammar needs llguidance: install cupydecode's grammar extra."
        ) from error
    return llguidance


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
        self._compiled = functools.lru_cache(maxsize=64)(functools.partial(_compile, tokenizer))

    def parser(self, lark: str) -> Any:
        """Returns a new `LLMatcher`, or raises ValueError with llguidance's message."""
        return self._compiled(lark).deep_copy()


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


def _compile(tokenizer: Any, lark: str) -> Any:
    library = llguidance()
    limits = library.LLParserLimits(max_items_in_row=_MAX_ITEMS, verbose_errors=False)
    job: Future[Any] = Future()

    def run() -> None:
        try:
            source = lark + _ANY_TOKENISATION
            job.set_result(library.LLMatcher(tokenizer, source, log_level=0, limits=limits))
        except BaseException as error:
            job.set_exception(error)

    with _STACK_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:  # An executor would refuse work once the main thread has ended, as a server's may.
            threading.Thread(target=run, name="cupydecode-grammar").start()
        finally:
            threading.stack_size(usual)
    parser = job.result()
    if parser.is_error():
        raise ValueError(parser.get_error())
    return parser
