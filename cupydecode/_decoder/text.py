"""A request's output as text, and its stop strings."""

import codecs
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import MAX_STOP_BYTES, Finish
from .._params import SamplingParams
from .._requests.requests import Request
from ..reference.thinking import Thinking
from .token_bytes import TokenTable

AUTOMATON_BYTES = 11 * MAX_STOP_BYTES // 8


def output_bytes(table: Sequence[bytes], tokens: list[int], end_ids: Sequence[int]) -> bytes:
    return b"".join([table[token] for token in tokens if token not in end_ids])


class StopStrings:
    """A request's stop strings, as UTF-8."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [string.encode() for string in strings]
        self._prefixes = {each[:n] for each in self._strings for n in range(1, len(each))}
        self.inner_bytes = {prefix[-1] for prefix in self._prefixes}
        self._longest = max(map(len, self._strings)) - 1

    def partial_match_length(self, data: bytes) -> int:
        """How many bytes at the end of `data` may yet become a stop string."""
        for count in range(min(len(data), self._longest), 0, -1):
            if data[-count:] in self._prefixes:
                return count
        return 0

    def cut_at_stop(self, data: bytes, newest: int) -> bytes:
        """`data` up to the stop string that is completed first by its `newest` bytes.

        If the same byte completes several, the longest counts.
        """
        found = [
            (start + len(each), start)
            for each in self._strings
            if (start := data.find(each, max(len(data) - newest - len(each) + 1, 0))) >= 0
        ]
        return data[: min(found)[1]] if found else data

    def automaton(self, output: bytes) -> list[int]:
        """An `Automaton` (kernels/rules/stop_strings.cuh) that has read `output`."""
        if not output:
            return self._fresh_automaton
        state = [output.endswith(each[: n + 1]) for each in self._strings for n in range(len(each))]
        words = _words(np.array([state]))
        return self._fresh_automaton[: -len(words)] + words

    @functools.cached_property
    def _fresh_automaton(self) -> list[int]:
        data = np.frombuffer(b"".join(self._strings), np.uint8)
        lasts = np.isin(np.arange(len(data)) + 1, np.cumsum([len(each) for each in self._strings]))
        planes = np.unpackbits(data[None], axis=0, bitorder="little")
        return _words(np.vstack([planes, np.roll(lasts, 1), lasts, np.zeros_like(lasts)]))


def _words(bits: NDArray[Any]) -> list[int]:
    padded = np.pad(bits, [(0, 0), (0, MAX_STOP_BYTES - bits.shape[1])])
    return list(np.packbits(padded, axis=1, bitorder="little").view("<i4").ravel().tolist())


# Most of a server's requests have the same stop strings.
cached_stop_strings = functools.lru_cache(maxsize=256)(StopStrings)


class Detokenizer:
    """Turns one request's tokens into text, holding back the bytes of an unfinished character."""

    __slots__ = ("_end_ids", "_shown", "held")

    def __init__(self, table: TokenTable, params: SamplingParams) -> None:
        self._shown = table.plain if params.skip_special_tokens else table.with_special
        self._end_ids = params.end_ids
        self.held: Any = b""  # This is all of its state, and is immutable.

    def decode(self, tokens: list[int], finish: int) -> str:
        """The text that is final after these tokens. `finish` is the request's state after them."""
        data = self.held + self._bytes(tokens)
        text, used = codecs.utf_8_decode(data, "replace", finish != _RUNNING)
        self.held = data[used:]
        return text

    def _bytes(self, tokens: list[int]) -> bytes:
        if len(tokens) == 1 and tokens[0] not in self._end_ids:  # Most polls bring one token.
            return self._shown[tokens[0]]
        return output_bytes(self._shown, tokens, self._end_ids)


class StoppingDetokenizer(Detokenizer):
    """Also holds back what may become a stop string, and cuts the text before one.

    Stop strings match special tokens that the text may not show. So it keeps the `recent` tokens,
    which a match may have begun in, to tell how much of the text that match covers.
    """

    __slots__ = ("_matched", "_stops")

    def __init__(self, table: TokenTable, params: SamplingParams, thinking: Thinking | None):
        super().__init__(table, params)
        self._matched, self._stops = table.with_special, cached_stop_strings(params.stop_strings)
        self.held = b"", [], None if params.stop_in_thinking else thinking

    def decode(self, tokens: list[int], finish: int) -> str:
        data, recent, thinking = self.held
        if len(tokens) == 1 and finish == _RUNNING and not (recent or thinking):
            piece = self._matched[token := tokens[0]]
            if piece and piece[-1] not in self._stops.inner_bytes and token not in self._end_ids:
                # In this usual case, no stop string has begun.
                text, used = codecs.utf_8_decode(data := data + self._shown[token], "replace")
                self.held = data[used:], recent, None
                return text
        data, recent, stops = data + self._bytes(tokens), recent + tokens, self._stops
        if thinking:
            thinking = thinking.after(*tokens)
            recent = recent[max(len(recent) - (thinking.length - thinking.stops_from), 0) :]
        tail, count = output_bytes(self._matched, recent, self._end_ids), 0
        if finish == _RUNNING and tail and tail[-1] in stops.inner_bytes:
            count = stops.partial_match_length(tail)
        elif finish == _STOP:
            count = len(tail) - len(stops.cut_at_stop(tail, len(self._matched[tokens[-1]])))
        recent, count = self._last_bytes(recent, count) if count else ([], 0)
        text, used = codecs.utf_8_decode(data[: len(data) - count], "replace", finish != _RUNNING)
        self.held = data[used:], recent, thinking
        return text

    def _last_bytes(self, tokens: list[int], count: int) -> tuple[list[int], int]:
        """The tokens that hold the last `count` matched bytes, and how many of those are shown."""
        found, shown = [], 0
        for token in reversed(tokens):
            if count <= 0:
                break
            if self._matched[token] and token not in self._end_ids:
                found.append(token)
                shown += min(len(self._shown[token]), count)
                count -= len(self._matched[token])
        return found[::-1], shown


def detokenizer(table: TokenTable, request: Request[SamplingParams]) -> Detokenizer:
    params = request.params
    if params.stop_strings:
        return StoppingDetokenizer(table, params, request.thinking)
    return Detokenizer(table, params)


_RUNNING, _STOP = Finish.RUNNING.value, Finish.STOP.value  # Looking up an enum's member is slow.
