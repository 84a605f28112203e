"""Readers for the fields of a request, which take values as clients send them.

Each is called with a value that is not None and the field's name, and returns the value to keep.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .._constants import (
    MAX_BIASED_IDS,
    MAX_END_IDS,
    MAX_LENGTH,
    MAX_PHRASE_IDS,
    MAX_STOP_BYTES,
    MAX_THINKING_IDS,
    MAX_VOCAB,
)
from .numbers import BOUNDS, integer, real

Reader = Callable[[Any, str], Any]
Phrases = tuple[tuple[int, ...], ...]

FLOAT32_TINY = float(np.finfo(np.float32).tiny)
FLOAT32_MAX = float(np.finfo(np.float32).max)


def whole(low: int, high: int) -> Reader:
    return lambda value, name: integer(_whole(value), name, low, high)


def number(low: float, high: float) -> Reader:
    return lambda value, name: real(_plain(value), name, low, high)


def choice(*options: Any, aliases: Mapping[bool, Any] | None = None) -> Reader:
    def read(value: Any, name: str) -> Any:
        plain = _plain(value)
        if aliases and isinstance(plain, bool):
            return aliases[plain]
        if not any(type(plain) is type(option) and plain == option for option in options):
            raise ValueError(f"{name} must be one of {options}, got {value!r}")
        return plain

    return read


def top_k(value: Any, name: str) -> int:
    if isinstance(plain := _whole(value), int):  # of any size, since all but 1 to V - 1 mean "off"
        return int(plain)
    return integer(plain, name, *BOUNDS["top_k"])


def end_ids(value: Any, name: str) -> tuple[int, ...]:
    ids = tuple(dict.fromkeys(_ids(_listed(value, name), name)))
    _at_most(len(ids), MAX_END_IDS, name)
    return ids


def id_set(value: Any, name: str) -> tuple[int, ...]:
    items = _listed(value, name)
    if items and isinstance(items[0], (bool, np.bool_)):
        raise TypeError(f"{name} must hold ids, not a mask of booleans")
    return tuple(sorted(set(_ids(items, name))))


def marker(value: Any, name: str) -> tuple[int, ...]:
    ids = _ids(_listed(value, name), name)
    _at_most(len(ids), MAX_THINKING_IDS, name)
    return ids


def stop_sequences(value: Any, name: str) -> Phrases:
    phrases = _phrases(value, name)
    _at_most(sum(map(len, phrases)), MAX_PHRASE_IDS, name)
    return phrases


def bad_words(value: Any, name: str) -> Phrases:
    words = _phrases(value, name)
    longer = sum(len(word) for word in words if len(word) > 1)
    _at_most(longer, MAX_PHRASE_IDS, name, "ids in words of more than one")
    return words


def stop_strings(value: Any, name: str) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else _items(value, name, "a string or several")
    size = 0
    for index, string in enumerate(strings):
        if not isinstance(string, str):
            raise TypeError(f"{name}[{index}] must be a string, got {string!r}")
        if not string:
            raise ValueError(f"{name}[{index}] is empty")
        try:
            size += len(string.encode())
        except UnicodeEncodeError as error:
            raise ValueError(f"{name}[{index}] is not valid Unicode: {error}") from None
    _at_most(size, MAX_STOP_BYTES, name, "bytes in all")
    return tuple(strings)


def biases(value: Any, name: str) -> dict[int, float]:
    given = _table(value, name, "ids to numbers", MAX_BIASED_IDS, MAX_VOCAB)
    read = number(-math.inf, FLOAT32_MAX)
    sizes = {token: read(bias, f"{name}[{token}]") for token, bias in given.items()}
    return {token: bias if bias >= -FLOAT32_MAX else -math.inf for token, bias in sizes.items()}


def forced_tokens(value: Any, name: str) -> dict[int, int]:
    given = _table(value, name, "positions to ids", MAX_LENGTH, MAX_LENGTH)
    return dict(zip(given, _ids(list(given.values()), name), strict=True))


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _whole(value: Any) -> Any:
    plain = _plain(value)
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain


def _items(value: Any, name: str, expected: str) -> list[Any]:
    plain = value.tolist() if hasattr(value, "tolist") else value  # one copy from a GPU
    if not isinstance(plain, Iterable) or isinstance(plain, (str, bytes, Mapping)):
        raise TypeError(f"{name} must be {expected}, got {reprlib.repr(value)}")
    return list(plain)


def _ids(items: list[Any], name: str) -> tuple[int, ...]:
    if all(type(each) is int and 0 <= each < MAX_VOCAB for each in items):
        return tuple(items)
    return tuple(integer(_whole(each), f"an id in {name}", 0, MAX_VOCAB - 1) for each in items)


def _listed(value: Any, name: str) -> list[Any]:
    """One id or several."""
    if hasattr(value, "reshape"):
        value = value.reshape(-1)
    lone = isinstance(value, (int, float))
    return [value] if lone else _items(value, name, "an id or a sequence of ids")


def _phrases(value: Any, name: str) -> Phrases:
    expected = "a sequence of id sequences, such as [[5], [7, 8]]"
    phrases = tuple(
        _ids(_items(phrase, name, expected), name) for phrase in _items(value, name, expected)
    )
    if () in phrases:
        raise ValueError(f"{name}[{phrases.index(())}] is empty; each needs at least one id")
    return phrases


def _table(value: Any, name: str, expected: str, most: int, end: int) -> dict[int, Any]:
    """A mapping with keys from 0 to before `end`, which JSON turns into strings."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map {expected}, got {type(value).__name__}")
    _at_most(len(value), most, name)
    table = {}
    for given, entry in value.items():
        digits = isinstance(given, str) and given.isdecimal() and len(given) < 20
        key = integer(int(given) if digits else _whole(given), f"a key of {name}", 0, end - 1)
        if key in table and (digits or str(key) in value):
            raise ValueError(f"{name} has the key {key} twice, once as a string")
        table[key] = entry
    return table


def _at_most(count: int, limit: int, name: str, unit: str = "ids in all") -> None:
    if count > limit:
        raise ValueError(f"{name} may hold {limit} {unit}, got {count}")
