"""What `Decoder` and `BeamSearch` share: a fixed number of slots, each holding one request."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._checks import beside, integer, integers, logit_array, mask_words, per_row, writable
from .._constants import MAX_LENGTH, MAX_SLOTS, MAX_VOCAB, Finish
from .._params import Params, for_vocabulary
from .._runtime import View, place_like, view

P = TypeVar("P", bound=Params)


class Engine(Protocol):
    def cancel(self, slot: int) -> None: ...


class Slots:
    """Checks arguments and owns the arrays that results are read from. An engine does the work."""

    _engine: Engine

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
        self._allocate("finish", "int32", fill=Finish.IDLE.value)
        self._allocate("status", "int32")
        # Kept on the host, where `cancel` cannot know whether the request has already ended.
        self._cancelled = np.zeros(self._batch_size, bool)

    def cancel(self, slot: int) -> None:
        """End the slot's request if it is running, and take the slot off the `finished` list.

        Its result stays readable until the next `start`. Does not wait for the GPU.
        """
        slot = self._slot(slot)
        self._place.refuse_capture("cancel ends a request once, not in every replay")
        self._engine.cancel(slot)
        self._cancelled[slot] = True

    def done(self) -> bool:
        """Whether no slot is running. Waits for the GPU."""
        return not (self._read("finish") == Finish.RUNNING).any()

    def finished(self) -> list[int]:
        """The slots whose requests have ended, until restarted or cancelled. Waits for the GPU."""
        ended = (self._read("finish") > Finish.RUNNING) & ~self._cancelled
        return list(np.flatnonzero(ended).tolist())

    def __getstate__(self) -> object:
        # An engine holds the arrays' addresses, which a copy of the arrays would not change.
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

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

    def _outcome(self, slot: int) -> tuple[Finish, int]:
        """How a started request stands, and its status."""
        finish, status = (self._read(k, slice(slot, slot + 1))[0] for k in ("finish", "status"))
        if finish == Finish.IDLE:
            raise ValueError(f"slot {slot} has no result, because no request was started in it")
        return Finish(finish), int(status)

    def _request(
        self, prompt_ids: Any, params: P | None, kind: type[P]
    ) -> tuple[NDArray[np.int32], P, int]:
        """A request's prompt, its parameters, and the most tokens that it may generate."""
        self._place.refuse_capture("start copies a request to the GPU")
        if params is None:
            params = kind()
        if not isinstance(params, kind):
            raise TypeError(f"params must be {kind.__name__}, got {type(params).__name__}")
        ids = integers(prompt_ids, "prompt_ids")
        if not ids.shape or ids.shape[:-1] not in ((), (1,)):
            raise ValueError(f"prompt_ids must have shape [n] or [1, n], got {list(ids.shape)}")
        room = self._max_length - ids.size
        if room < 1:
            raise ValueError(
                f"prompt_ids has {ids.size} ids, but max_length is {self._max_length}, which must "
                "hold the prompt and at least one new token"
            )
        prompt = ids.values().ravel()
        if (bad := np.flatnonzero((prompt < 0) | (prompt >= self._vocab_size))).size:
            raise ValueError(
                f"prompt_ids[{bad[0]}] is {prompt[bad[0]]}; with this vocab_size, an id must be "
                f"from 0 to {self._vocab_size - 1}"
            )
        max_new = min(room, params.max_new_tokens or room)
        return prompt.astype(np.int32), for_vocabulary(params, self._vocab_size), max_new

    def _logits(self, logits: Any) -> View:
        """As `[rows, at least V]`."""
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

    def _bitmask(self, bitmask: Any, rows: int) -> View:
        """As int32 `[rows, words]`."""
        mask = mask_words(bitmask)
        if not hasattr(bitmask, "shape"):  # a list
            mask = beside(self._place, mask)
        self._check_device(mask)
        if not mask.shape or mask.shape[:-1] not in ((rows,), (1,), ()):
            raise ValueError(
                f"bitmask must have shape [{rows}, words] to match logits, or be one row; "
                f"got {list(mask.shape)}"
            )
        if mask.shape[:-1] == (rows,):
            return mask
        return mask.restrided((rows, mask.shape[-1]), (0, mask.strides[-1]))

    def _out(self, out: Any, name: str, rows: int) -> View:
        """As int64 `[rows]`."""
        target = per_row(writable(out, name))
        if target.dtype != "int64":
            raise TypeError(f"{name} must be int64, got {target.dtype}")
        if target.shape[0] != rows:
            raise ValueError(f"{name} must have {rows} rows, got {target.shape[0]}")
        self._check_device(target)
        return target

    def _check_device(self, array: View) -> None:
        if array.place.device != self._place.device:
            raise ValueError(
                f"{array.name} is on {array.place.device} but this {type(self).__name__} is on "
                f"{self._place.device}; move the array, or choose the device with like="
            )


def abridged(tokens: list[int]) -> str:
    """For a repr."""
    if len(tokens) <= 12:
        return str(tokens)
    return f"{str(tokens[:6])[:-1]}, ..., {str(tokens[-3:])[1:]} ({len(tokens)} ids)"
