"""What one request asks of `Decoder` or `BeamSearch`, checked when it is built."""

from __future__ import annotations

import dataclasses
import itertools
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._constants import MAX_LENGTH
from . import readers as read
from .numbers import BOUNDS
from .readers import FLOAT32_MAX, FLOAT32_TINY

_FINE = read.number(-1e30, 1e30)  # times any count, still a finite float32
_COUNT = read.whole(0, MAX_LENGTH)


def _field(
    default: Any, reader: read.Reader, ids: Callable[[Any], Iterable[int]] | None = None
) -> Any:
    """`reader` checks and converts a given value, and `ids` lists the token ids in the result."""
    metadata = {"reader": reader, "ids": ids, "default": default}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


_IN_PHRASES = itertools.chain.from_iterable


@dataclass(frozen=True, kw_only=True, repr=False)
class Params:
    """The fields that sampling and beam search share."""

    # The largest id and its field, in a slot so that `vars` and pickles hold only the fields.
    __slots__ = ("__dict__", "__weakref__", "_largest_id")

    max_new_tokens: int | None = _field(None, read.whole(1, sys.maxsize))
    min_new_tokens: int = _field(0, _COUNT)
    end_ids: Any = _field((), read.end_ids, iter)  # an id or several; a tuple once built
    logit_bias: Mapping[int, float] = _field({}, read.biases, iter)
    repetition_penalty: float = _field(1.0, read.number(FLOAT32_TINY, FLOAT32_MAX))
    no_repeat_ngram_size: int = _field(0, _COUNT)
    bad_words: Sequence[Sequence[int]] = _field((), read.bad_words, _IN_PHRASES)
    allowed_ids: Any = _field(None, read.id_set, iter)  # a sorted tuple once built
    forced_tokens: Mapping[int, int] = _field({}, read.forced_tokens, dict.values)

    def __post_init__(self) -> None:
        values, largest = vars(self), (0, "")
        for field in dataclasses.fields(self):
            name, rules = field.name, field.metadata
            if "reader" not in rules:  # a subclass's own
                continue
            value = rules["default"] if values.get(name) is None else values[name]
            if value is not field.default:
                value = rules["reader"](value, name)
                if rules["ids"] and value:
                    largest = max(largest, (max(rules["ids"](value)), name))
            values[name] = value
        object.__setattr__(self, "_largest_id", largest)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # gives an older pickle the newer fields

    def __repr__(self) -> str:
        defaults = vars(type(self)())
        changed = [
            f"{name}={reprlib.repr(value) if name == 'allowed_ids' else repr(value)}"
            for name, default in defaults.items()
            if (value := getattr(self, name)) != default
        ]
        return f"{type(self).__name__}({', '.join(changed)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams(Params):
    """One request's settings for `Decoder`. The defaults sample from the logits as they are.

    Lists and arrays are copied into tuples. None means a field's default, a whole float is an
    integer, and keys may be strings of digits. A bad value raises here; an id outside the
    vocabulary raises in `Decoder.start`.

    Parameters
    ----------
    temperature, top_k, top_p, min_p
        As in `sample`. They apply after the bias, the penalties and the bans.
    seed : int, optional
        From -2**63 to 2**64 - 1, used modulo 2**64. By default each `start` takes fresh entropy.
    logit_bias : {id: float}
        Added to the logits of up to 1,024 ids. A bias may be -inf.
    repetition_penalty : float
        Above 0. Divides a positive logit, and multiplies any other, of each id in the prompt or
        the output.
    frequency_penalty, presence_penalty : float
        An id that the output holds n > 0 times loses ``frequency_penalty * n + presence_penalty``.
    bad_words : sequences of ids
        No token may complete one of these, the prompt included. Any number of words of one id,
        and up to 1,024 ids in the longer ones.
    allowed_ids : ids, optional
        All others are banned.
    forced_tokens : {n: id}
        Generated token n, from 0, is `id`, whatever the logits, bans, masks and filters say.
    no_repeat_ngram_size : int
        No token may complete a run of this many ids that prompt and output already hold. 0 is off.
    min_new_tokens : int
        End ids are banned until this many tokens exist, and shorter outputs ignore stop sequences.
    max_new_tokens : int, optional
        The decoder's `max_length` applies as well.
    end_ids : int or ids
        Up to 64 ids that end the request.
    stop_sequences : sequences of ids
        The request ends when its generated ids end with one of these. Up to 1,024 ids in all.
    stop_strings : str or several
        The request ends with the token that completes one in the generated text. Up to 1,024 bytes
        in all. The decoder needs `token_bytes`.
    thinking_budget : int, optional
        Once this many ids follow an unclosed `thinking_start`, `thinking_end` is forced.
    thinking_start, thinking_end : int or ids
        What opens and closes a block of thinking, in the prompt or the output. Up to 64 ids each.
    logprobs : {None, "raw", "filtered"}
        Record log-probabilities: the model's own, or those of the distribution drawn from. False
        is None, and True is "raw".

    Examples
    --------
    >>> SamplingParams(top_p=0.9, end_ids=2, stop_sequences=[[13, 13]])
    SamplingParams(end_ids=(2,), top_p=0.9, stop_sequences=((13, 13),))
    """

    temperature: float = _field(1.0, read.number(*BOUNDS["temperature"]))
    top_k: int = _field(0, read.top_k)
    top_p: float = _field(1.0, read.number(*BOUNDS["top_p"]))
    min_p: float = _field(0.0, read.number(*BOUNDS["min_p"]))
    seed: int | None = _field(None, read.whole(*BOUNDS["seed"]))
    frequency_penalty: float = _field(0.0, _FINE)
    presence_penalty: float = _field(0.0, _FINE)
    stop_sequences: Sequence[Sequence[int]] = _field((), read.stop_sequences, _IN_PHRASES)
    logprobs: Literal["raw", "filtered"] | None = _field(
        None, read.choice(None, "raw", "filtered", aliases={False: None, True: "raw"})
    )
    stop_strings: Sequence[str] = _field((), read.stop_strings)
    thinking_budget: int | None = _field(None, read.whole(0, sys.maxsize))
    thinking_start: Sequence[int] = _field((), read.marker, iter)
    thinking_end: Sequence[int] = _field((), read.marker, iter)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thinking_budget is None:
            return
        short, long = sorted([self.thinking_start, self.thinking_end], key=len)
        if not short:
            raise ValueError("thinking_budget needs both thinking_start and thinking_end")
        if any(long[first : first + len(short)] == short for first in range(len(long))):
            raise ValueError("neither of thinking_start and thinking_end may hold the other")


