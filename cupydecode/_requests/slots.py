"""What `Decoder` and `BeamSearch` share: a fixed number of slots, each holding one request."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Generic, Protocol

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import (
    integer,
    integers,
    logit_array,
    out_array,
    per_row,
    to_device,
)
from .._arguments.masks import as_words, check_mask_width, read_mask
from .._constants import MAX_LENGTH, MAX_SLOTS, MAX_VOCAB, Finish
from .._params.table import P, Params, for_vocabulary
from .._runtime import View, place_like, untraced, view
from .interrupts import rerun_if_interrupted
from .requests import (
    Request,
    Requests,
    check_prompt,
    id_row,
    joined_ids,
    one_per_request,
    output_row,
)

# A custom op cannot take an object, so it takes a handle. No handle is used twice, so that a graph
# which was recorded for one object is never replayed for another.
BY_HANDLE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count(2)  # torch.compile treats 0 and 1 as special cases.


class Engine(Protocol):
    """Does the work of a Decoder or a BeamSearch: with kernels, or with the reference."""

    def start(self, requests: Requests[Any]) -> None: ...

    def cancel(self, slot: int) -> None: ...


class RequestSlots(Generic[P]):
    """Checks arguments and owns the arrays that results are read from. An engine does the work."""

    _engine: Engine
    _defaults: P

    def __init__(
        self, batch_size: int, vocab_size: int, max_length: int, pad_id: int, like: Any
    ) -> None:
        self._batch_size = integer(batch_size, "batch_size", 1, MAX_SLOTS)
        self._vocab_size = integer(vocab_size, "vocab_size", 1, MAX_VOCAB)
        self._max_length = integer(max_length, "max_length", 1, MAX_LENGTH)
        self._pad_id = integer(pad_id, "pad_id", -(2**31), 2**31 - 1)
        self._place = place_like(like)
        self._place.refuse_capture(f"a new {type(self).__name__} allocates its state")
        self._arrays: dict[str, View] = {}
        # These are allocated as requests need them. A graph keeps the list, to keep later ones too.
        self._later_arrays: list[View] = []
        self._allocate("finish", "int32", fill=Finish.IDLE.value)
        self._allocate("status", "int32")
        self._allocate("lengths", "int32")
        # `cancel` does not wait to learn whether a request has ended, so it is also noted here.
        self._cancelled = np.zeros(self._batch_size, bool)

    @property
    def batch_size(self) -> int:
        """The number of slots."""
        return self._batch_size

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self._vocab_size

    @property
    def max_length(self) -> int:
        """The most ids that a request may hold, its prompt included."""
        return self._max_length

    @property
    def pad_id(self) -> int:
        """The id that a step yields for a row that generates nothing."""
        return self._pad_id

    @untraced
    def cancel(self, slot: int) -> None:
        """End the slot's request if it is running, and take the slot off the `finished` list.

        Its result stays readable until the next `start`. Does not wait for the GPU.
        """
        slot = self._slot(slot)
        self._place.refuse_capture("cancel ends a request once, not in every replay")
        self._place.mark_modified(self._public_arrays)
        rerun_if_interrupted(lambda: self._cancel_checked(slot))

    @untraced
    def done(self) -> bool:
        """Whether no slot is running. Waits for the GPU."""
        return not (self._read("finish") == Finish.RUNNING).any()

    @untraced
    def finished(self) -> list[int]:
        """The slots whose requests have ended, until restarted or cancelled. Waits for the GPU."""
        ended = (self._read("finish") > Finish.RUNNING) & ~self._cancelled
        return list(np.flatnonzero(ended).tolist())

    def __getstate__(self) -> object:
        # An engine holds the arrays' addresses, which a copy of the arrays would not change.
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

    def _set_public_arrays(self, arrays: list[Any]) -> None:
        """Names the arrays that users can hold and that the engine writes."""
        self._public_arrays, self._handle = arrays, next(_handles)
        BY_HANDLE[self._handle] = self
        self._place.mark_static(arrays)

    def _allocate(self, name: str, dtype: str, *axes: int, fill: float = 0) -> None:
        array = self._place.full((self._batch_size, *axes), dtype, fill)
        self._arrays[name] = view(array, name)

    def _read(self, name: str, *index: int | slice) -> NDArray[Any]:
        array = self._arrays[name].array
        return self._place.download(array[index] if index else array)

    def _slot(self, slot: int) -> int:
        slot = integer(slot, "slot", -(2**63), 2**63 - 1)
        if not 0 <= slot < self._batch_size:
            raise IndexError(f"slot must be from 0 to {self._batch_size - 1}, got {slot}")
        return slot

    def _outcome(self, slot: int) -> tuple[Finish, int, int]:
        """Whether a request has ended and why, its status, and how many tokens it has generated."""
        names = "finish", "status", "lengths"
        finish, status, length = (int(self._read(k, slice(slot, slot + 1))[0]) for k in names)
        if finish == Finish.IDLE:
            raise ValueError(f"slot {slot} has no result, because no request was started in it")
        return Finish(finish), status, length

    def _start_many(self, slots: Any, prompts: Any, params: Any, outputs: Any) -> None:
        slots = per_row(integers(slots, "slots")).values().tolist()
        count = len(slots)
        if len(set(slots)) < count:
            ranked = np.sort(slots)
            raise ValueError(f"slots has {ranked[1:][ranked[1:] == ranked[:-1]][0]} twice")
        shared = params is None or isinstance(params, Params)
        columns = (
            slots,
            one_per_request(prompts, "prompts", count),
            [params] * count if shared else one_per_request(params, "params", count),
            [None] * count if outputs is None else one_per_request(outputs, "output_ids", count),
        )
        if count:
            self._start(self._check(zip(*columns, strict=True), name_request=True))

    def _check(
        self, given: Iterable[tuple[Any, Any, Any, Any]], name_request: bool = False
    ) -> Requests[P]:
        """Checks requests, each given as (slot, prompt, params, output_ids). No slot changes."""
        self._place.refuse_capture("start copies a request to the GPU")
        requests: list[Request[P]] = []
        rows: list[NDArray[Any]] = []
        prompts, first = [], 0
        checked: dict[int, P] = {}  # Keyed by identity, since many requests may share one.
        index = 0
        try:
            for index, (slot, prompt_ids, params, output_ids) in enumerate(given):  # noqa: B007
                if type(slot) is not int or not 0 <= slot < self._batch_size:
                    slot = self._slot(slot)
                if id(params) not in checked:
                    checked[id(params)] = self._params(params)
                params = checked[id(params)]
                prompt = id_row(prompt_ids, "prompt_ids")
                output = output_row(output_ids, self._vocab_size)
                length, generated = len(prompt), len(output)
                max_new = self._max_new(length, generated, params)
                requests.append(Request(slot, params, max_new, first, length, output))
                self._prepare(requests[-1], prompt)
                prompts.append(prompt)
                rows += (prompt, output) if generated else (prompt,)
                first += length + generated
            if (ids := joined_ids(rows)) is None:
                for index in range(len(prompts)):
                    check_prompt(prompts[index])
        except (IndexError, TypeError, ValueError) as error:
            if not name_request:
                raise
            raise type(error)(f"request {index}: {error}") from None
        assert ids is not None
        return Requests(requests, ids)

    def _start(self, requests: Requests[P]) -> None:
        self._place.mark_modified(self._public_arrays)
        rerun_if_interrupted(lambda: self._start_checked(requests))

    def _prepare(self, request: Request[P], prompt: NDArray[Any]) -> None:
        """Makes any further checks, and completes the request, before a slot has changed."""

    def _start_checked(self, requests: Requests[P]) -> None:
        self._engine.start(requests)
        for request in requests.each:
            self._cancelled[request.slot] = False

    def _cancel_checked(self, slot: int) -> None:
        self._engine.cancel(slot)
        self._cancelled[slot] = True

    def _params(self, params: Any) -> P:
        if params is None:
            return self._defaults
        kind = type(self._defaults)
        if not isinstance(params, kind):
            raise TypeError(f"params must be {kind.__name__}, got {type(params).__name__}")
        return for_vocabulary(params, self._vocab_size)

    def _max_new(self, prompt_length: int, generated: int, params: P) -> int:
        room = self._max_length - prompt_length
        if room <= generated:
            more = f" and output_ids {generated}" if generated else ""
            raise ValueError(
                f"prompt_ids has {prompt_length} ids{more}, but max_length is {self._max_length}, "
                "which must hold them and at least one new token"
            )
        wanted = params.max_new_tokens or room
        if wanted <= generated:
            raise ValueError(
                f"output_ids has {generated} ids, but max_new_tokens is {wanted}, which must "
                "hold them and at least one new token"
            )
        return min(room, wanted)

    def _logits(self, logits: Any) -> View:
        """The checked logits, as `[rows, at least V]`."""
        rows = logit_array(logits)
        if rows.place is not self._place:
            self._check_device(rows)
        shape = rows.shape
        if len(shape) == 3 and shape[1] == 1:
            rows = rows.restrided(shape[::2], rows.strides[::2])
        if len(rows.shape) != 2 or shape[-1] < self._vocab_size:
            raise ValueError(
                f"logits must have shape [rows, V] or [rows, 1, V] with V at least vocab_size, "
                f"{self._vocab_size}; got {list(shape)}"
            )
        return rows

    def _bitmask(self, bitmask: Any, logits: View) -> View:
        """The checked mask, broadcast to a row for each row of `logits`."""
        mask, rows = read_mask(bitmask), logits.shape[:-1]
        if not hasattr(bitmask, "shape"):  # It is a list.
            mask = to_device(self._place, mask)
        self._check_device(mask)
        if not mask.shape or mask.shape[:-1] not in (rows, (1,) * len(rows), (1,), ()):
            raise ValueError(
                f"bitmask must have shape [{', '.join(map(str, rows))}, "
                f"{'V' if mask.dtype == 'bool' else 'words'}] to match logits, or be one row; "
                f"got {list(mask.shape)}"
            )
        check_mask_width(mask, self._vocab_size, logits.shape[-1])
        if mask.shape[:-1] == rows:
            return mask
        return mask.restrided((*rows, mask.shape[-1]), (0,) * len(rows) + mask.strides[-1:])

    def _for_engine(self, mask: View, logits: View) -> View:
        """The reference reads booleans as they are, and the kernels read only words."""
        return as_words(mask, logits.place, self._vocab_size) if self._place.on_gpu else mask

    def _out(self, out: Any, name: str, shape: tuple[int, ...], dtype: str = "int64") -> View:
        self._check_device(target := out_array(out, name, shape, dtype, len(shape) == 1))
        return target

    def _check_device(self, array: View) -> None:
        if array.place.device != self._place.device:
            raise ValueError(
                f"{array.name} is on {array.place.device} but this {type(self).__name__} is on "
                f"{self._place.device}; move the array, or choose the device with like="
            )


def out_pair(out: Any, names: str) -> Sequence[Any]:
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError(f"out must be a pair ({names}), got {type(out).__name__}")
    return out


def abridged(tokens: list[int]) -> str:
    """A list of tokens for a repr, without the middle of a long one."""
    if len(tokens) <= 12:
        return str(tokens)
    return f"{str(tokens[:6])[:-1]}, ..., {str(tokens[-3:])[1:]} ({len(tokens)} ids)"
