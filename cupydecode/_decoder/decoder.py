"""The whole decode step for a batch of requests that come and go."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._checks import beside, integer, integers, per_row
from .._constants import MAX_TOP_LOGPROBS, Finish, Status
from .._params import SamplingParams
from .._runtime import View
from .._slots.slots import Slots, abridged
from ..reference.decoder import NumpyDecoder
from .gpu import GpuDecoder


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
        What was wrong with the logits, after "error".
    logprobs : list of float, or None
        One for each token, if the request asked for them.
    top_logprobs : list of {id: float}, or None
        The best ids at each step, best first, if the decoder also keeps `top_logprobs`.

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

    def __repr__(self) -> str:
        parts = [f"tokens={abridged(self.tokens)}", f"finish_reason={self.finish_reason!r}"]
        if self.status:
            parts.append(f"status={self.status.name}")
        if self.logprobs is not None:
            parts.append(f"sum(logprobs)={sum(self.logprobs):.4g}")
        return f"Completion({', '.join(parts)})"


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
    """

    tokens: Any
    logprobs: Any
    lengths: Any
    last_tokens: Any
    running: Any


class Decoder(Slots):
    """Penalties, bans, sampling, history and stop tests for B requests, in one launch a step.

    All memory is allocated here. A captured `step` serves any request that is started later.

    Parameters
    ----------
    batch_size : int
        B, the number of slots.
    vocab_size : int
        V. Logits may be wider; the extra columns are ignored.
    max_length : int
        The most ids that a request may hold, its prompt included.
    top_logprobs : int
        How many alternatives to record at each step of a request that asks for `logprobs`.
    pad_id : int
        What a slot yields when it is not running.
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

    _engine: GpuDecoder | NumpyDecoder

    def __init__(
        self,
        batch_size: int,
        *,
        vocab_size: int,
        max_length: int,
        top_logprobs: int = 0,
        pad_id: int = 0,
        like: Any = None,
    ) -> None:
        self._top_logprobs = integer(top_logprobs, "top_logprobs", 0, MAX_TOP_LOGPROBS)
        super().__init__(batch_size, vocab_size, max_length, pad_id, like)
        length, top = self._max_length, self._top_logprobs
        self._allocate("tokens", "int64", length, fill=self._pad_id)
        self._allocate("logprobs", "float32", length)
        self._allocate("lengths", "int32")
        self._allocate("last_tokens", "int64", fill=self._pad_id)
        self._allocate("running", "bool")
        self._allocate("top_tokens", "int32", length, top, fill=-1)
        self._allocate("top_logprobs", "float32", length, top, fill=-np.inf)
        self._state = DecoderState(*(self._arrays[k].array for k in DecoderState.__annotations__))
        self._has_logprobs = [False] * self._batch_size

        engine = GpuDecoder if self._place.on_gpu else NumpyDecoder
        self._engine = engine(self._arrays, self._vocab_size, length, self._pad_id)

    @property
    def state(self) -> DecoderState:
        """The live arrays: `tokens`, `logprobs`, `lengths`, `last_tokens` and `running`."""
        return self._state

    def start(self, slot: int, prompt_ids: Any, params: SamplingParams | None = None) -> None:
        """Put a request in `slot`, in place of what it held. If this raises, nothing has changed.

        Parameters
        ----------
        slot : int
        prompt_ids : integer [n] or [1, n]
            Shorter than `max_length`, and possibly empty. A GPU array is read back to be checked,
            which waits for the GPU; with a host prompt the call does not wait.
        params : SamplingParams, optional
        """
        slot = self._slot(slot)
        prompt, params, max_new = self._request(prompt_ids, params, SamplingParams)
        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self._engine.start(slot, prompt, params, seed, max_new)
        self._has_logprobs[slot] = params.logprobs is not None
        self._cancelled[slot] = False

    def step(self, logits: Any, *, slots: Any = None, bitmask: Any = None, out: Any = None) -> Any:
        """Generate one token for each running slot. Never waits for the GPU, and can be captured.

        Parameters
        ----------
        logits : float32, float16 or bfloat16 [rows, at least V] or [rows, 1, at least V]
            Without `slots`, one row for each slot. It is not modified.
        slots : integer [rows] or [rows, 1], optional
            Each row's slot; a negative one skips the row. On the host, a slot that is repeated or
            too large raises. In a GPU array such a row is skipped, and the first to name a slot
            steps it.
        bitmask : int32 [rows, words] or [words], optional
            Bit ``t % 32`` of word ``t // 32`` allows token t. On the device of `logits`.
        out : int64 [rows] or [rows, 1], optional

        Returns
        -------
        int64 [rows]
            `out`, or an array of the library of `logits`. A row that is skipped or fails, or whose
            slot is not running, yields `pad_id`.
        """
        source = self._logits(logits)
        rows = source.shape[0]
        if slots is not None:
            slots = self._slot_map(slots, source)
        elif rows != self._batch_size:
            raise ValueError(
                f"logits must have a row for each of the {self._batch_size} slots, got {rows}; "
                "pass slots= to step some of them"
            )
        if bitmask is not None:
            bitmask = self._bitmask(bitmask, rows)
        if out is None:
            tokens = source.place.result((rows,), "int64", "out")
        else:
            tokens = self._out(out, "out", rows)
        self._engine.step(source, slots, bitmask, tokens)
        return tokens.array

    def result(self, slot: int) -> Completion:
        """What the slot's request has generated so far, as Python lists. Waits for the GPU."""
        slot = self._slot(slot)
        finish, status = self._outcome(slot)
        steps = slice(int(self._read("lengths", slice(slot, slot + 1))[0]))
        logprobs = top_logprobs = None
        if self._has_logprobs[slot]:
            logprobs = self._read("logprobs", slot, steps).tolist()
            if self._top_logprobs:
                top = (self._read(k, slot, steps).tolist() for k in ("top_tokens", "top_logprobs"))
                top_logprobs = [
                    {token: log for token, log in zip(ids, logs, strict=True) if token >= 0}
                    for ids, logs in zip(*top, strict=True)
                ]
        reason = None if finish == Finish.RUNNING else finish.name.lower()
        tokens = self._read("tokens", slot, steps).tolist()
        return Completion(tokens, reason, Status(status), logprobs, top_logprobs)

    def __repr__(self) -> str:
        return (
            f"Decoder({self._batch_size}, vocab_size={self._vocab_size}, "
            f"max_length={self._max_length}, device={self._place.device!r})"
        )

    def _slot_map(self, slots: Any, logits: View) -> View:
        named = per_row(integers(slots, "slots"))
        if named.shape[0] != logits.shape[0]:
            raise ValueError(
                f"slots must have an entry for each of the {logits.shape[0]} rows of logits, "
                f"got {named.shape[0]}"
            )
        if not named.place.on_gpu:
            used = np.sort(named.numpy()[named.numpy() >= 0])
            if used.size and used[-1] >= self._batch_size:
                raise IndexError(f"slots has {used[-1]}, but batch_size is {self._batch_size}")
            if (repeats := used[1:][used[1:] == used[:-1]]).size:
                raise ValueError(f"slots has {repeats[0]} twice; a slot takes one row a step")
        return beside(logits.place, named)