@dataclass(frozen=True, kw_only=True, repr=False)
class BeamParams(Params):
    """One request's settings for `BeamSearch`.

    Parameters
    ----------
    max_new_tokens, min_new_tokens, end_ids, no_repeat_ngram_size, bad_words, allowed_ids
        As in `SamplingParams`, for each beam.
    forced_tokens : {n: id}
        Generated token n, from 0, is `id` in every beam, and adds 0 to its sum.
    logit_bias, repetition_penalty
        As in `SamplingParams`, but applied to log-probabilities.
    normalize : {"before", "after", "never"}
        When a row becomes log-probabilities: before the bias, the penalty and the bans; both before
        and after them; or never, for rows that already are scores.
    length_penalty : float
        A hypothesis of n generated tokens scores ``cum_logprob / n ** length_penalty``, so larger
        values favour longer ones.
    early_stopping : {False, True, "never"}
        When to stop once `beam_width` hypotheses have finished. True: at once. False: when the
        best live beam, scored at its present length, beats none of them. "never": when it could
        beat none at any length.

    Examples
    --------
    >>> BeamParams(end_ids=[2], length_penalty=0.6, early_stopping=True)
    BeamParams(end_ids=(2,), length_penalty=0.6, early_stopping=True)
    """

    length_penalty: float = _field(1.0, read.number(-FLOAT32_MAX, FLOAT32_MAX))
    early_stopping: bool | Literal["never"] = _field(False, read.choice(False, True, "never"))
    normalize: Literal["before", "after", "never"] = _field(
        "before", read.choice("before", "after", "never")
    )


def length_divisors(length_penalty: float, longest: int) -> NDArray[np.float32]:
    """``length ** length_penalty`` for each length from 1, kept a normal float32."""
    with np.errstate(over="ignore"):
        powers = np.arange(1.0, longest + 1) ** length_penalty
    return powers.clip(FLOAT32_TINY, FLOAT32_MAX).astype(np.float32)


P = TypeVar("P", bound=Params)


def for_vocabulary(params: P, vocab_size: int) -> P:
    """`params` as a running request may keep them, with every id inside the vocabulary."""
    if params.logit_bias or params.forced_tokens:  # the fields that their owner can change
        params = dataclasses.replace(params)
    largest, name = params._largest_id  # type: ignore[attr-defined]
    if largest >= vocab_size:
        raise ValueError(f"{name} has the id {largest}, but vocab_size is {vocab_size}")
    return params
