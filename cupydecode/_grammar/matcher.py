"""Follows one sequence's tokens through a grammar, and says which ids may come next."""

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .grammar import Grammar
from .parsers import Original, llguidance
from .vocabulary import Vocabulary

# For fewer than these, waking the threads takes longer than it saves.
_FEWEST_MASKS_FOR_THREADS, _FEWEST_TOKENS_FOR_THREADS = 12, 48
# llguidance limits the lexer's work between two masks, so a long text needs some along the way.
_MOST_TOKENS_AT_ONCE = 64


class Block(NamedTuple):
    """The block of thinking that may come before the grammar's text."""

    opener: list[int]  # An output that starts with these opens it. If it is open, there are none.
    closers: Sequence[Sequence[int]]
    prompt_tail: Sequence[int]  # A closer may begin in these last ids of the prompt.


class Matcher:
    """Holds llguidance's parser after `tokens`. It can go back, to drop drafts or change beams.

    Tokens that break the grammar do no harm to the parser. Nothing is allowed after them.
    """

    def __init__(
        self,
        grammar: Grammar,
        vocabulary: Vocabulary,
        end_ids: Sequence[int],
        block: Block | None,
        batch_size: int,
    ) -> None:
        self._parsers = vocabulary.parsers(grammar._lark)
        original = self._parsers.least_used(
            batch_size if batch_size >= _FEWEST_MASKS_FOR_THREADS else 1
        )
        original.users.add(self)
        self._original: Original | None = original  # This is None once it has its own parser.
        self._parser = original.parser.deep_copy()
        self._end_ids, self._block = frozenset(end_ids), block
        self.tokens: list[int] = []
        # The grammar's text starts at this index, which is None while the block is open.
        self._start = None if block and not block.opener else 0
        self._taken = 0  # The parser has taken this many tokens from there on.
        self._is_sound = True  # This is false after a call that Ctrl-C interrupted.

    def follow(self, tokens: Sequence[int]) -> None:
        """Moves to after `tokens`, which may differ anywhere from the last ones."""
        keep, known = len(self.tokens), self.tokens
        if tokens[:keep] != known:
            pairs = enumerate(zip(tokens, known, strict=False))
            keep = next((i for i, (new, old) in pairs if new != old), min(len(tokens), keep))
        self.replace(keep, tokens[keep:])

    def replace(self, keep: int, more: Sequence[int]) -> None:
        """Moves to after the first `keep` of its tokens and then `more`, all in the vocabulary."""
        tokens = self.tokens
        if not self._is_sound or self._parser.is_error():  # A draft may have passed its limits.
            more, keep = [*tokens[:keep], *more], 0
            if self._original:
                self._original.has_failed |= self._parser.is_error()
            self._parser, self._original, self._taken = self._parsers.compile(), None, 0
        self._is_sound = False
        tokens[keep:] = more
        start = self._text_start(self._block, keep) if self._block else 0
        kept = 0 if start is None or start != self._start else max(keep - start, 0)
        if kept < self._taken:
            self._parser.rollback(self._taken - kept)
            self._taken = kept
        if start is not None and (text := tokens[start + self._taken :]):
            if not self._end_ids.isdisjoint(text):  # An end id is never text, even if it has bytes.
                text = text[: min(map(text.index, self._end_ids.intersection(text)))]
            self._consume(text)
        self._start, self._is_sound = start, True
        self._retry_alone()

    def first_refused(self) -> int | None:
        """Returns the index of the first token that the grammar does not allow, if there is one."""
        if self._start is None or (index := self._start + self._taken) == len(self.tokens):
            return None
        has_ended = self.tokens[index] in self._end_ids and self._parser.is_accepting()
        return None if has_ended or self._next_of_opener() is not None else index

    @property
    def error(self) -> str:
        """Says why llguidance has failed, if it has. The text may have passed one of its limits."""
        error = str(self._parser.get_error()).removesuffix("\n<non-verbose/>")
        return "the vocabulary has no token that may follow" if "NoExtension" in error else error

    def _consume(self, text: list[int]) -> None:
        """Gives the parser as many of these tokens as it takes."""
        for first in range(0, len(text), _MOST_TOKENS_AT_ONCE):
            if first:
                self._parser.compute_bitmask()
            part = text[first : first + _MOST_TOKENS_AT_ONCE]
            self._taken += (count := self._parser.try_consume_tokens(part))
            if count < len(part):
                if self._original:  # A failed lexer refuses all, and says so only in a mask.
                    self._parser.compute_bitmask()
                return

    def _retry_alone(self) -> bool:
        """If a copy has failed, follows the tokens again with a new parser, and returns True."""
        if is_retried := bool(self._original and self._parser.is_error()):
            self.replace(len(self.tokens), [])
        return is_retried

    def _text_start(self, block: Block, keep: int) -> int | None:
        tokens, opened = self.tokens, len(block.opener)
        if tokens[:opened] != block.opener:
            return 0
        if self._start and self._start <= keep:
            return self._start
        for end in range(max(keep, opened) + 1, len(tokens) + 1):
            for closer in block.closers:
                if closer[-1] == tokens[end - 1]:
                    recent = [*block.prompt_tail, *tokens[max(end - len(closer), 0) : end]]
                    if recent[-len(closer) :] == list(closer):
                        return end
        return None

    def _next_of_opener(self) -> int | None:
        opener, count = self._block.opener if self._block else [], len(self.tokens)
        return opener[count] if count < len(opener) and opener[:count] == self.tokens else None


