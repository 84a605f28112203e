"""Beam search for a batch of requests that come and go."""

from typing import Any

from .._arguments.checks import integer, require_no_overlap
from .._constants import MAX_BEAM_WIDTH, MAX_LENGTH, Finish
from .._params import BeamParams
from .._requests.slots import RequestSlots, out_pair
from .._runtime import View, compilable, untraced
from .gpu import GpuBeamSearch
from .host import HostBeamSearch
from .hypotheses import BeamHypotheses
from .results import BeamResults, Hypothesis
from .trie import TokenTrie


class BeamSearch(RequestSlots[BeamParams]):
    """Beam search for B requests of K beams each, with all of its state on the device.

    All memory is allocated here. A captured `step` serves any request that is started later.

    Parameters
    ----------
    batch_size : int
        B, the number of slots. Slot b has the rows from ``b * K`` to ``b * K + K - 1``.
    beam_width : int
        K, up to 1,024.
    vocab_size : int
        V, the vocabulary size. Logits may be wider; the extra columns are ignored.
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

    _engine: GpuBeamSearch | HostBeamSearch
    _defaults = BeamParams()

    @untraced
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
        self._set_public_arrays([getattr(pool, name) for name in BeamHypotheses.__annotations__])

        engine = GpuBeamSearch if self._place.on_gpu else HostBeamSearch
        self._engine = engine(
            pool, self._arrays, self._width, self._vocab_size, self._max_length, self._pad_id, trie
        )

    @property
    def beam_width(self) -> int:
        """The number of beams of each request."""
        return self._width

    @property
    def max_new_tokens(self) -> int | None:
        """The constructor's limit on what a request may generate, or None if it was given none."""
        return self._max_new_tokens

    @property
    def hypotheses(self) -> BeamHypotheses:
        """The pool of finished beams, for reading only. Its entries are in no stated order."""
        return self._hypotheses

    @untraced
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
        self._start(self._check([(slot, prompt_ids, params, None)]))

    @untraced
    def start_many(self, slots: Any, prompts: Any, params: Any = None) -> None:
        """`start` for several requests, in one upload and one launch. It starts all or none.

        Parameters
        ----------
        slots : integers
        prompts : a prompt for each slot
            Of any lengths, or the rows of one array.
        params : BeamParams, or one for each slot, optional
        """
        self._start_many(slots, prompts, params, None)

    @compilable
    def step(self, logits: Any, *, bitmask: Any = None, out: Any = None) -> tuple[Any, Any]:
        """Extend every running search by a token. Never waits for the GPU, and can be captured.

        Parameters
        ----------
        logits : float32, float16 or bfloat16 [rows, at least V] or [rows, 1, at least V]
            B * K rows, one a beam, or B rows, one for all the beams of a request. Only live beams'
            rows are read, and a new request has one live beam, its first.
        bitmask : int32 [rows, words] or bool [rows, V], optional
            Bit ``t % 32`` of word ``t // 32``, or True in column t, allows token t. One row can
            serve all. On the device of `logits`.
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
            bitmask = self._bitmask(bitmask, source)
        if out is None:
            tokens = source.place.new_array((beams,), "int64", "tokens")
            parents = source.place.new_array((beams,), "int64", "parents")
        else:
            first, second = out_pair(out, "tokens, parents")
            tokens = self._out(first, "out[0]", (beams,))
            parents = self._out(second, "out[1]", (beams,))
            require_no_overlap(tokens, parents, source, bitmask)
            require_no_overlap(parents, source, bitmask)
        self._place.mark_modified(self._public_arrays)
        bitmask = bitmask and self._for_engine(bitmask, source)
        self._engine.step(source, bitmask, tokens, parents)
        return tokens.array, parents.array

    @untraced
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
        finish, _, longest = self._outcome(slot)
        if finish == Finish.ERROR:
            raise ValueError(f"the search in slot {slot} failed: a live beam's logits held NaN")
        arrays = self._results(slot, 1, longest)
        found = {name: array.values()[0].tolist() for name, array in arrays.items()}
        return [
            Hypothesis(
                found["tokens"][i][:length],
                found["scores"][i],
                found["cum_logprobs"][i],
                found["logprobs"][i][:length],
            )
            for i, length in enumerate(found["lengths"][: found["counts"]])
        ]

    @untraced
    def results(self) -> BeamResults:
        """What `result` gives, for all slots, in new arrays. Never waits, and can be captured.

        Returns
        -------
        BeamResults
            `tokens` (int64) and `logprobs` [B, K, L]; `lengths` (int32), `scores` and
            `cum_logprobs` [B, K]; `counts` (int32) [B].
        """
        arrays = self._results(0, self._batch_size, self._length)
        return BeamResults(**{name: found.array for name, found in arrays.items()})

    def __repr__(self) -> str:
        return (
            f"BeamSearch({self._batch_size}, beam_width={self._width}, "
            f"vocab_size={self._vocab_size}, max_length={self._max_length}, "
            f"device={self._place.device!r})"
        )

    def _params(self, params: Any) -> BeamParams:
        checked = super()._params(params)
        if self._max_new_tokens and (checked.max_new_tokens or 0) > self._max_new_tokens:
            raise ValueError(
                f"max_new_tokens is {checked.max_new_tokens}, but this BeamSearch was built for at "
                f"most {self._max_new_tokens}"
            )
        return checked

    def _max_new(self, prompt_length: int, generated: int, params: BeamParams) -> int:
        return min(super()._max_new(prompt_length, generated, params), self._length)

    def _results(self, first_slot: int, count: int, columns: int) -> dict[str, View]:
        entries = count, self._width
        specs: dict[str, tuple[tuple[int, ...], str]] = {
            "tokens": ((*entries, columns), "int64"),
            "logprobs": ((*entries, columns), "float32"),
            "lengths": (entries, "int32"),
            "scores": (entries, "float32"),
            "cum_logprobs": (entries, "float32"),
            "counts": ((count,), "int32"),
        }
        out = {name: self._place.new_array(*spec, name) for name, spec in specs.items()}
        self._place.mark_modified(self._public_arrays)  # Live beams go to the pool's spare half.
        self._engine.results(first_slot, count, out)
        return out
