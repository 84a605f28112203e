"""The definition of `BeamSearch`, a request at a time. `Search.step` states the rules.

All arithmetic is float32, with one rounding for each operation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .logits import Row, as_float32, best_first, log_softmax
from .penalties import penalized, permitted

if TYPE_CHECKING:
    from .._beam_hypotheses import BeamHypotheses
    from .._params import BeamParams
    from .._runtime import View
    from .._trie import TokenTrie

_FLOAT32 = np.finfo(np.float32)


def length_divisors(length_penalty: float, longest: int) -> Row:
    """``length ** length_penalty`` for each length from 1, kept a normal float32."""
    with np.errstate(over="ignore"):
        powers = np.arange(1.0, longest + 1) ** length_penalty
    return as_float32(powers.clip(_FLOAT32.tiny, _FLOAT32.max))


class Beam(NamedTuple):
    tokens: list[int]  # generated only
    logprobs: list[np.float32]
    cum_logprob: np.float32
    node: int = 0  # in the trie
    parent: int = 0  # the beam of the step before that this one extends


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
    trie: TokenTrie | None

    def __post_init__(self) -> None:
        self.live = [Beam([], [], np.float32(0))]  # best first
        self.pool: list[Beam] = []  # the finished hypotheses, best first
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
        penalty. Its sum is the beam's sum plus that. It is no candidate unless the sum is above
        -inf, or if the bitmask, a bad word, a repeated n-gram or the trie rules it out.

        A closing token is an end id or, with a trie, a leaf instead. It is ruled out while the
        beam has fewer than `min_new_tokens` tokens, and otherwise finishes. Without a trie, every
        token that makes `max_new` finishes too.
        """
        beam, params = self.live[parent], self.params
        if not (logits > -np.inf).any():
            return []
        history = self.prompt + beam.tokens
        logprobs = penalized(log_softmax(logits), params, history)
        passes = permitted(len(logits), params, history, mask)
        closes = np.zeros(len(logits), bool)
        if self.trie is None:
            closes[list(params.end_ids)] = True
        else:
            children = np.arange(*self.trie._first_child[beam.node : beam.node + 2])
            tokens, first = self.trie._tokens[children], self.trie._first_child
            passes &= np.isin(np.arange(len(logits)), tokens)
            closes[tokens] = first[children] == first[children + 1]
        if len(beam.tokens) < params.min_new_tokens:
            passes &= ~closes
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
            first, end = self.trie._first_child[beam.node : beam.node + 2]
            node = int(first + self.trie._tokens[first:end].searchsorted(candidate.token))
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


class NumpyBeamSearch:
    """Runs the searches, and mirrors their pools in `hypotheses`."""

    def __init__(
        self,
        hypotheses: BeamHypotheses,
        arrays: dict[str, View],
        beam_width: int,
        vocab_size: int,
        max_length: int,
        pad_id: int,
        trie: TokenTrie | None,
    ) -> None:
        self._hypotheses = hypotheses
        self._entries = {
            "tokens": np.asarray(hypotheses.output_ids_tgt),
            "logprobs": np.asarray(hypotheses.log_probs),
            "lengths": np.asarray(hypotheses.sequence_lengths_tgt),
            "scores": np.asarray(hypotheses.normed_scores),
            "cum_logprobs": np.asarray(hypotheses.cum_log_probs),
        }
        self._finish, self._status = arrays["finish"].numpy(), arrays["status"].numpy()
        self._width = beam_width
        self._vocab_size = vocab_size
        self._pad_id = pad_id
        self._trie = trie
        self._searches: dict[int, Search] = {}

    def start(self, slot: int, prompt: NDArray[np.int32], params: BeamParams, max_new: int) -> None:
        """Clears the slot's pool as ``init(pad_id)`` does."""
        self._searches[slot] = Search(prompt.tolist(), params, max_new, self._width, self._trie)
        self._hypotheses.slice(slot, 1).init(self._pad_id)
        self._finish[slot], self._status[slot] = Finish.RUNNING, Status.OK

    def step(self, logits: View, bitmask: View | None, tokens: View, parents: View) -> None:
        """Live beam i of slot b reads row ``b * K + i`` or, given a row a request, row b.

        Afterwards row ``b * K + i`` holds live beam i's token and its parent's row. All other
        rows, such as those of a request that has just ended, hold `pad_id` and their own number.
        """
        rows = self._by_beam(as_float32(logits.values()[:, : self._vocab_size]))
        masks = None if bitmask is None else self._by_beam(bitmask.numpy())
        new_tokens, new_parents = tokens.numpy(), parents.numpy()
        new_tokens[:], new_parents[:] = self._pad_id, np.arange(len(new_parents))
        for slot in np.flatnonzero(self._finish == Finish.RUNNING).tolist():
            search, first = self._searches[slot], slot * self._width
            finish = search.step(rows[slot], None if masks is None else masks[slot])
            for row, beam in enumerate(search.live, first):
                new_tokens[row], new_parents[row] = beam.tokens[-1], first + beam.parent
            self._store(self._entries, slot, 0, search, search.pool)
            if search.pool:
                self._hypotheses.num_beams[slot] = len(search.pool)
                self._hypotheses.min_normed_scores[slot] = float(search.score(search.pool[-1]))
            if finish != Finish.RUNNING:
                self._end(slot, finish)

    def cancel(self, slot: int) -> None:
        """Keeps the live beams, so the results stay what they were."""
        if self._finish[slot] == Finish.RUNNING:
            self._end(slot, Finish.CANCELLED)

    def results(self, first_slot: int, count: int, out: dict[str, View]) -> None:
        """The K best of each pool and its `unfinished` beams; none for an idle or failed slot.

        Unfinished beam i is scored at its present length and copied to entry K + i of the pool,
        which `num_beams` does not count. On equal scores, the pool's own come first.
        """
        arrays = {name: array.numpy() for name, array in out.items()}
        blanks = {"tokens": self._pad_id, "scores": -np.inf, "cum_logprobs": -np.inf}
        for name, array in arrays.items():
            array[...] = blanks.get(name, 0)
        for row, slot in enumerate(range(first_slot, first_slot + count)):
            if self._finish[slot] not in (Finish.IDLE, Finish.ERROR):
                search = self._searches[slot]
                self._store(self._entries, slot, self._width, search, search.unfinished())
                best = search.best(search.pool + search.unfinished())
                self._store(arrays, row, 0, search, best)
                arrays["counts"][row] = len(best)

    def _by_beam(self, rows: NDArray[Any]) -> NDArray[Any]:
        """`[B * K, n]` or `[B, n]` as `[B, K, n]`."""
        requests, columns = len(self._finish), rows.shape[1]
        grouped = rows.reshape(requests, len(rows) // requests, columns)
        return np.broadcast_to(grouped, (requests, self._width, columns))

    def _store(
        self, arrays: dict[str, Any], row: int, first: int, search: Search, beams: list[Beam]
    ) -> None:
        for entry, beam in enumerate(beams, first):
            length = len(beam.tokens)
            blanks = arrays["tokens"].shape[-1] - length
            arrays["tokens"][row, entry] = beam.tokens + [self._pad_id] * blanks
            arrays["logprobs"][row, entry] = beam.logprobs + [0] * blanks
            arrays["lengths"][row, entry] = length
            arrays["scores"][row, entry] = search.score(beam)
            arrays["cum_logprobs"][row, entry] = beam.cum_logprob

    def _end(self, slot: int, finish: Finish) -> None:
        self._finish[slot] = finish
        self._status[slot] = Status.NAN_LOGITS if finish == Finish.ERROR else Status.OK
        self._hypotheses.is_done[slot] = True
