"""Beam search for a batch of requests that come and go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._beam_hypotheses import BeamHypotheses
from .._checks import apart, integer
from .._constants import MAX_BEAM_WIDTH, MAX_LENGTH, Finish
from .._params import BeamParams
from .._runtime import View
from .._slots.slots import Slots, abridged
from .._trie import TokenTrie
from ..reference.beam_search import NumpyBeamSearch
from .gpu import GpuBeamSearch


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


class BeamSearch(Slots):
    """Beam search for B requests of K beams each, with all of its state on the device.

    All memory is allocated here. A captured `step` serves any request that is started later.

    Parameters
    ----------
    batch_size : int
        B, the number of slots. Slot b has the rows from ``b * K`` to ``b * K + K - 1``.
    beam_width : int
        K, up to 1,024.
    vocab_size : int
        V. Logits may be wider; the extra columns are ignored.
    max_length : int
        The most ids that a beam may hold, the prompt included.
    max_new_tokens : int, optional
        The most that any request may generate. Memory grows with L, which is the least of this,
        `max_length` and the trie's depth.
    pad_id : int
        What a row without a live beam yields.
    trie : TokenTrie, optional
        The only sequences that may be produced. A hypothesis then finishes at the end of one of
        them, and nowhere else.
    like : array, optional
        The state takes this array's library and device. The default is CuPy's current device.

    Examples
    --------
    >>> import numpy as np
    >>> table = np.log([[0.1, 0.5, 0.4], [0.4, 0.3, 0.3], [0.9, 0.05, 0.05]])  # by the last id
    >>> search = BeamSearch(1, beam_width=2, vocab_size=3, max_length=8, like=table)
    >>> search.start(0, [0], BeamParams(end_ids=0))
    >>> tokens = [0]
    >>> while not search.done():
    ...     tokens, parents = search.step(table[tokens])
    >>> search.result(0)[0]
    Hypothesis(tokens=[2, 0], score=-0.5108, cum_logprob=-1.022)
    """

    _engine: GpuBeamSearch | NumpyBeamSearch

    def __init__(
        self,
        batch_size: int,
        *,
        beam_width: int,
        vocab_size: int,
        max_length: int,
        max_new_tokens: int | None = None,
        pad_id: int = 0,
        trie: TokenTrie | None = None,
        like: Any = None,
    ) -> None:
        self._width = integer(beam_width, "beam_width", 1, MAX_BEAM_WIDTH)
        if max_new_tokens is not None:
            max_new_tokens = integer(max_new_tokens, "max_new_tokens", 1, MAX_LENGTH)
        self._max_new_tokens = max_new_tokens
        super().__init__(batch_size, vocab_size, max_length, pad_id, like)
        self._length = min(self._max_length, max_new_tokens or MAX_LENGTH)
        if trie is not None:
            if not isinstance(trie, TokenTrie):
                raise TypeError(f"trie must be a TokenTrie, got {type(trie).__name__}")
            if trie._max_id >= self._vocab_size:
                raise ValueError(f"trie has the id {trie._max_id}, but vocab_size is {vocab_size}")
            self._length = min(self._length, trie._depth)
        self._hypotheses = pool = BeamHypotheses.empty(like=self._arrays["finish"].array)
        pool.reshape(self._batch_size, self._width, self._length)
        pool.init(self._pad_id)

        engine = GpuBeamSearch if self._place.on_gpu else NumpyBeamSearch
        self._engine = engine(
            pool, self._arrays, self._width, self._vocab_size, self._max_length, self._pad_id, trie
        )

    @property
    def hypotheses(self) -> BeamHypotheses:
        """The pool of finished beams, for reading only. Its entries are in no stated order."""
        return self._hypotheses

    def start(self, slot: int, prompt_ids: Any, params: BeamParams | None = None) -> None:
        """Put a request in `slot`, in place of what it held. If this raises, nothing has changed.

        Parameters
        ----------
        slot : int
        prompt_ids : integer [n] or [1, n]
            Shorter than `max_length`, and possibly empty. A GPU array is read back to be checked,
            which waits for the GPU; with a host prompt the call does not wait.
        params : BeamParams, optional
        """
        slot = self._slot(slot)
        prompt, params, max_new = self._request(prompt_ids, params, BeamParams)
        if self._max_new_tokens and (params.max_new_tokens or 0) > self._max_new_tokens:
            raise ValueError(
                f"max_new_tokens is {params.max_new_tokens}, but this BeamSearch was built for at "
                f"most {self._max_new_tokens}"
            )
        self._engine.start(slot, prompt, params, min(max_new, self._length))
        self._cancelled[slot] = False

    def step(self, logits: Any, *, bitmask: Any = None, out: Any = None) -> tuple[Any, Any]:
        """Extend every running search by a token. Never waits for the GPU, and can be captured.

        Parameters
        ----------
        logits : float32, float16 or bfloat16 [rows, at least V] or [rows, 1, at least V]
            B * K rows, one a beam, or B rows, one for all the beams of a request. Only live beams'
            rows are read, and a new request has one live beam, its first.
        bitmask : int32 [rows, words] or [words], optional
            Bit ``t % 32`` of word ``t // 32`` allows token t. On the device of `logits`.
        out : pair of int64 [B * K] or [B * K, 1], optional

        Returns
        -------
        tokens, parents : int64 [B * K]
            Row i continues the former row ``parents[i]`` with ``tokens[i]``. A request's live
            beams come first, best first; other rows yield `pad_id` and their own number. These
            are `out`, or arrays of the library of `logits`.
        """
        source = self._logits(logits)
        rows, beams = source.shape[0], self._batch_size * self._width
        if rows != beams and rows != self._batch_size:
            raise ValueError(
                f"logits must have {beams} rows, one a beam, or {self._batch_size}, one a request; "
                f"got {rows}"
            )
        if bitmask is not None:
            bitmask = self._bitmask(bitmask, rows)
        if out is None:
            tokens = source.place.result((beams,), "int64", "tokens")
            parents = source.place.result((beams,), "int64", "parents")
        else:
            tokens, parents = self._out_pair(out, beams)
        self._engine.step(source, bitmask, tokens, parents)
        return tokens.array, parents.array

    def result(self, slot: int) -> list[Hypothesis]:
        """Up to K hypotheses, best first. Waits for the GPU.

        Before the search has ended, its live beams compete with the finished ones, unless it has
        a trie. Reading them does not alter the search.

        Raises
        ------
        ValueError
            If the request ended on NaN logits, or the slot has never held one.
        """
        slot = self._slot(slot)
        if self._outcome(slot)[0] == Finish.ERROR:
            raise ValueError(f"the search in slot {slot} failed: a live beam's logits held NaN")
        found = {k: array.values()[0].tolist() for k, array in self._results(slot, 1).items()}
        return [
            Hypothesis(
                found["tokens"][i][:length],
                found["scores"][i],
                found["cum_logprobs"][i],
                found["logprobs"][i][:length],
            )
            for i, length in enumerate(found["lengths"][: found["counts"]])
        ]

    def results(self) -> BeamResults:
        """What `result` gives, for all slots, in new arrays. Never waits, and can be captured.

        Returns
        -------
        BeamResults
            `tokens` (int64) and `logprobs` [B, K, L]; `lengths` (int32), `scores` and
            `cum_logprobs` [B, K]; `counts` (int32) [B].
        """
        return BeamResults(**{k: v.array for k, v in self._results(0, self._batch_size).items()})

    def __repr__(self) -> str:
        return (
            f"BeamSearch({self._batch_size}, beam_width={self._width}, "
            f"vocab_size={self._vocab_size}, max_length={self._max_length}, "
            f"device={self._place.device!r})"
        )

    def _out_pair(self, out: Any, rows: int) -> tuple[View, View]:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise TypeError(f"out must be a pair (tokens, parents), got {type(out).__name__}")
        tokens, parents = self._out(out[0], "out[0]", rows), self._out(out[1], "out[1]", rows)
        apart(tokens, parents)
        return tokens, parents

    def _results(self, first_slot: int, count: int) -> dict[str, View]:
        entries = count, self._width
        specs: dict[str, tuple[tuple[int, ...], str]] = {
            "tokens": ((*entries, self._length), "int64"),
            "logprobs": ((*entries, self._length), "float32"),
            "lengths": (entries, "int32"),
            "scores": (entries, "float32"),
            "cum_logprobs": (entries, "float32"),
            "counts": ((count,), "int32"),
        }
        out = {name: self._place.result(*spec, name) for name, spec in specs.items()}
        self._engine.results(first_slot, count, out)
        return out
