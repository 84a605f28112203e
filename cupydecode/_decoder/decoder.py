"""The whole decode step for a batch of requests that come and go."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import (
    integer,
    integers,
    require_no_overlap,
    require_no_partial_overlap,
    to_device,
)
from .._constants import MAX_DRAFTS, MAX_MATCH, MAX_TOP_LOGPROBS, Status
from .._grammar import Vocabulary, vocabulary_of
from .._params import SamplingParams
from .._requests.requests import Request, Requests
from .._requests.slots import RequestSlots, out_pair
from .._runtime import Place, View, compilable, untraced
from ..reference.noise import new_seed
from ..reference.thinking import Thinking
from .config import Config
from .drafts import draft_rows, offsets_for, verify_logits
from .gpu import GpuDecoder
from .grammars import matcher_for
from .host import HostDecoder
from .masks import MaskLoader
from .results import REASONS, Completion, DecoderState, Update, top_logprob_dicts
from .rows import checked_slots, one_for_each_row
from .table import SlotTable, slot_table
from .text import detokenizer
from .token_bytes import token_table
from .updates import Checkpoint, Updates


class Decoder(RequestSlots[SamplingParams]):
    """Penalties, bans, sampling, history and stop tests for B requests, in one launch a step.

    A captured `step` serves any request that is started later. All memory is allocated here, but
    for the little that a slot takes for its first request with DRY. Printing a decoder shows its
    slots as a table, which waits for the GPU.

    `step`, `edit`, `verify` and `draft` do not wait for the GPU, unless a request with a grammar is
    running. They then wait for the step before.

    Parameters
    ----------
    batch_size : int
        B, the number of slots.
    vocab_size : int
        V, the vocabulary size. Logits may be wider; the extra columns are ignored.
    max_length : int
        The most ids that a request may hold, its prompt included.
    top_logprobs : int
        How many alternatives to record at each step of a request that asks for `logprobs`.
    pad_id : int
        What a slot yields when it is not running.
    token_bytes : list of bytes, optional
        Each id's text in UTF-8, as `hf.token_bytes` gives it; ids past the list's end have none.
        Needed for `stop_strings` and `grammar`, and for `text` in results.
    max_drafts : int
        The most drafts a row, up to 64, that `verify` and `draft` take.
    like : array, optional
        The state takes this array's library and device. The default is CuPy's current device.

    Examples
    --------
    >>> import numpy as np
    >>> decoder = Decoder(2, vocab_size=4, max_length=8, pad_id=-1, like=np.empty(0))
    >>> decoder.start(0, [1], SamplingParams(temperature=0, no_repeat_ngram_size=1, end_ids=0))
    >>> while not decoder.done():
    ...     print(decoder.step(np.array([[0.0, 1, 2, 3], [0, 0, 0, 0]])))
    [ 3 -1]
    [ 2 -1]
    [ 0 -1]
    >>> decoder.result(0)
    Completion(tokens=[3, 2, 0], finish_reason='end')
    """

    _engine: GpuDecoder | HostDecoder
    _masks: MaskLoader | None
    _defaults = SamplingParams()

    @untraced
    def __init__(
        self,
        batch_size: int,
        *,
        vocab_size: int,
        max_length: int,
        top_logprobs: int = 0,
        pad_id: int = 0,
        token_bytes: Any = None,
        max_drafts: int = 0,
        like: Any = None,
    ) -> None:
        top = integer(top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
        max_drafts = integer(max_drafts, "max_drafts", 0, MAX_DRAFTS)
        super().__init__(batch_size, vocab_size, max_length, pad_id, like)
        slots, size, length = self._batch_size, self._vocab_size, self._max_length
        table = None if token_bytes is None else token_table(token_bytes, size)
        self._config = Config(slots, size, length, top, self._pad_id, max_drafts, table)
        self._allocate("tokens", "int64", length, fill=self._pad_id)
        self._allocate("logprobs", "float32", length)
        self._allocate("last_tokens", "int64", fill=self._pad_id)
        self._allocate("running", "bool")
        self._allocate("history", "int64", length, fill=self._pad_id)
        self._allocate("prompt_lengths", "int32")
        self._allocate("top_tokens", "int32", length, top, fill=-1)
        self._allocate("top_logprobs", "float32", length, top, fill=-np.inf)
        self._set_public_arrays([self._arrays[name].array for name in DecoderState.__annotations__])
        self._state = DecoderState(*self._public_arrays)
        self._updates = Updates(slots, table)
        if self._place.on_gpu:
            self._engine = GpuDecoder(self._arrays, self._config, self._later_arrays)
            self._masks = self._engine.masks
        else:  # This engine makes each of a grammar's masks just when it needs it.
            self._engine, self._masks = HostDecoder(self._arrays, self._config), None

    @property
    def state(self) -> DecoderState:
        """The decoder's own arrays, which every step updates in place."""
        return self._state

    @property
    def top_logprobs(self) -> int:
        """How many alternatives are recorded at each step of a request that asks for `logprobs`."""
        return self._config.top_count

    @property
    def max_drafts(self) -> int:
        """The most drafts a row that `verify` and `draft` take."""
        return self._config.max_drafts

    @untraced
    def start(
        self,
        slot: int,
        prompt_ids: Any,
        params: SamplingParams | None = None,
        *,
        output_ids: Any = (),
    ) -> None:
        """Put a request in `slot`, in place of what it held. If this raises, nothing has changed.

        Parameters
        ----------
        slot : int
        prompt_ids : integer [n] or [1, n]
            Shorter than `max_length`, and possibly empty. Ids outside the vocabulary, such as an
            image's placeholders, are never penalised. A GPU array is read back, which waits for the
            GPU; with a host prompt the call does not wait.
        params : SamplingParams, optional
        output_ids : integer [n] or [1, n]
            Tokens that count as already generated. With its seed, a request that is restarted with
            its output so far goes on exactly as it would have. Their logprobs are NaN.
        """
        self._start(self._check([(slot, prompt_ids, params, output_ids)]))

    @untraced
    def start_many(
        self, slots: Any, prompts: Any, params: Any = None, *, output_ids: Any = None
    ) -> None:
        """`start` for several requests, in one upload and one launch. It starts all or none.

        Parameters
        ----------
        slots : integers
        prompts : a prompt for each slot
            Of any lengths, or the rows of one array.
        params : SamplingParams, or one for each slot, optional
        output_ids : ids for each slot, optional
        """
        self._start_many(slots, prompts, params, output_ids)

    @compilable
    def step(
        self,
        logits: Any,
        *,
        tokens: Any = None,
        slots: Any = None,
        bitmask: Any = None,
        out: Any = None,
    ) -> Any:
        """Generate one token for each running slot. Can be captured.

        Parameters
        ----------
        logits : float32, float16 or bfloat16 [rows, at least V] or [rows, 1, at least V]
            Without `slots`, one row for each slot. It is not modified.
        tokens : integer [rows] or [rows, 1], optional
            Tokens to record in place of draws, whatever is banned or forced. A negative entry draws
            as usual, and an id of V or more ends its request with "error".
        slots : integer [rows] or [rows, 1], optional
            Each row's slot; a negative one skips the row. On the host, a slot that is repeated or
            too large raises. In a GPU array such a row is skipped, and the first to name a slot
            steps it.
        bitmask : int32 [rows, words] or bool [rows, V], optional
            Bit ``t % 32`` of word ``t // 32``, or True in column t, allows token t. One row can
            serve all. On the device of `logits`.
        out : int64 [rows] or [rows, 1], optional

        Returns
        -------
        int64 [rows]
            `out`, or an array of the library of `logits`. A row that is skipped or fails, or whose
            slot is not running, yields `pad_id`.
        """
        source, slot_map, bitmask = self._row_arguments(logits, slots, bitmask)
        rows = source.shape[0]
        drawn = self._result(out, "out", (rows,), source.place, source, bitmask)
        if tokens is not None:
            tokens = to_device(source.place, one_for_each_row(tokens, "tokens", rows, "logits"))
            require_no_partial_overlap(drawn, tokens)
            # One row must not change the state that another reads as its token.
            if slot_map or not tokens.same_elements(self._arrays["last_tokens"]):
                require_no_overlap(tokens, *self._arrays.values())
        self._place.mark_modified(self._public_arrays)
        bitmask = bitmask and self._for_engine(bitmask, source)
        masks = self._load_masks(source.place, slots)
        self._engine.step(source, slot_map, bitmask, tokens, drawn)
        if masks:
            masks.note_step(source.place)
        return drawn.array

    @compilable
    def edit(self, logits: Any, *, slots: Any = None, bitmask: Any = None, out: Any = None) -> Any:
        """The logits that `step` would filter: those after the bias, the penalties and the bans.

        It changes nothing. Apply a rule of your own to the result, draw a token, and pass that to
        `step` as `tokens`. Can be captured.

        Parameters
        ----------
        logits, slots, bitmask
            As in `step`.
        out : float32 [rows, V], optional

        Returns
        -------
        float32 [rows, V]
            What is banned or masked is -inf. A forced token is 0, and the rest of its row -inf. A
            row that is skipped, or whose slot is not running, is copied as it is.

        Examples
        --------
        >>> import numpy as np
        >>> decoder = Decoder(1, vocab_size=3, max_length=8, like=np.empty(0))
        >>> decoder.start(0, [1], SamplingParams(repetition_penalty=2, bad_words=[[2]]))
        >>> decoder.edit(np.array([[1.0, 3.0, 5.0]])).tolist()
        [[1.0, 1.5, -inf]]
        """
        source, slot_map, bitmask = self._row_arguments(logits, slots, bitmask)
        shape, place = (source.shape[0], self._vocab_size), source.place
        edited = self._result(out, "out", shape, place, source, bitmask, dtype="float32")
        bitmask = bitmask and self._for_engine(bitmask, source)
        self._load_masks(place, slots, is_step=False)
        self._engine.edit(source, slot_map, bitmask, edited)
        return edited.array

    @compilable
    def verify(
        self,
        logits: Any,
        drafts: Any,
        *,
        slots: Any = None,
        offsets: Any = None,
        bitmask: Any = None,
        out: Any = None,
    ) -> tuple[Any, Any]:
        """Step each row through its positions for as long as the tokens equal its drafts.

        The result is, bit for bit, that of calling `step` on each position in turn, and stopping
        after the first token that differs from its draft or ends the request. Can be captured.

        Parameters
        ----------
        logits : float32, float16 or bfloat16 [rows, n + 1, at least V]
            Position j follows the first j drafts. What is not reached has no effect.
        drafts : integer [rows, n]
            n is at most `max_drafts`. A draft outside the vocabulary, such as -1, matches nothing.
        slots : integer [rows], optional
            As in `step`.
        offsets : integer [rows + 1], optional
            Makes `logits` ``[N, at least V]`` and `bitmask` ``[N, words or V]``. Row r has the
            positions from ``offsets[r]`` to ``offsets[r + 1]``, at most n + 1. Other offsets raise
            on the host; in a GPU array they skip the row.
        bitmask : int32 [rows, n + 1, words] or bool [rows, n + 1, V], optional
            As in `step`.
        out : pair of int64 [rows, n + 1] and int32 [rows], optional

        Returns
        -------
        tokens : int64 [rows, n + 1]
            Each row's new tokens, then `pad_id`.
        counts : int32 [rows]
            How many there are.
        """
        source = verify_logits(logits, self._vocab_size, ragged=offsets is not None)
        self._check_device(source)
        place = source.place
        given = draft_rows(drafts, None if offsets is not None else source.shape[0], self._config)
        rows, n = given.shape
        if offsets is not None:
            offsets = to_device(place, offsets_for(offsets, rows, n, source.shape[0]))
        elif source.shape[1] != n + 1:
            raise ValueError(
                f"logits must have {n + 1} positions for {n} drafts, got {source.shape[1]}"
            )
        drafts, slot_map = to_device(place, given), self._slot_map(slots, rows, place, "drafts")
        if bitmask is not None:
            bitmask = self._bitmask(bitmask, source)
        first, second = (None, None) if out is None else out_pair(out, "tokens, counts")
        read = source, drafts, offsets, bitmask
        tokens = self._result(first, "out[0]", (rows, n + 1), place, *read)
        counts = self._result(second, "out[1]", (rows,), place, tokens, *read, dtype="int32")
        self._place.mark_modified(self._public_arrays)
        bitmask = bitmask and self._for_engine(bitmask, source)
        masks = self._load_masks(place, slots, given)
        self._engine.verify(source, drafts, slot_map, offsets, bitmask, tokens, counts)
        if masks:
            masks.note_step(place)
        return tokens.array, counts.array

    @untraced
    def draft(
        self,
        logits: Any,
        drafts: Any = None,
        *,
        slots: Any = None,
        bitmask: Any = None,
        out: Any = None,
    ) -> Any:
        """What `step` would draw from a draft model's logits, had `drafts` been accepted.

        It changes nothing. It uses the random numbers that `verify` will, so that its token is
        mostly accepted. Can be captured.

        Parameters
        ----------
        logits, slots, bitmask, out
            As in `step`.
        drafts : integer [rows, j], optional
            The drafts so far, at most `max_drafts`.

        Returns
        -------
        int64 [rows]
            -1 for a row that is skipped or fails, or whose request has ended or would have.
        """
        source, slot_map, bitmask = self._row_arguments(logits, slots, bitmask)
        rows, place = source.shape[0], source.place
        given = None if drafts is None else draft_rows(drafts, rows, self._config)
        drafts = given and to_device(place, given)
        tokens = self._result(out, "out", (rows,), place, source, drafts, bitmask)
        bitmask = bitmask and self._for_engine(bitmask, source)
        self._load_masks(place, slots, given, is_step=False)
        self._engine.draft(source, drafts, slot_map, bitmask, tokens)
        return tokens.array

    @untraced
    def lookup(
        self, n: int, *, min_match: int = 2, max_match: int = 8, slots: Any = None, out: Any = None
    ) -> Any:
        """Draft the ids that followed an earlier occurrence of each request's last ones.

        The longest match in prompt and output wins, then the one with most ids after it, up to n,
        then the latest. Never waits for the GPU, and can be captured.

        Parameters
        ----------
        n : int
            How many, up to 64.
        min_match, max_match : int
            How many of the last ids must match, and how many are compared: from 1 to 128.
        slots : integer [rows], optional
            As in `step`.
        out : int64 [rows, n], optional

        Returns
        -------
        int64 [rows, n]
            -1 where there is no draft.
        """
        n = integer(n, "n", 0, MAX_DRAFTS)
        min_match = integer(min_match, "min_match", 1, MAX_MATCH)
        max_match = integer(max_match, "max_match", min_match, MAX_MATCH)
        slots = self._slot_map(slots, None, self._place)
        rows = slots.shape[0] if slots else self._batch_size
        drafts = self._result(out, "out", (rows, n), self._place)
        self._engine.lookup(min_match, max_match, slots, drafts)
        if self._masks and self._masks.requests and not self._place.capturing():
            self._masks.note_lookup(drafts)
        return drafts.array

    @untraced
    def prepare_masks(self, drafts: Any = None, *, slots: Any = None) -> None:
        """Make the grammars' masks for the next replay of a captured `step`, `edit` or `verify`.

        It waits for the step before, but not for a forward pass that was queued after that. A call
        that is not captured makes its own masks. Without a running grammar, this does nothing.

        Parameters
        ----------
        drafts : integer [rows, n], optional
            What `verify` will get. A GPU array is read back, which waits for all that is queued,
            unless it is the result of a `lookup` that was not captured.
        slots : integer [rows], optional
            As in `step`. The default is every slot.
        """
        self._place.refuse_capture("prepare_masks runs on the host")
        given = None if drafts is None else draft_rows(drafts, None, self._config)
        checked_slots(slots, self._batch_size, given.shape[0] if given else None, "drafts")
        if self._masks:
            self._masks.expects_replays = True
            self._load_masks(self._place, slots, given)

    def poll(self, *, wait: bool = False) -> list[Update]:
        """Report what is new, for each slot that has new tokens or has just ended.

        A request's updates hold each token once, in order, and the last has a `finish_reason`.
        `start` and `cancel` drop what the slot had not yet reported. A call that Ctrl-C interrupts
        has reported nothing.

        Parameters
        ----------
        wait : bool
            Wait for the GPU, and cover all that has been queued. Otherwise the call never waits: it
            returns what an earlier call asked for, if that has arrived, and asks again.
        """
        # This is outside `untraced`, so that Ctrl-C cannot fall between the `try` and the caller.
        checkpoints: list[Checkpoint] = []
        try:
            return self._poll(wait, checkpoints)
        except BaseException:
            self._updates.rewind(checkpoints)
            raise

    @untraced
    def result(self, slot: int) -> Completion:
        """What the slot's request has generated so far, as Python lists. Waits for the GPU."""
        slot = self._slot(slot)
        finish, status, length = self._outcome(slot)
        request, table = self._updates.requests[slot], self._config.token_bytes
        steps = slice(length)
        assert request is not None
        tokens, logprobs, top = self._read("tokens", slot, steps).tolist(), None, None
        if request.params.logprobs:
            logprobs = self._read("logprobs", slot, steps).tolist()
            if self._config.top_count:
                names = "top_tokens", "top_logprobs"
                top = top_logprob_dicts(*(self._read(name, slot, steps) for name in names))
        text = None if table is None else detokenizer(table, request).decode(tokens, finish)
        return Completion(
            tokens, REASONS[finish], Status(status), logprobs, top, text, request.seed
        )

    def __repr__(self) -> str:
        return self._table().as_text()

    def _repr_html_(self) -> str:
        return self._table().as_html()

    @untraced
    def _table(self) -> SlotTable:
        title = (
            f"Decoder({self._batch_size}, vocab_size={self._vocab_size}, "
            f"max_length={self._max_length}, device={self._place.device!r})"
        )
        return slot_table(title, self._arrays, self._config.token_bytes)

    @untraced
    def _poll(self, wait: bool, checkpoints: list[Checkpoint]) -> list[Update]:
        self._place.refuse_capture("poll reads on the host")
        engine = self._engine
        reporter = engine.reporter if isinstance(engine, GpuDecoder) else engine
        return self._updates.poll(reporter, wait, checkpoints)

    @untraced
    def _start_all(self, prompts: Any, params: Any, seeds: list[int], outputs: Any) -> None:
        """A quicker `start_many` for all slots, for requests that differ only in ids and seeds.

        The results may all name the same seed.
        """
        has_state = outputs or params.grammar or params.thinking_start or params.dry_multiplier
        if isinstance(self._engine, GpuDecoder) and not has_state:
            (first,) = self._check([(0, prompts[0], params, None)]).each
            self._place.mark_modified(self._public_arrays)
            self._engine.start_all(first, prompts.astype(np.int32).ravel(), seeds)
            self._updates.start_all(first)
            self._cancelled[:] = False
            return
        outputs = outputs or [None] * len(seeds)
        requests = self._check((n, prompts[n], params, ids) for n, ids in enumerate(outputs))
        for request, seed in zip(requests.each, seeds, strict=True):
            request.seed = seed
        self._start(requests)

    def _params(self, params: Any) -> SamplingParams:
        checked = super()._params(params)
        if (checked.stop_strings or checked.grammar) and self._config.token_bytes is None:
            name = "grammar" if checked.grammar else "stop_strings"
            raise ValueError(f"{name} needs a Decoder that was built with token_bytes")
        return checked

    def _prepare(self, request: Request[SamplingParams], prompt: NDArray[Any]) -> None:
        params, table = request.params, self._config.token_bytes
        request.seed = new_seed() if params.seed is None else params.seed % 2**64
        if params.thinking_start and params._needs_markers:
            pieces = table.with_special if table else ()
            request.thinking = Thinking.after_prompt(prompt, params, pieces)
        if params.grammar:
            output = request.output.tolist()
            request.matcher = matcher_for(
                params, self._vocabulary, request.thinking, output, self._batch_size
            )

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        assert self._config.token_bytes is not None
        return vocabulary_of(tuple(self._config.token_bytes.plain))

    def _load_masks(
        self, place: Place, slots: Any, drafts: View | None = None, is_step: bool = True
    ) -> MaskLoader | None:
        """Queues the masks that a call needs. Returns their loader, or None if it needs none."""
        masks = self._masks
        if not (masks and masks.requests) or place.capturing():
            return None
        masks.load(place, None if slots is None else integers(slots, "slots"), drafts, is_step)
        return masks

    def _start_checked(self, requests: Requests[SamplingParams]) -> None:
        super()._start_checked(requests)
        for request in requests.each:
            self._updates.start(request)

    def _cancel_checked(self, slot: int) -> None:
        super()._cancel_checked(slot)
        self._updates.cancel(slot)

    def _row_arguments(
        self, logits: Any, slots: Any, bitmask: Any
    ) -> tuple[View, View | None, View | None]:
        """Checks the arguments that `step`, `edit` and `draft` share."""
        source = self._logits(logits)
        slot_map = self._slot_map(slots, source.shape[0], source.place)
        return source, slot_map, None if bitmask is None else self._bitmask(bitmask, source)

    def _result(
        self,
        out: Any,
        name: str,
        shape: tuple[int, ...],
        place: Place,
        *read: View | None,
        dtype: str = "int64",
    ) -> View:
        if out is None:
            return place.new_array(shape, dtype, name)
        target = self._out(out, name, shape, dtype)
        require_no_overlap(target, *read)
        return target

    def _slot_map(
        self, slots: Any, rows: int | None, place: Place, source: str = "logits"
    ) -> View | None:
        named = checked_slots(slots, self._batch_size, rows, source)
        return named and to_device(place, named)
