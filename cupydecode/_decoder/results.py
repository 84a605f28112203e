"""What a `Decoder` returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._arguments.results import describe_arrays
from .._constants import Finish, Status
from .._requests.slots import abridged

REASONS = [None if finish <= Finish.RUNNING else finish.name.lower() for finish in Finish]
REASONS[Finish.COMPLETE] = "stop"


@dataclass(frozen=True)
class Completion:
    """What a request has generated.

    Attributes
    ----------
    tokens : list of int
        The generated ids, with the end id or stop sequence that ended them.
    finish_reason : {None, "end", "stop", "length", "error", "cancelled"}
        None while the request is running.
    status : Status
        What was wrong with the logits or the grammar, after "error".
    logprobs : list of float, or None
        One for each token, if the request asked for them.
    top_logprobs : list of {id: float}, or None
        The best ids at each step, best first, if the decoder also keeps `top_logprobs`.
    text : str or None
        The output as text, if the decoder has `token_bytes`. It stops short of a stop string and,
        while the request runs, of what may yet become one or a whole character.
    seed : int or None
        The seed that was used. With it, a request that had ``seed=None`` can be resumed.

    Examples
    --------
    >>> Completion([5, 2], "end", Status.OK, None, None)
    Completion(tokens=[5, 2], finish_reason='end')
    """

    tokens: list[int]
    finish_reason: str | None
    status: Status
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    text: str | None = None
    seed: int | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"Completion({_describe_output(self)})"


@dataclass(slots=True)
class Update:
    """What a request has generated since `Decoder.poll` last reported on it.

    Attributes
    ----------
    slot : int
    tokens, logprobs, top_logprobs, text
        The new part of each in `Completion`. Text can lag behind its tokens.
    finish_reason : {None, "end", "stop", "length", "error"}
        Set in a request's last update only.
    status : Status

    Examples
    --------
    >>> Update(0, [5, 2], None, None, "Hi", "end", Status.OK)
    Update(slot=0, tokens=[5, 2], finish_reason='end', text='Hi')
    """

    slot: int
    tokens: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    text: str | None
    finish_reason: str | None
    status: Status

    def __repr__(self) -> str:
        return f"Update(slot={self.slot}, {_describe_output(self)})"


def _describe_output(result: Completion | Update) -> str:
    """The fields of a repr. The text is whole, and a list with an entry for each token is not."""
    parts = [f"tokens={abridged(result.tokens)}", f"finish_reason={result.finish_reason!r}"]
    if result.text is not None:
        parts.append(f"text={result.text!r}")
    if result.status:
        parts.append(f"status={result.status.name}")
    if result.logprobs is not None:
        parts.append(f"sum(logprobs)={sum(result.logprobs):.4g}")
    return ", ".join(parts)


@dataclass(frozen=True, eq=False)
class DecoderState:
    """A decoder's own arrays, by slot. They never move, and are for reading only.

    Attributes
    ----------
    tokens : int64 [B, max_length]
        The generated ids, then `pad_id`.
    logprobs : float32 [B, max_length]
        Their log-probabilities if the request asked for them, and otherwise 0.
    lengths : int32 [B]
        How many ids were generated.
    last_tokens : int64 [B]
        The last id of prompt and output together, or `pad_id` if there is none.
    running : bool [B]
    history : int64 [B, max_length]
        The prompt, then the generated ids, then `pad_id`.
    prompt_lengths : int32 [B]
    """

    tokens: Any
    logprobs: Any
    lengths: Any
    last_tokens: Any
    running: Any
    history: Any = None  # A state that was pickled before version 0.6 has neither of these.
    prompt_lengths: Any = None

    def __repr__(self) -> str:
        slots, length = self.tokens.shape
        arrays = {name: getattr(self, name) for name in ("lengths", "last_tokens", "running")}
        return f"DecoderState(batch_size={slots}, max_length={length}, {describe_arrays(**arrays)})"


class Report(NamedTuple):
    """The tokens that `poll` has not yet returned, for one slot after the other."""

    ends: NDArray[Any]  # Where each slot's tokens end.
    outcomes: NDArray[Any]  # Each slot's Finish + 256 * Status, as of its last token here.
    tokens: NDArray[Any]
    logprobs: NDArray[Any]
    top_tokens: NDArray[Any]
    top_logprobs: NDArray[Any]


def top_logprob_dicts(tokens: NDArray[Any], logprobs: NDArray[Any]) -> list[dict[int, float]]:
    """`top_logprobs` from two `[steps, top]` arrays."""
    return [
        {token: log for token, log in zip(ids, logs, strict=True) if token >= 0}
        for ids, logs in zip(tokens.tolist(), logprobs.tolist(), strict=True)
    ]