def append_tokens(jobs: Sequence[tuple[Matcher, int]]) -> None:
    """Moves each matcher past one more token. For many, this is quicker than `replace`."""
    plain, parsers = [], []
    for matcher, token in jobs:
        tokens, is_usual = matcher.tokens, matcher._is_sound and not matcher._block
        if is_usual and matcher._taken == len(tokens) and token not in matcher._end_ids:
            matcher._is_sound = False
            tokens.append(token)
            plain.append(matcher)
            parsers.append((matcher._parser, token))
        else:
            matcher.replace(len(tokens), [token])
    if len(parsers) >= _FEWEST_TOKENS_FOR_THREADS:
        results = _threads(os.getpid()).consume_token_par(parsers)
    else:
        results = [parser.consume_token(token) for parser, token in parsers]
    for matcher, is_taken in zip(plain, results, strict=True):
        if is_taken:
            matcher._taken, matcher._is_sound = matcher._taken + 1, True
        else:  # The token has ruined the parser.
            matcher.replace(len(matcher.tokens), [])


def fill_masks(jobs: Sequence[tuple[Matcher, int]], masks: NDArray[np.int32]) -> None:
    """Writes each matcher's mask to its row of `masks`, which is contiguous.

    `mask_words` gives the layout. The row of a matcher that has failed is all zeros.
    """
    parsing: dict[Original | None, list[tuple[Any, int]]] = {}
    for matcher, row in jobs:
        if matcher._start is None:  # A block of thinking may hold anything but an end.
            masks[row, :-4], masks[row, -4:] = -1, 0
        elif matcher._start + matcher._taken == len(matcher.tokens):
            parsing.setdefault(matcher._original, []).append((matcher._parser, row))
        else:
            masks[row] = 0
            masks[row, -4] = matcher.first_refused() is None and matcher._next_of_opener() is None

    # A thread takes neighbouring parsers, so those that share a lexer are kept together.
    parsers = [*itertools.chain.from_iterable(parsing.values())]
    address, size = masks.ctypes.data, 4 * masks.shape[1]
    if len(parsers) >= _FEWEST_MASKS_FOR_THREADS:
        _threads(os.getpid()).unsafe_compute_mask_ptr(parsers, address, size, len(masks))
    else:
        for parser, row in parsers:
            parser.unsafe_compute_mask_ptr(address + row * size, size)
    for matcher, row in jobs:
        if matcher._parser.is_error():  # llguidance has allowed the end, as if all were well.
            masks[row] = 0
            if matcher._retry_alone():
                fill_masks([(matcher, row)], masks)
        if matcher._block and (token := matcher._next_of_opener()) is not None:
            masks[row].view(np.uint8)[token // 8] |= 1 << token % 8


@functools.cache
def _threads(process: int) -> Any:
    """A forked process needs threads of its own."""
    return llguidance().LLExecutor()
