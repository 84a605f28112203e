"""The definition of `BeamSearch`, a request at a time. `Search.step` states the rules.

All arithmetic is float32, with one rounding for each operation.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish
from .._params import BeamParams
from .._params.readers import FLOAT32_MAX, FLOAT32_TINY
from .logits import Row, best_first, log_softmax
from .penalties import penalized, permitted


def length_divisors(length_penalty: float, longest: int) -> NDArray[np.float32]:
    """``length ** length_penalty`` for each length from 1, clipped to the normal float32 range."""
    with np.errstate(over="ignore"):
        powers = np.arange(1.0, longest + 1) ** length_penalty
    return powers.clip(FLOAT32_TINY, FLOAT32_MAX).astype(np.float32)


class Nodes(NamedTuple):
    """A trie, breadth first from the root, 0, with siblings ascending by id."""

    tokens: NDArray[np.int32]  # The id that leads to each node.
    first_child: NDArray[np.int32]  # Node n's children end where those of n + 1 begin.


class Beam(NamedTuple):
    tokens: list[int]  # These do not include the prompt.
    logprobs: list[np.float32]
    cum_logprob: np.float32
    node: int = 0  # The beam's node in the trie.
    parent: int = 0  # The beam of the previous step that this one extends.


class Candidate(NamedTuple):
    """Beam `parent` and one more token."""

    cum_logprob: np.float32
    parent: int
    token: int
    logprob: np.float32
    finishes: bool


@dataclass
class Search:
    """One request. It starts with one live beam, which is empty and has a sum of 0."""

    prompt: list[int]
    params: BeamParams
    max_new: int
    width: int
    trie: Nodes | None

    def __post_init__(self) -> None:
        self.live = [Beam([], [], np.float32(0))]  # The best comes first.
        self.pool: list[Beam] = []  # The finished hypotheses, best first.
        self._divisors = length_divisors(self.params.length_penalty, self.max_new)

    def step(self, logits: NDArray[np.float32], masks: NDArray[Any] | None) -> Finish:
        """Extend the live beams to n tokens. Live beam i reads row i; no other row is read.

        1. A NaN in a live beam's row, masked or not, is an `ERROR` and drops the live beams.
        2. Each live beam and token make a candidate (`_candidates`). Candidates rank by higher
           sum, then lower beam, then lower id.
        3. Of the best K candidates, those that finish join the pool, in rank order. The pool keeps
           its K best by `score`; on equal scores, the one that joined first.
        4. The best K of all the candidates that do not finish become the live beams, in rank
           order. (Taking them from the best ``(1 + len(end_ids)) * K`` gives the same beams,
           since each beam has only that many end ids. A trie may have more leaves.)
        5. The request ends with `LENGTH` if n is `max_new`. Otherwise it ends with `END` if no
           beam is live, even with an empty pool, or if `_expects_no_more`. Ending drops the
           live beams.
        """
        if np.isnan(logits[: len(self.live)]).any():
            self.live = []
            return Finish.ERROR
        length = len(self.live[0].tokens) + 1
        ranked = sorted(
            (
                candidate
                for i in range(len(self.live))
                for candidate in self._candidates(i, logits[i], None if masks is None else masks[i])
            ),
            key=lambda c: (-float(c.cum_logprob), c.parent, c.token),
        )
        finished = [self._extended(c) for c in ranked[: self.width] if c.finishes]
        self.pool = self.best(self.pool + finished)
        self.live = [self._extended(c) for c in [c for c in ranked if not c.finishes][: self.width]]
        if length < self.max_new and self.live and not self._expects_no_more(length):
            return Finish.RUNNING
        self.live = []
        return Finish.LENGTH if length == self.max_new else Finish.END

    def score(self, beam: Beam, length: int | None = None) -> np.float32:
        """The sum over ``length ** length_penalty``."""
        with np.errstate(over="ignore"):
            return np.float32(beam.cum_logprob / self._divisors[(length or len(beam.tokens)) - 1])

    def best(self, beams: list[Beam]) -> list[Beam]:
        """The K best by `score`. Equal ones keep their order."""
        return sorted(beams, key=lambda beam: -float(self.score(beam)))[: self.width]

    def unfinished(self) -> list[Beam]:
        """The live beams that count as results when those are read early."""
        return [beam for beam in self.live if beam.tokens and self.trie is None]

    def _candidates(self, parent: int, logits: Row, mask: NDArray[Any] | None) -> list[Candidate]:
        """A live beam's K best candidates that finish, and its K best that do not.

        A token's logprob is its log-softmax over the whole row, then the bias, then the repetition
        penalty; `normalize` may drop that log-softmax, or add one over what is left. Its sum is the
        beam's sum plus that. It is no candidate unless the sum is above -inf, or if the bitmask, a
        ban or the trie rules it out. A forced token has logprob 0, and only the trie rules it out.

        A closing token is an end id or, with a trie, a leaf instead. It is ruled out while the
        beam has fewer than `min_new_tokens` tokens, and otherwise finishes. Without a trie, every
        token that makes `max_new` finishes too.
        """
        beam, params = self.live[parent], self.params
        history = self.prompt + beam.tokens
        forced = params.forced_tokens.get(len(beam.tokens))
        if forced is not None:
            logprobs, passes = np.zeros_like(logits), np.arange(len(logits)) == forced
        elif not (logits > -np.inf).any():
            return []
        else:
            plain = logits if params.normalize == "never" else log_softmax(logits)
            logprobs = penalized(plain, params, history)
            passes = permitted(len(logits), params, history, mask)
        closes = np.zeros(len(logits), bool)
        if self.trie is None:
            closes[list(params.end_ids)] = True
        else:
            children = np.arange(*self.trie.first_child[beam.node : beam.node + 2])
            tokens, first = self.trie.tokens[children], self.trie.first_child
            passes &= np.isin(np.arange(len(logits)), tokens)
            closes[tokens] = first[children] == first[children + 1]
        if len(beam.tokens) < params.min_new_tokens and forced is None:
            passes &= ~closes
        if params.normalize == "after" and (logprobs[passes] > -np.inf).any():
            logprobs = log_softmax(np.where(passes, logprobs, -np.inf))
        finishes = closes | (self.trie is None and len(beam.tokens) + 1 == self.max_new)
        with np.errstate(over="ignore", invalid="ignore"):
            sums = beam.cum_logprob + logprobs
        return [
            Candidate(sums[token], parent, token, logprobs[token], kind)
            for kind in (True, False)
            for token in best_first(
                np.where(passes & (finishes == kind), sums, -np.inf), self.width
            ).tolist()
        ]

    def _extended(self, candidate: Candidate) -> Beam:
        beam, node = self.live[candidate.parent], 0
        if self.trie is not None:
            first, end = self.trie.first_child[beam.node : beam.node + 2]
            node = int(first + self.trie.tokens[first:end].searchsorted(candidate.token))
        tokens, logprobs = [*beam.tokens, candidate.token], [*beam.logprobs, candidate.logprob]
        return Beam(tokens, logprobs, candidate.cum_logprob, node, candidate.parent)

    def _expects_no_more(self, length: int) -> bool:
        """Whether the pool is full and `early_stopping` expects nothing more of the live beams.

        True expects nothing. The others go on while the best live beam would score strictly above
        the pool's worst: at `max_new` tokens for "never" with a positive `length_penalty`, and at
        the present `length` otherwise.
        """
        if len(self.pool) < self.width:
            return False
        if self.params.early_stopping is True:
            return True
        if self.params.early_stopping == "never" and self.params.length_penalty > 0:
            length = self.max_new
        return not self.score(self.live[0], length) > self.score(self.pool[-1])
