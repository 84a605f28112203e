"""The pool of finished beams."""

import copy
import math
from typing import Any, Self

from .._arguments.checks import integer
from .._constants import IN_FLIGHT, MAX_BEAM_WIDTH, MAX_LENGTH, MAX_SLOTS
from .._runtime import Kernel, Packed, View, pack, place_like, untraced, view
from ..reference import beam_hypotheses as reference

_KERNEL = Kernel("beam/reset_pool.cu", "reset_hypotheses")
_THREADS = 256

# Each field's dtype, and how many of the axes [B, 2K, L] it has.
_FIELDS = {
    "output_ids_tgt": ("int32", 3),
    "sequence_lengths_tgt": ("int32", 2),
    "cum_log_probs": ("float32", 2),
    "normed_scores": ("float32", 2),
    "log_probs": ("float32", 3),
    "min_normed_scores": ("float32", 1),
    "num_beams": ("int32", 1),
    "is_done": ("bool", 1),
}


class BeamHypotheses:
    """The finished beams of B requests, with K beams each and at most L ids a beam.

    A request has 2K entries: K for the search, and K for its live beams when results are read
    early. Start with `empty`, give it a size with `reshape`, and clear it with `init`.

    Attributes
    ----------
    output_ids_tgt : int32 [B, 2K, L]
        Each hypothesis's ids.
    sequence_lengths_tgt : int32 [B, 2K]
        How many ids it has.
    cum_log_probs, normed_scores : float32 [B, 2K]
        Its summed log-probability, before and after the length penalty.
    log_probs : float32 [B, 2K, L]
        Each token's log-probability.
    min_normed_scores : float32 [B]
        The worst score that the request holds.
    num_beams : int32 [B]
        How many entries it holds.
    is_done : bool [B]
        Whether its search has finished.

    Examples
    --------
    >>> import numpy as np
    >>> pool = BeamHypotheses.empty(like=np.empty(0))
    >>> pool.reshape(batch_size=3, beam_width=2, max_sequence_length=5)
    >>> pool.init(end_id=7)
    >>> pool.slice(1, 1).init(end_id=9)
    >>> pool.output_ids_tgt[:, 0, 0]
    array([7, 9, 7], dtype=int32)
    >>> pool
    BeamHypotheses(batch_size=3, beam_width=2, max_sequence_length=5, device='cpu')
    """

    output_ids_tgt: Any
    sequence_lengths_tgt: Any
    cum_log_probs: Any
    normed_scores: Any
    log_probs: Any
    min_normed_scores: Any
    num_beams: Any
    is_done: Any

    @untraced
    def __init__(self, *, like: Any = None) -> None:
        self._place = place_like(like)
        self.release()

    @classmethod
    def empty(cls, like: Any = None) -> Self:
        """A pool of size zero.

        Parameters
        ----------
        like : array, optional
            The fields take this array's library and device. The default is CuPy's current device.
        """
        return cls(like=like)

    @untraced
    def reshape(self, batch_size: int, beam_width: int, max_sequence_length: int) -> None:
        """Give the fields new shapes. Their contents are undefined until `init`.

        A field keeps its memory when that is large enough. A slice gets memory of its own, so
        reshaping it leaves the pool that it came from as it was.

        Parameters
        ----------
        batch_size, beam_width, max_sequence_length : int
            B, K and L.
        """
        self._allocate(
            integer(batch_size, "batch_size", 0, MAX_SLOTS),
            2 * integer(beam_width, "beam_width", 1, MAX_BEAM_WIDTH),
            integer(max_sequence_length, "max_sequence_length", 0, MAX_LENGTH),
        )

    @untraced
    def init(self, end_id: int) -> None:
        """Fill `output_ids_tgt` with `end_id` and every other field with zero, in one launch."""
        end_id = integer(end_id, "end_id", -(2**31), 2**31 - 1)
        self._mark_modified()
        if not self._place.on_gpu:
            reference.reset_hypotheses({name: self._view(name).numpy() for name in _FIELDS}, end_id)
            return
        requests, entries, tokens = (math.prod(self._shape[:axes]) for axes in (1, 2, 3))
        _KERNEL.launch(
            self._place,
            -(-max(entries, tokens) // (_THREADS * IN_FLIGHT)),
            _THREADS,
            requests=requests,
            entries=entries,
            tokens=tokens,
            end_id=end_id,
            pool=self._packed(),
        )

    @untraced
    def slice(self, batch_index: int, size: int) -> Self:
        """The `size` requests from `batch_index` on, as a pool that shares this one's memory."""
        batch_index = integer(batch_index, "batch_index", 0, self._shape[0])
        size = integer(size, "size", 0, self._shape[0] - batch_index)
        part = copy.copy(self)
        part._memory = {}
        part._shape = (size, *self._shape[1:])
        for name in _FIELDS:
            setattr(part, name, getattr(self, name)[batch_index : batch_index + size])
        return part

    @untraced
    def release(self) -> None:
        """Let go of the memory and return to size zero. Slices keep theirs."""
        self._memory: dict[str, Any] = {}
        self._allocate(0, 0, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_place"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Loading may put the arrays on another device. Older pickles also hold a place, whose
        # handles belong to the process that stored it.
        vars(self).update(state, _place=view(state["is_done"], "is_done").place)

    def __repr__(self) -> str:
        requests, entries, length = self._shape
        return (
            f"BeamHypotheses(batch_size={requests}, beam_width={entries // 2}, "
            f"max_sequence_length={length}, device={self._place.device!r})"
        )

    def _allocate(self, *shape: int) -> None:
        memory = dict(self._memory)  # With a copy, running out of memory changes nothing.
        for name, (dtype, axes) in _FIELDS.items():
            size = math.prod(shape[:axes])
            if name not in memory or len(memory[name]) < size:
                self._place.refuse_capture("BeamHypotheses must allocate memory")
                memory[name] = self._place.empty((size,), dtype)
        self._memory, self._shape = memory, shape
        for name, (_, axes) in _FIELDS.items():
            setattr(self, name, memory[name][: math.prod(shape[:axes])].reshape(shape[:axes]))

    def _mark_modified(self) -> None:
        for name in _FIELDS:
            field = self._view(name)
            field.place.mark_modified((field.array,))

    def _packed(self) -> Packed:
        return pack("Pool", **{name: self._view(name) for name in _FIELDS})

    def _view(self, name: str) -> View:
        """Checks a field, since the caller may have replaced it with another array."""
        field, (dtype, axes) = view(getattr(self, name), name), _FIELDS[name]
        expected = dtype, self._shape[:axes], self._place.device, True
        if (field.dtype, field.shape, field.place.device, field.contiguous) != expected:
            raise ValueError(
                f"{name} must be a contiguous {dtype} array of shape {list(self._shape[:axes])} on "
                f"{self._place.device}, got {field.dtype} {list(field.shape)} "
                f"on {field.place.device}"
            )
        return field
