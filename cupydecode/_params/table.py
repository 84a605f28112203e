"""The table of request parameters: each one's name, default and bounds, in one row.

`sample`, `probabilities` and `distributed` take their defaults and bounds from these rows too. A
kernel's request header gets each parameter that one of its fields is named after.
"""

import dataclasses
import functools
import itertools
import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .._constants import FOREVER, MAX_LENGTH
from .._grammar import Grammar
from . import readers as read
from .foreign_names import explain_foreign_names
from .readers import FLOAT32_MAX, FLOAT32_TINY, Number

_COUNT = Number(int, 0, MAX_LENGTH)
_FRACTION = Number(float, 0, 1)
_PENALTY = Number(float, -1e30, 1e30)  # Its product with any count is still a finite float32.
_LONG_LISTS = "allowed_ids", "dry_breakers"
_IN_SEQUENCES = itertools.chain.from_iterable


@dataclass(frozen=True)
class Parameter:
    default: Any
    reader: Any  # Checks and converts a value that is given. readers.py has them all.
    ids: Callable[[Any], Iterable[int]] | None = None  # Lists the token ids in a converted value.


def _row(default: Any, reader: read.Reader, ids: Any = None) -> Any:
    """The dataclass field of a `Parameter`."""
    metadata = {"parameter": Parameter(default, reader, ids)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True, repr=False)
class Params:
    """The fields that sampling and beam search share."""

    # `_largest_id` holds the largest token id and the name of its field. It is a slot, so that
    # `vars` and pickles hold only the fields.
    __slots__ = ("__dict__", "__weakref__", "_largest_id")

    max_new_tokens: int | None = _row(None, Number(int, 1, sys.maxsize))
    min_new_tokens: int = _row(0, _COUNT)
    end_ids: Any = _row((), read.end_ids, iter)  # This becomes a tuple.
    logit_bias: Mapping[int, float] = _row({}, read.biases, iter)
    repetition_penalty: float = _row(1.0, Number(float, FLOAT32_TINY, FLOAT32_MAX))
    no_repeat_ngram_size: int = _row(0, _COUNT)
    bad_words: Sequence[Sequence[int]] = _row((), read.bad_words, _IN_SEQUENCES)
    allowed_ids: Any = _row(None, read.id_set, iter)  # This becomes a sorted tuple.
    forced_tokens: Mapping[int, int] = _row({}, read.forced_tokens, dict.values)

    def __post_init__(self) -> None:
        kind: type = type(self)
        values, largest = vars(self), (0, "")
        for name, row in parameters_of(kind).items():
            default = row.default
            value = default if values.get(name) is None else values[name]
            if value is not default or isinstance(default, dict):  # A dictionary must be copied.
                value = row.reader(value, name)
                if row.ids and value:
                    largest = max(largest, (max(row.ids(value)), name))
            values[name] = value
        object.__setattr__(self, "_largest_id", largest)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # An older pickle gets the defaults of newer fields.

    def __repr__(self) -> str:
        defaults = vars(type(self)())
        changed = [
            f"{name}={reprlib.repr(value) if name in _LONG_LISTS else repr(value)}"
            for name, default in defaults.items()
            if (value := getattr(self, name)) != default
        ]
        return f"{type(self).__name__}({', '.join(changed)})"


