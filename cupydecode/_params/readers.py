"""Check and convert a parameter's value, in any of the forms that clients send.

A reader is called with a value that is not None, and with the parameter's name for its messages.
It returns the value to keep.
"""

import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .._constants import (
    LOGPROB_MODES,
    MAX_BIASED_IDS,
    MAX_END_IDS,
    MAX_LENGTH,
    MAX_PHRASE_IDS,
    MAX_STOP_BYTES,
    MAX_THINKING_IDS,
    MAX_VOCAB,
    MAX_WRAP_UP_IDS,
)
from .._grammar import Grammar

Reader = Callable[[Any, str], Any]
Sequences = tuple[tuple[int, ...], ...]

NOT_TEXT = "must hold integers, not text; a tokenizer's encode() turns text into ids"
FLOAT32_TINY = float(np.finfo(np.float32).tiny)
FLOAT32_MAX = float(np.finfo(np.float32).max)


def integer(value: Any, name: str, low: float, high: float) -> int:
    """`value` as an int from `low` to `high`, both included."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def real(value: Any, name: str, low: float, high: float) -> float:
    """`value` as a float from `low` to `high`, both included."""
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number: Any = value.item() if isinstance(value, np.generic) else value
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return float(value)


class Number:
    """Reads an int or a float from `low` to `high`. A float such as 5.0 counts as an int.

    If 0 is out of bounds, `if_zero` may advise a caller who passes it.
    """

    def __init__(self, kind: type, low: float, high: float, if_zero: str = "") -> None:
        self.kind, self.low, self.high, self.if_zero = kind, low, high, if_zero
        # The types and bounds of the values that can go to a kernel as they are.
        self.plain = (kind, int), kind(max(low, 0)), kind(min(high, 2**64 - 1))

    def __call__(self, value: Any, name: str) -> Any:
        if self.kind is int:
            return integer(_int_if_whole(value), name, self.low, self.high)
        if self.if_zero and value == 0:
            raise ValueError(f"{name} must be above 0; {self.if_zero}")
        return real(_unboxed(value), name, self.low, self.high)


def choice(*options: Any) -> Reader:
    def read(value: Any, name: str) -> Any:
        given = _unboxed(value)
        if not any(type(given) is type(option) and given == option for option in options):
            raise ValueError(f"{name} must be one of {options}, got {value!r}")
        return given

    return read


def logprobs(value: Any, name: str) -> str | None:
    given = _unboxed(value)
    if isinstance(given, bool):
        return "raw" if given else None
    if isinstance(given, str) and given in LOGPROB_MODES:
        return str(given)
    advice = "; for the best n tokens, pass logprobs=True and top_logprobs=n"
    raise ValueError(
        f"{name} must be one of {tuple(LOGPROB_MODES)}, got {value!r}"
        f"{advice if isinstance(given, int) else ''}"
    )


def end_ids(value: Any, name: str) -> tuple[int, ...]:
    ids = tuple(dict.fromkeys(_ids(_as_list(value, name), name)))
    _at_most(len(ids), MAX_END_IDS, name)
    return ids


def id_set(value: Any, name: str) -> tuple[int, ...]:
    items = _as_list(value, name)
    if items and isinstance(items[0], (bool, np.bool_)):
        raise TypeError(f"{name} must hold ids, not a mask of booleans")
    return tuple(sorted(set(_ids(items, name))))


def thinking_marker(value: Any, name: str) -> tuple[int, ...]:
    ids = _ids(_as_list(value, name), name)
    _at_most(len(ids), MAX_THINKING_IDS, name)
    return ids


def closers(value: Any, name: str) -> tuple[int, ...] | Sequences:
    """One marker is kept as its ids, and several as a tuple of such."""
    if sum(size > 1 for size in getattr(value, "shape", ())) > 1:
        value = value.tolist()
    if not any(map(np.ndim, items := _as_list(value, name))):
        return thinking_marker(items, name)
    markers = _sequences([_as_list(each, name) for each in items], name)
    _at_most(sum(map(len, markers)), MAX_THINKING_IDS, name)
    return markers if len(markers) > 1 else markers[0]


def as_sequences(markers: Any) -> Sequences:
    """What `closers` returns, always as a tuple of markers."""
    return tuple([markers] if markers and isinstance(markers[0], int) else markers)


def wrap_up(value: Any, name: str) -> tuple[int, ...]:
    ids = _ids(_as_list(value, name), name)
    _at_most(len(ids), MAX_WRAP_UP_IDS, name)
    return ids


def grammar(value: Any, name: str) -> Grammar:
    if not isinstance(value, Grammar):
        raise TypeError(
            f"{name} must be a Grammar, such as Grammar.json(schema) or Grammar.regex(pattern); "
            f"got {type(value).__name__}"
        )
    return value


def stop_sequences(value: Any, name: str) -> Sequences:
    sequences = _sequences(value, name)
    _at_most(sum(map(len, sequences)), MAX_PHRASE_IDS, name)
    return sequences


def bad_words(value: Any, name: str) -> Sequences:
    words = _sequences(value, name)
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
    given = _mapping(value, name, "ids to numbers", MAX_BIASED_IDS, MAX_VOCAB)
    read = Number(float, -math.inf, FLOAT32_MAX)
    sizes = {token: read(bias, f"{name}[{token}]") for token, bias in given.items()}
    return {token: bias if bias >= -FLOAT32_MAX else -math.inf for token, bias in sizes.items()}


def forced_tokens(value: Any, name: str) -> dict[int, int]:
    given = _mapping(value, name, "positions to ids", MAX_LENGTH, MAX_LENGTH)
    return dict(zip(given, _ids(list(given.values()), name), strict=True))


def _unboxed(value: Any) -> Any:
    """A NumPy scalar or an array with no axes, as a Python number."""
    return value.item() if getattr(value, "shape", None) == () else value


def _int_if_whole(value: Any) -> Any:
    plain = _unboxed(value)
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain


def _items(value: Any, name: str, expected: str) -> list[Any]:
    if isinstance(value, str):
        raise TypeError(f"{name} {NOT_TEXT}")
    plain = value.tolist() if hasattr(value, "tolist") else value  # Copies from a GPU once.
    if not isinstance(plain, Iterable) or isinstance(plain, (bytes, Mapping)):
        raise TypeError(f"{name} must be {expected}, got {reprlib.repr(value)}")
    return list(plain)


def _ids(items: list[Any], name: str) -> tuple[int, ...]:
    if all(type(each) is int and 0 <= each < MAX_VOCAB for each in items):
        return tuple(items)
    if any(isinstance(each, str) for each in items):
        raise TypeError(f"{name} {NOT_TEXT}")
    return tuple(
        integer(_int_if_whole(each), f"an id in {name}", 0, MAX_VOCAB - 1) for each in items
    )


def _as_list(value: Any, name: str) -> list[Any]:
    """Accepts one id as well as several."""
    if hasattr(value, "reshape"):
        value = value.reshape(-1)
    lone = isinstance(value, (int, float))
    return [value] if lone else _items(value, name, "an id or a sequence of ids")


def _sequences(value: Any, name: str) -> Sequences:
    expected = "a sequence of id sequences, such as [[5], [7, 8]]"
    sequences = tuple(
        _ids(_items(each, name, expected), name) for each in _items(value, name, expected)
    )
    if () in sequences:
        raise ValueError(f"{name}[{sequences.index(())}] is empty; each needs at least one id")
    return sequences


def _mapping(value: Any, name: str, expected: str, most: int, end: int) -> dict[int, Any]:
    """A mapping whose keys are integers below `end`, or the strings that JSON makes of them."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map {expected}, got {type(value).__name__}")
    _at_most(len(value), most, name)
    table = {}
    for given, entry in value.items():
        digits = isinstance(given, str) and given.isdecimal() and len(given) < 20
        key = integer(
            int(given) if digits else _int_if_whole(given), f"a key of {name}", 0, end - 1
        )
        if key in table and (digits or str(key) in value):
            raise ValueError(f"{name} has the key {key} twice, once as a string")
        table[key] = entry
    return table


def _at_most(count: int, limit: int, name: str, unit: str = "ids in all") -> None:
    if count > limit:
        raise ValueError(f"{name} may hold {limit} {unit}, got {count}")
