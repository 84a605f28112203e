"""A slow `BeamSearch`, written from "The rules" in docs/beam-search.md.

It is the oracle for `cupydecode.reference`, so it imports none of that. It ranks every candidate
in one sort, and keeps a catalogue as sets of sequences in place of a trie. Its sums are float32,
so that it meets the same ties as the library.
"""

import dataclasses
from types import SimpleNamespace

import numpy as np

from cupydecode import BeamParams

from ..support.decoding import after_bias_and_repetition_penalty, banned_tokens, log_softmax


@dataclasses.dataclass
class Beam:
    tokens: tuple = ()
    logprobs: tuple = ()
    cum_logprob: float = 0.0
    parent: int = 0


@dataclasses.dataclass
class Request:
    prompt: list
    params: BeamParams
    limit: int  # A beam may generate this many tokens.
    live: list
    pool: list
    running: bool = True
    failed: bool = False
    listed_as_finished: bool = True  # `cancel` clears this.

    def score(self, beam, length=None):
        divisor = float(length or len(beam.tokens)) ** self.params.length_penalty
        return np.float32(beam.cum_logprob) / np.float32(divisor)

    def best(self, beams, count):
        """The sort is stable, so the earlier of two equal scores ranks higher."""
        return sorted(beams, key=self.score, reverse=True)[:count]