@explain_foreign_names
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
    penalty_window : int, optional
        Those three penalties see only the last this many ids. None or -1 is all.
    dry_multiplier, dry_base, dry_allowed_length
        DRY, which is off at a multiplier of 0. A token that would extend a repeat of n ids loses
        ``dry_multiplier * dry_base ** (n - dry_allowed_length)``, if n is at least that length.
    dry_breakers : ids
        A repeat holds none of these, and they lose nothing.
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
    skip_special_tokens : bool
        Whether `text` leaves out special tokens. Stop strings match their text in either case.
    grammar : Grammar, optional
        The output's text follows it, after any block of thinking. The decoder needs `token_bytes`.
    thinking_start, thinking_end : int or ids
        What opens and closes a block of thinking, in the prompt or the output. `thinking_end` may
        list several sequences, any of which closes it. Up to 64 ids each, in all.
    thinking_budget : int, optional
        Once an open block has this many ids, `thinking_wrap_up` and the first closer are forced.
    thinking_wrap_up : int or ids
        Up to 256 ids, such as those of "Time to answer."
    stop_in_thinking : bool
        If false, stop strings and stop sequences ignore what is inside a block.
    logprobs : {None, "raw", "filtered"}
        Record log-probabilities: the model's own, or those of the distribution drawn from. False
        is None, and True is "raw".

    Examples
    --------
    >>> SamplingParams(top_p=0.9, end_ids=2, stop_sequences=[[13, 13]])
    SamplingParams(end_ids=(2,), top_p=0.9, stop_sequences=((13, 13),))
    """

    temperature: float = _row(1.0, Number(float, 0, sys.float_info.max))
    top_k: int = _row(0, Number(int, -math.inf, math.inf))  # It is off unless from 1 to V - 1.
    top_p: float = _row(1.0, _FRACTION)
    min_p: float = _row(0.0, _FRACTION)
    seed: int | None = _row(None, Number(int, -(2**63), 2**64 - 1))
    frequency_penalty: float = _row(0.0, _PENALTY)
    presence_penalty: float = _row(0.0, _PENALTY)
    stop_sequences: Sequence[Sequence[int]] = _row((), read.stop_sequences, _IN_SEQUENCES)
    logprobs: Literal["raw", "filtered"] | None = _row(None, read.logprobs)
    stop_strings: Sequence[str] = _row((), read.stop_strings)
    thinking_budget: int | None = _row(None, Number(int, 0, sys.maxsize))
    thinking_start: Sequence[int] = _row((), read.thinking_marker, iter)
    thinking_end: Any = _row((), read.closers, lambda ids: _IN_SEQUENCES(read.as_sequences(ids)))
    thinking_wrap_up: Sequence[int] = _row((), read.wrap_up, iter)
    stop_in_thinking: bool = _row(True, read.choice(True, False))
    skip_special_tokens: bool = _row(True, read.choice(True, False))
    grammar: Grammar | None = _row(None, read.grammar)
    penalty_window: int | None = _row(None, Number(int, -1, sys.maxsize))
    dry_multiplier: float = _row(0.0, Number(float, 0, 1e30))
    dry_base: float = _row(1.75, Number(float, 1, FLOAT32_MAX))
    dry_allowed_length: int = _row(2, Number(int, 1, MAX_LENGTH))
    dry_breakers: Any = _row((), read.id_set, iter)  # This becomes a sorted tuple.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (user := self._needs_markers):
            return
        if not (self.thinking_start and self.thinking_end):
            raise ValueError(f"{user} needs both thinking_start and thinking_end")
        for closer in self._closers:
            short, long = sorted([self.thinking_start, closer], key=len)
            if any(long[first : first + len(short)] == short for first in range(len(long))):
                raise ValueError("neither of thinking_start and thinking_end may hold the other")

    @property
    def _needs_markers(self) -> str:
        """Names a setting that depends on blocks of thinking. It is empty if none does."""
        if self.thinking_budget is not None:
            return "thinking_budget"
        if not self.stop_in_thinking:
            return "stop_in_thinking=False"
        has_marker = self.grammar and (self.thinking_start or self.thinking_end)
        return "a grammar after thinking" if has_marker else ""

    @property
    def _window(self) -> int:
        """How many of the last ids the penalties see. It is FOREVER if that makes no difference."""
        window = self.penalty_window
        if window is None or not 0 <= window < MAX_LENGTH:
            return FOREVER
        is_used = self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty
        return window if is_used else FOREVER

    @property
    def _closers(self) -> read.Sequences:
        return read.as_sequences(self.thinking_end)


@explain_foreign_names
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

    length_penalty: float = _row(1.0, Number(float, -FLOAT32_MAX, FLOAT32_MAX))
    early_stopping: bool | Literal["never"] = _row(False, read.choice(False, True, "never"))
    normalize: Literal["before", "after", "never"] = _row(
        "before", read.choice("before", "after", "never")
    )


@functools.cache
def parameters_of(kind: type) -> dict[str, Parameter]:
    """The rows of a class by name, without any plain fields that a subclass has added."""
    fields = dataclasses.fields(kind)
    return {each.name: row for each in fields if (row := each.metadata.get("parameter"))}


P = TypeVar("P", bound=Params)


def for_vocabulary(params: P, vocab_size: int) -> P:
    """Checks every id against the vocabulary, and returns parameters that cannot change later."""
    if params.logit_bias or params.forced_tokens:  # The caller may still edit these dictionaries.
        params = dataclasses.replace(params)
    largest, name = params._largest_id  # type: ignore[attr-defined]
    if largest >= vocab_size:
        raise ValueError(f"{name} has the id {largest}, but vocab_size is {vocab_size}")
    return params
