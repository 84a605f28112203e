"""Makes the masks of requests that have a grammar, while the GPU runs the model.

This is the host side of kernels/decoder/load_masks.cu. Each load has a ticket. The step that uses
the masks leaves a receipt with that ticket and its tokens, which the host reads on a side stream.
So the host waits for that step, and not for the forward pass that was queued after it.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._constants import ID_BITS
from .._grammar import Matcher, append_tokens, fill_masks, mask_words
from .._requests.requests import Request
from .._runtime import Event, Gpu, Grid, Kernel, Launch, Packed, Place, View, layout_of

_LOAD = Kernel("decoder/load_masks.cu", "load_masks")
_THREADS = 512
# All decoders share the tickets, since new memory may still hold another decoder's receipts.
_tickets = itertools.count(0x5EED0000)
# This has pinned memory that a queued load will read, with an event that follows that load.
_in_flight: dict[int, tuple[Event, Any]] = {}


@dataclass(slots=True)
class _Request:
    matcher: Matcher  # It has followed the output, and then the drafts that masks were made for.
    generated: int
    ticket: int = 0  # This is 0 unless masks are loaded that no step is known to have used.
    drafts: list[int] = field(default_factory=list)  # Those masks are for these.
    is_guess: bool = False


class MaskLoader:
    """`requests` has the slots whose request has a grammar and is not known to have ended."""

    def __init__(
        self, state: Packed, scratch: Packed, receipts: View | None, vocab_size: int
    ) -> None:
        self.requests: dict[int, _Request] = {}
        self._fields = {"state": state, "scratch": scratch, "jobs": None, "masks": None}
        self._receipts, self._vocab_size = receipts, vocab_size
        self._launches: dict[Place, Launch] = {}
        self._side_stream: Any = None
        self._last_step: Event | None = None
        self._looked_up: tuple[View, Event] | None = None
        self.expects_replays = False  # Steps may then have been queued that no call told us of.

    def start(self, request: Request[Any]) -> None:
        if request.matcher:
            self.requests[request.slot] = _Request(request.matcher, len(request.output))
        else:
            self.requests.pop(request.slot, None)

    def note_step(self, gpu: Place) -> None:
        """Notes that a call which may use up masks has been queued."""
        self._last_step = _event(gpu)

    def note_lookup(self, drafts: View) -> None:
        self._looked_up = (drafts, _event(drafts.place)) if drafts.contiguous else None

    def load(self, gpu: Place, slots: View | None, drafts: View | None, is_step: bool) -> None:
        """Queues a load of the masks that a call with these arguments needs and does not have.

        `is_step` says that the call adds tokens. It must then be followed by `note_step`.
        """
        wanted: list[tuple[int, list[int]]] = [(slot, []) for slot in self.requests]
        is_guess = False
        if drafts and drafts.size:
            named = slots.values().ravel().tolist() if slots else range(drafts.shape[0])
            if self.requests.keys().isdisjoint(named):
                return
            rows, is_guess = self._read_drafts(drafts)
            first_rows = dict(zip(named[::-1], rows[::-1], strict=True))
            wanted = [(slot, first_rows[slot]) for slot, _ in wanted if slot in first_rows]
        elif slots and not slots.place.on_gpu:  # A GPU array's values would cost a wait.
            named = slots.values().ravel().tolist()
            wanted = [(slot, []) for slot in named if slot in self.requests]
        self._catch_up(gpu, [slot for slot, _ in wanted])
        self._last_step, missing = None if is_step else self._last_step, []
        for slot, given in wanted:
            if request := self.requests.get(slot):
                ids, first = given and [*itertools.takewhile(self._is_token, given)], 0
                if request.ticket and request.is_guess == is_guess:
                    pairs = zip(ids, request.drafts, strict=False)
                    first = 1 + len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)])
                if first <= len(ids):
                    missing.append((slot, request, ids, first))
        if missing:
            self._load(gpu, missing, is_guess)

    def _read_drafts(self, drafts: View) -> tuple[list[list[int]], bool]:
        """Returns each row's drafts, and whether they are a guess.

        What `lookup` returned is read as soon as that call is done. Later work may yet change the
        array, so the kernels compare the drafts again, and accept none past a difference.
        """
        looked_up, self._looked_up = self._looked_up, None
        if not (looked_up and drafts.place.on_gpu and drafts.same_elements(looked_up[0])):
            return drafts.values().tolist(), False
        looked_up[1].wait()
        return self._read(looked_up[0]).tolist(), True

    def _is_token(self, draft: int) -> bool:
        return 0 <= draft < self._vocab_size

    def _load(
        self, gpu: Place, missing: list[tuple[int, _Request, list[int], int]], is_guess: bool
    ) -> None:
        """`missing` has a slot, its request, its drafts and the first position to load."""
        assert isinstance(gpu, Gpu)
        ticket, words = next(_tickets) % 2**31 or 1, mask_words(self._vocab_size)
        most = sum(len(drafts) + 1 - first for _, _, drafts, first in missing)
        longest = max(len(drafts) for _, _, drafts, _ in missing)
        job_words = layout_of("MaskJob").size // 4 + longest
        memory = gpu.pinned(most * (words + job_words))
        masks = memory[: most * words].reshape(most, words)

        jobs: list[tuple[int, ...]] = []
        for _, request, _, _ in missing:
            request.ticket = 0  # If Ctrl-C interrupts this, the next call loads every position.
        unfinished = missing
        while unfinished:  # Each round makes one more position of every row.
            masks_to_fill, later = [], []
            for slot, request, drafts, position in unfinished:
                matcher, before = request.matcher, drafts[:position]
                if matcher.tokens[request.generated :] != before:
                    matcher.replace(request.generated, before)
                is_last = position == len(drafts) or matcher.first_refused() is not None
                if not is_last:
                    later.append((slot, request, drafts, position + 1))
                masks_to_fill.append((matcher, len(jobs)))
                padding = [0] * (longest - position)
                jobs.append((slot, request.generated, position, is_last, *before, *padding))
            fill_masks(masks_to_fill, masks)
            unfinished = later
        memory[masks.size :].reshape(most, job_words)[: len(jobs)] = jobs

        for key, (event, _) in list(_in_flight.items()):
            if event.is_done():
                _in_flight.pop(key, None)
        addresses = masks.ctypes.data, masks.ctypes.data + masks.nbytes
        try:
            values = *addresses, job_words, ticket, is_guess
            self._launch(gpu).queue(Grid(len(jobs), _THREADS), values)
        finally:
            _in_flight[ticket] = gpu.event(), memory
            for _, request, _, _ in missing:
                request.drafts = request.matcher.tokens[request.generated :]
                request.ticket, request.is_guess = ticket, is_guess

    def _launch(self, gpu: Place) -> Launch:
        if gpu not in self._launches:
            numbers = {"job_words": 0, "ticket": 0, "is_guess": False}
            varying = "masks", "jobs", *numbers
            fields = self._fields | numbers
            self._launches[gpu] = Launch(_LOAD, gpu, Grid(0, 0), "", fields, varying)
        return self._launches[gpu]

    def _catch_up(self, gpu: Place, slots: list[int]) -> None:
        """Waits until each slot's loaded masks are used, or no queued step could still use them."""
        if not (loaded := [slot for slot in slots if self.requests[slot].ticket]):
            return
        assert self._receipts is not None
        tickets = np.array([self.requests[slot].ticket for slot in loaded], np.uint64)
        limit = _event(gpu) if self.expects_replays or not self._last_step else self._last_step
        if not self.expects_replays:
            limit.wait()
        while True:
            is_final, receipts = limit.is_done(), self._read(self._receipts)[loaded]
            if (is_used := receipts >> 32 == tickets).all() or is_final:
                break
        used = itertools.compress(zip(loaded, receipts.tolist(), strict=True), is_used.tolist())
        advanced, single = [], []
        for slot, receipt in used:
            if receipt >> 31 & 1:
                del self.requests[slot]
                continue
            request, count = self.requests[slot], receipt >> ID_BITS & 0x7F
            matcher, last_token = request.matcher, receipt & (1 << ID_BITS) - 1
            if count == 1 and len(matcher.tokens) == request.generated:
                single.append((matcher, last_token))
            elif count:  # All tokens but the last are drafts.
                matcher.replace(request.generated + count - 1, [last_token])
            advanced.append((request, request.generated + count))
        append_tokens(single)
        for request, generated in advanced:  # Until here, an interrupted call can be repeated.
            request.generated, request.ticket = generated, 0

    def _read(self, array: View) -> Any:
        assert isinstance(array.place, Gpu)
        self._side_stream = self._side_stream or array.place.side_stream()
        return self._side_stream.read(array)


def _event(gpu: Place) -> Event:
    assert isinstance(gpu, Gpu)
    return gpu.event()
