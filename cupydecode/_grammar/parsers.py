"""Compiles a grammar, and hands out llguidance's parsers for it.

Copying a parser is far quicker than compiling one, but all copies share one lexer. They take turns
to use it, and if one of them passes its limits, it fails for all. So a batch is spread over several
originals, and a `Matcher` whose copy fails tries again with a parser of its own.
"""

import sys
import threading
import time
import weakref
from concurrent.futures import Future
from typing import Any

# llguidance would otherwise allow only one way to split a fixed text into tokens.
_ANY_TOKENISATION = '\n%llguidance {"no_forcing": true}\n'
# The compiler recurses along chains of references and rules, and an overflow would end the process.
# This is enough for the largest grammar that `Grammar` accepts. Only the part in use takes memory.
_STACK_BYTES = 255 * 2**20 if sys.platform == "win32" else 2**30  # Windows allows no more.
_STACK_LOCK = threading.Lock()
_MAX_ITEMS = 10_000  # The parser follows four items for each optional property that may come next.
# Another original is compiled once each has this many users, up to a number and a total time.
_USERS_EACH, _MOST_ORIGINALS, _MOST_SECONDS = 2, 32, 0.25


def llguidance() -> Any:
    try:
        import llguidance
    except ModuleNotFoundError as error:
        raise ImportError(
            "a Grammar needs llguidance: install cupydecode's grammar extra."
        ) from error
    return llguidance


class Original:
    """A parser that has read nothing, and the objects that hold a copy of it."""

    def __init__(self, parser: Any) -> None:
        self.parser, self.has_failed = parser, False
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()


class Parsers:
    """Serves one grammar and one vocabulary. A fault raises ValueError with llguidance's words."""

    def __init__(self, tokenizer: Any, lark: str) -> None:
        self._tokenizer, self._lark = tokenizer, lark
        self._originals: list[Original] = []
        self._seconds = 0.0

    def least_used(self, most: int) -> Original:
        """Chooses among the first `most`, since a lexer gets quicker the more it is used."""
        originals = self._originals = [each for each in self._originals if not each.has_failed]
        least = min(originals[:most], key=lambda each: len(each.users), default=None)
        is_enough = len(originals) >= min(most, _MOST_ORIGINALS) or self._seconds > _MOST_SECONDS
        if least and (is_enough or len(least.users) < _USERS_EACH):
            return least
        start, original = time.perf_counter(), Original(self.compile())
        self._seconds += time.perf_counter() - start
        originals.append(original)
        return original

    def compile(self) -> Any:
        """Returns a parser that shares nothing."""
        library, source = llguidance(), self._lark + _ANY_TOKENISATION
        limits = library.LLParserLimits(max_items_in_row=_MAX_ITEMS, verbose_errors=False)
        job: Future[Any] = Future()

        def run() -> None:
            try:
                job.set_result(
                    library.LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
                )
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
