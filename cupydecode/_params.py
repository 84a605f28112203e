"""What one request asks of `Decoder` or `BeamSearch`, checked when it is built."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from ._constants import MAX_BIASED_IDS, MAX_END_IDS, MAX_LENGTH, MAX_PHRASE_IDS, MAX_VOCAB
from ._values import integer, real

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_PENALTY = 1e30  # times any count, still a finite float32


@dataclass(frozen=True, kw_only=True, repr=False)
class Params:
    """The fields that sampling and beam search share."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    end_ids: Any = ()  # an id or several; a tuple once built
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, _NORMALISE[name](value, name))

    def __repr__(self) -> str:
        defaults = vars(type(self)())
        changed = [f"{name}={v!r}" for name, v in vars(self).items() if v != defaults[name]]
        return f"{type(self).__name__}({', '.join(changed)})"

    def _named_ids(self) -> dict[str, Iterable[int]]:
        return {
            "end_ids": self.end_ids,
            "logit_bias": self.logit_bias,
            "bad_words": itertools.chain(*self.bad_words),
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams(Params):
    """One request's settings for `Decoder`. The defaults sample from the logits as they are.

    Lists and arrays are copied into tuples. A bad value raises here; an id outside the vocabulary
    raises in `Decoder.start`.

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
        No token may complete one of these, the prompt included. Up to 1,024 ids in all.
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
    logprobs : {None, "raw", "filtered"}
        Record log-probabilities: the model's own, or those of the distribution drawn from.

    Examples
    --------
    >>> SamplingParams(top_p=0.9, end_ids=2, stop_sequences=[[13, 13]])
    SamplingParams(end_ids=(2,), top_p=0.9, stop_sequences=((13, 13),))
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    stop_sequences: Sequence[Sequence[int]] = ()
    logprobs: Literal["raw", "filtered"] | None = None

    def _named_ids(self) -> dict[str, Iterable[int]]:
        return super()._named_ids() | {"stop_sequences": itertools.chain(*self.stop_sequences)}


@dataclass(frozen=True, kw_only=True, repr=False)
class BeamParams(Params):
    """One request's settings for `BeamSearch`.

    Parameters
    ----------
    max_new_tokens, min_new_tokens, end_ids, no_repeat_ngram_size, bad_words
        As in `SamplingParams`, for each beam.
    logit_bias, repetition_penalty
        As in `SamplingParams`, but applied to log-probabilities, which are not normalised again.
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

    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


def for_vocabulary(params: Params, vocab_size: int) -> Any:
    """`params` as a running request may keep them, with every id inside the vocabulary."""
    if params.logit_bias:  # the one field that its owner can change
        params = dataclasses.replace(params)
    for name, ids in params._named_ids().items():
        if (largest := max(ids, default=0)) >= vocab_size:
            raise ValueError(f"{name} has the id {largest}, but vocab_size is {vocab_size}")
    return params


def _items(value: Any, name: str, expected: str) -> list[Any]:
    plain = value.tolist() if hasattr(value, "tolist") else value  # one copy from a GPU
    if not isinstance(plain, Iterable) or isinstance(plain, (str, bytes, Mapping)):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    return list(plain)


def _id(value: Any, name: str) -> int:
    return integer(value, f"an id in {name}", 0, MAX_VOCAB - 1)


def _at_most(count: int, limit: int, name: str) -> None:
    if count > limit:
        raise ValueError(f"{name} may hold {limit} ids in all, got {count}")


def _end_ids(value: Any, name: str) -> tuple[int, ...]:
    if value is None:
        return ()
    if hasattr(value, "reshape"):
        value = value.reshape(-1)
    given = [value] if isinstance(value, int) else _items(value, name, "an id or a sequence of ids")
    ids = tuple(dict.fromkeys(_id(each, name) for each in given))
    _at_most(len(ids), MAX_END_IDS, name)
    return ids


def _phrases(value: Any, name: str) -> tuple[tuple[int, ...], ...]:
    expected = "a sequence of id sequences, such as [[5], [7, 8]]"
    phrases = tuple(
        tuple(_id(each, name) for each in _items(phrase, name, expected))
        for phrase in ([] if value is None else _items(value, name, expected))
    )
    if () in phrases:
        raise ValueError(f"{name}[{phrases.index(())}] is empty; each needs at least one id")
    _at_most(sum(map(len, phrases)), MAX_PHRASE_IDS, name)
    return phrases


def _bias(value: Any, name: str) -> dict[int, float]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map ids to numbers, got {type(value).__name__}")
    _at_most(len(value), MAX_BIASED_IDS, name)
    biases = {
        _id(token, name): real(bias, f"{name}[{token}]", -math.inf, _FLOAT32_MAX)
        for token, bias in value.items()
    }
    return {token: bias if bias >= -_FLOAT32_MAX else -math.inf for token, bias in biases.items()}


def _top_k(value: Any, name: str) -> int:
    if isinstance(value, int):  # of any size, since all but 1 to V - 1 mean "off"
        return int(value)
    return integer(value, name, -(2**63), 2**64 - 1)


def _optional_integer(value: Any, name: str, low: int, high: int) -> int | None:
    return None if value is None else integer(value, name, low, high)


def _choice(value: Any, name: str, options: tuple[Any, ...]) -> Any:
    plain = value.item() if isinstance(value, np.generic) else value
    if not any(type(plain) is type(option) and plain == option for option in options):
        raise ValueError(f"{name} must be one of {options}, got {value!r}")
    return plain


_NORMALISE: dict[str, Callable[[Any, str], Any]] = {
    "max_new_tokens": partial(_optional_integer, low=1, high=sys.maxsize),
    "min_new_tokens": partial(integer, low=0, high=MAX_LENGTH),
    "end_ids": _end_ids,
    "logit_bias": _bias,
    "repetition_penalty": partial(real, low=_FLOAT32_TINY, high=_FLOAT32_MAX),
    "no_repeat_ngram_size": partial(integer, low=0, high=MAX_LENGTH),
    "bad_words": _phrases,
    "temperature": partial(real, low=0, high=sys.float_info.max),
    "top_k": _top_k,
    "top_p": partial(real, low=0, high=1),
    "min_p": partial(real, low=0, high=1),
    "seed": partial(_optional_integer, low=-(2**63), high=2**64 - 1),
    "frequency_penalty": partial(real, low=-_MAX_PENALTY, high=_MAX_PENALTY),
    "presence_penalty": partial(real, low=-_MAX_PENALTY, high=_MAX_PENALTY),
    "stop_sequences": _phrases,
    "logprobs": partial(_choice, options=(None, "raw", "filtered")),
    "length_penalty": partial(real, low=-_FLOAT32_MAX, high=_FLOAT32_MAX),
    "early_stopping": partial(_choice, options=(False, True, "never")),
}
