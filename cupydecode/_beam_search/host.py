"""`BeamSearch` on the CPU: runs `reference.beam_search`, and keeps the arrays that users read."""

import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._constants import Finish, Status
from .._params import BeamParams
from .._requests.interrupts import rerun_if_interrupted
from .._requests.requests import Requests
from .._runtime import View
from ..reference.beam_search import Beam, Nodes, Search
from ..reference.logits import as_float32
from .hypotheses import BeamHypotheses
from .trie import TokenTrie


class HostBeamSearch:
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
        self._lengths = arrays["lengths"].numpy()
        self._width = beam_width
        self._vocab_size = vocab_size
        self._pad_id = pad_id
        self._trie = None if trie is None else Nodes(trie._tokens, trie._first_child)
        self._searches: dict[int, Search] = {}

    def start(self, requests: Requests[BeamParams]) -> None:
        """Clears each slot's pool as ``init(pad_id)`` does."""
        for request in requests.each:
            slot, prompt = request.slot, requests.prompt(request).tolist()
            search = Search(prompt, request.params, request.max_new, self._width, self._trie)
            self._searches[slot] = search
            self._hypotheses.slice(slot, 1).init(self._pad_id)
            self._finish[slot], self._status[slot] = Finish.RUNNING, Status.OK
            self._lengths[slot] = 0

    def step(self, logits: View, bitmask: View | None, tokens: View, parents: View) -> None:
        """Live beam i of slot b reads row ``b * K + i`` or, given a row a request, row b.

        Afterwards row ``b * K + i`` holds live beam i's token and its parent's row. All other
        rows, such as those of a request that has just ended, hold `pad_id` and their own number.
        """
        rows = self._by_beam(as_float32(logits.values()[:, : self._vocab_size]))
        masks = None if bitmask is None else self._by_beam(bitmask.numpy())
        stepped = []
        for slot in np.flatnonzero(self._finish == Finish.RUNNING).tolist():
            search = copy.copy(self._searches[slot])
            finish = search.step(rows[slot], None if masks is None else masks[slot])
            stepped.append((slot, search, finish, self._lengths[slot] + 1))

        def record() -> None:
            new_tokens, new_parents = tokens.numpy(), parents.numpy()
            new_tokens[:], new_parents[:] = self._pad_id, np.arange(len(new_parents))
            for slot, search, finish, length in stepped:
                first = slot * self._width
                self._searches[slot], self._lengths[slot] = search, length
                for row, beam in enumerate(search.live, first):
                    new_tokens[row], new_parents[row] = beam.tokens[-1], first + beam.parent
                self._store(self._entries, slot, 0, search, search.pool)
                if search.pool:
                    self._hypotheses.num_beams[slot] = len(search.pool)
                    self._hypotheses.min_normed_scores[slot] = float(search.score(search.pool[-1]))
                if finish != Finish.RUNNING:
                    self._end(slot, finish)

        rerun_if_interrupted(record)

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
            written = row, entry, slice(max(length, arrays["lengths"][row, entry]))
            arrays["tokens"][written], arrays["logprobs"][written] = self._pad_id, 0
            arrays["tokens"][row, entry, :length] = beam.tokens
            arrays["logprobs"][row, entry, :length] = beam.logprobs
            arrays["lengths"][row, entry] = length
            arrays["scores"][row, entry] = search.score(beam)
            arrays["cum_logprobs"][row, entry] = beam.cum_logprob

    def _end(self, slot: int, finish: Finish) -> None:
        self._hypotheses.is_done[slot] = True
        self._status[slot] = Status.NAN_LOGITS if finish == Finish.ERROR else Status.OK
        self._finish[slot] = finish  # Set last, so that an interrupted `cancel` can be repeated.
