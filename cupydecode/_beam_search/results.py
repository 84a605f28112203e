"""What a `BeamSearch` returns."""

from dataclasses import dataclass
from typing import Any

from .._arguments.results import describe_arrays
from .._requests.slots import abridged


@dataclass(frozen=True)
class Hypothesis:
    """One sequence that a beam search found.

    Attributes
    ----------
    tokens : list of int
        The generated ids, with the end id if one ended them.
    score : float
        ``cum_logprob / len(tokens) ** length_penalty``.
    cum_logprob : float
        The sum of `logprobs`.
    logprobs : list of float
        Each token's log-probability, after the bias and the repetition penalty.

    Examples
    --------
    >>> Hypothesis([5, 2], -0.75, -1.5, [-1.0, -0.5])
    Hypothesis(tokens=[5, 2], score=-0.75, cum_logprob=-1.5)
    """

    tokens: list[int]
    score: float
    cum_logprob: float
    logprobs: list[float]

    def __repr__(self) -> str:
        return (
            f"Hypothesis(tokens={abridged(self.tokens)}, score={self.score:.4g}, "
            f"cum_logprob={self.cum_logprob:.4g})"
        )


@dataclass(frozen=True, eq=False)
class BeamResults:
    """Every slot's hypotheses as arrays, best first.

    Attributes
    ----------
    tokens : int64 [B, K, L]
        Padded with `pad_id`.
    lengths : int32 [B, K]
        0 where there is no hypothesis.
    scores, cum_logprobs : float32 [B, K]
        -inf where there is no hypothesis.
    counts : int32 [B]
        How many hypotheses each slot has: 0 if it is idle or has failed.
    logprobs : float32 [B, K, L]
        Padded with 0.
    """

    tokens: Any
    lengths: Any
    scores: Any
    counts: Any
    cum_logprobs: Any
    logprobs: Any

    def __repr__(self) -> str:
        return f"BeamResults({describe_arrays(**vars(self))})"
