"""A request's output as text, and its stop strings."""

import codecs
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import MAX_STOP_BYTES, Finish
from .._params import SamplingParams

AUTOMATON_BYTES = 11 * MAX_STOP_BYTES // 8
_MOST_BYTES = 2**31 - 1


def token_table(token_bytes: Any, vocab_size: int) -> list[bytes]:
    """The `token_bytes` argument, with exactly one entry for each id."""
    if not isinstance(token_bytes, Iterable) or isinstance(token_bytes, (str, bytes, Mapping)):
        raise TypeError(
            "token_bytes must be a list with a bytes for each id, as cupydecode.hf.token_bytes "
            f"makes from a tokenizer; got {type(token_bytes).__name__}"
        )
    table = list(token_bytes)[:vocab_size]
    for token, piece in enumerate(table):
        if not isinstance(piece, (bytes, bytearray)):
            raise TypeError(f"token_bytes[{token}] must be bytes, got {type(piece).__name__}")
    if (size := sum(map(len, table))) > _MOST_BYTES:
        raise ValueError(f"token_bytes may hold {_MOST_BYTES} bytes in all, got {size}")
    return [*map(bytes, table), *[b""] * (vocab_size - len(table))]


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
    """Turns one request's tokens into text, holding back what the next ones may change."""

    __slots__ = ("_end_ids", "_stops", "_table", "held")

    def __init__(self, table: Sequence[bytes], params: SamplingParams) -> None:
        self._table, self._end_ids = table, params.end_ids
        self._stops = cached_stop_strings(params.stop_strings) if params.stop_strings else None
        self.held = b""

    def decode(self, tokens: list[int], finish: int) -> str:
        """The text that is final after these tokens. `finish` is the request's state after them."""
        data, stops = self.held, self._stops
        if len(tokens) == 1 and tokens[0] not in self._end_ids:  # Most polls bring one token.
            data += self._table[tokens[0]]
        else:
            data += output_bytes(self._table, tokens, self._end_ids)
        if finish == _RUNNING:
            settled = data
            if stops and data and data[-1] in stops.inner_bytes:
                settled = data[: len(data) - stops.partial_match_length(data)]
            text, used = codecs.utf_8_decode(settled, "replace")
            self.held = data[used:]
            return text
        if finish == Finish.STOP and stops:
            data = stops.cut_at_stop(data, len(self._table[tokens[-1]]))
        return data.decode(errors="replace")


_RUNNING = Finish.RUNNING.value  # Looking up an enum's member is slow.