class BeamSearchModel:
    """Has the methods of `BeamSearch` that the state machine calls, for NumPy arrays."""

    def __init__(
        self,
        batch_size,
        *,
        beam_width,
        vocab_size,
        max_length,
        max_new_tokens=None,
        pad_id=0,
        catalogue=None,
    ):
        self.batch_size, self.width, self.vocab_size = batch_size, beam_width, vocab_size
        self.max_length, self.pad_id = max_length, pad_id
        self.columns = min(max_length, max_new_tokens or max_length)
        self.catalogue, self.next_ids = set(catalogue or ()), {}
        for sequence in self.catalogue:
            for n, token in enumerate(sequence):
                self.next_ids.setdefault(sequence[:n], set()).add(token)
        if catalogue:
            self.columns = min(self.columns, max(map(len, catalogue)))
        self.requests = {}

    def start(self, slot, prompt, params):
        limit = min(self.columns, self.max_length - len(prompt), params.max_new_tokens or np.inf)
        self.requests[slot] = Request(list(prompt), params, limit, live=[Beam()], pool=[])

    def cancel(self, slot):
        if request := self.requests.get(slot):
            request.running = request.listed_as_finished = False

    def finished(self):
        items = sorted(self.requests.items())
        return [slot for slot, each in items if not each.running and each.listed_as_finished]

    def step(self, logits, bitmask):
        beams = self.batch_size * self.width
        tokens, parents = np.full(beams, self.pad_id, np.int64), np.arange(beams, dtype=np.int64)
        for slot, request in self.requests.items():
            if not request.running:
                continue
            first, count = slot * self.width, len(request.live)
            rows = list(range(first, first + count)) if len(logits) == beams else [slot] * count
            self._step(request, logits[rows], [None] * count if bitmask is None else bitmask[rows])
            for row, beam in enumerate(request.live, first):
                tokens[row], parents[row] = beam.tokens[-1], first + beam.parent
        return tokens, parents

    def results(self):
        found = {}
        for slot, request in self.requests.items():
            live = [beam for beam in request.live if beam.tokens and not self.catalogue]
            found[slot] = [] if request.failed else request.best(request.pool + live, self.width)
        return self._as_arrays(found)

    @property
    def hypotheses(self):
        pools = self._as_arrays({slot: request.pool for slot, request in self.requests.items()})
        worst = np.where(pools.counts, pools.scores[range(self.batch_size), pools.counts - 1], 0)
        requests = map(self.requests.get, range(self.batch_size))
        return SimpleNamespace(
            output_ids_tgt=pools.tokens,
            sequence_lengths_tgt=pools.lengths,
            cum_log_probs=pools.cum_logprobs,
            normed_scores=pools.scores,
            log_probs=pools.logprobs,
            min_normed_scores=worst,
            num_beams=pools.counts,
            is_done=np.array([each is not None and not each.running for each in requests]),
        )

    def _step(self, request, logits, bitmasks):
        if np.isnan(logits).any():
            request.live, request.running, request.failed = [], False, True
            return
        beams, length = request.live, len(request.live[0].tokens) + 1
        inputs = zip(beams, logits, bitmasks, strict=True)
        logprobs = np.array([self._logprobs(request, *each) for each in inputs])
        sums = np.float32([[beam.cum_logprob] for beam in beams]) + logprobs

        # A stable sort of the flat array gives ties to the lower beam, then the lower id.
        order = np.argsort(-sums, axis=None, kind="stable")[: (sums > -np.inf).sum()]
        request.live, finished = [], []
        for rank, index in enumerate(order.tolist()):
            parent, token = divmod(index, self.vocab_size)
            tokens = *beams[parent].tokens, token
            history = *beams[parent].logprobs, logprobs[parent, token]
            candidate = Beam(tokens, history, sums[parent, token], parent)
            if self._is_complete(request, tokens) or (
                length == request.limit and not self.catalogue
            ):
                finished += [candidate] if rank < self.width else []
            else:
                request.live.append(candidate)
            if len(request.live) == self.width or (length == request.limit and rank >= self.width):
                break
        request.pool = request.best(request.pool + finished, self.width)
        if length == request.limit or not request.live or self._stops_early(request, length):
            request.live, request.running = [], False

    def _is_complete(self, request, tokens):
        return tokens in self.catalogue if self.catalogue else tokens[-1] in request.params.end_ids

    def _logprobs(self, request, beam, logits, bitmask):
        """Rule 1: float32 [V], with -inf for each token that cannot follow `beam`."""
        params, history = request.params, request.prompt + list(beam.tokens)
        scores = np.full(self.vocab_size, -np.inf, np.float32)
        if len(beam.tokens) in params.forced_tokens:
            scores[params.forced_tokens[len(beam.tokens)]] = 0
        elif logits.max() > -np.inf:
            scores = logits if params.normalize == "never" else log_softmax(logits)
            scores = after_bias_and_repetition_penalty(scores, params, history)
            scores[banned_tokens(self.vocab_size, params, history, bitmask)] = -np.inf
            if len(beam.tokens) < params.min_new_tokens:
                for token in self.next_ids.get(beam.tokens, params.end_ids):
                    if self._is_complete(request, (*beam.tokens, token)):
                        scores[token] = -np.inf
        if self.catalogue:
            scores[~np.isin(np.arange(self.vocab_size), list(self.next_ids[beam.tokens]))] = -np.inf
        if params.normalize == "after" and scores.max() > -np.inf:
            scores = log_softmax(scores).astype(np.float32)
        return scores

    def _stops_early(self, request, length):
        """Applies the table of `early_stopping` under rule 6."""
        params = request.params
        if len(request.pool) < self.width:
            return False
        if params.early_stopping == "never" and params.length_penalty > 0:
            length = request.limit
        best_live, worst = request.score(request.live[0], length), request.score(request.pool[-1])
        return params.early_stopping is True or best_live <= worst

    def _as_arrays(self, beams_by_slot):
        """The beams in the arrays of `BeamSearch.results`."""
        shape = self.batch_size, self.width
        arrays = SimpleNamespace(
            tokens=np.full((*shape, self.columns), self.pad_id),
            logprobs=np.zeros((*shape, self.columns)),
            lengths=np.zeros(shape, int),
            scores=np.full(shape, -np.inf),
            cum_logprobs=np.full(shape, -np.inf),
            counts=np.zeros(self.batch_size, int),
        )
        for slot, beams in beams_by_slot.items():
            arrays.counts[slot] = len(beams)
            for i, beam in enumerate(beams):
                length = arrays.lengths[slot, i] = len(beam.tokens)
                arrays.tokens[slot, i, :length] = beam.tokens
                arrays.logprobs[slot, i, :length] = beam.logprobs
                arrays.scores[slot, i] = self.requests[slot].score(beam)
                arrays.cum_logprobs[slot, i] = beam.cum_logprob
        return arrays
