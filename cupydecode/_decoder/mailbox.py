"""Host memory that kernels/decoder/report.cu writes, so that `poll` need not wait for the GPU."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._runtime import Gpu, Grid, Kernel, Launch, Packed, Place, pack
from .results import Report

_REPORT = Kernel("decoder/report.cu", "report")
_GRID = Grid(1, 1024)
_ASKED, _ALL, _SOME = range(3)  # what the first word says
_FIRST_ROOM = 16  # tokens a slot

# Memory that its owner has dropped, and that a queued kernel may yet write.
_orphans: dict[int, NDArray[Any]] = {}


class _Paper:
    """Room for one report."""

    def __init__(self, gpu: Gpu, state: Packed, slots: int, top: int, capacity: int) -> None:
        for key, orphan in list(_orphans.items()):
            if orphan[0] != _ASKED:
                _orphans.pop(key, None)
        sizes = [1, slots, slots, slots, capacity, capacity, capacity * top, capacity * top]
        words = gpu.pinned(sum(sizes))
        words[0] = _ALL
        weakref.finalize(self, _orphans.__setitem__, id(words), words)

        parts = np.split(words, np.cumsum(sizes[:-1]))
        self.capacity = capacity
        self.flag, self.cursors, ends, outcomes, tokens, logprobs, top_tokens, top_logprobs = parts
        self.report = Report(
            ends,
            outcomes,
            tokens,
            logprobs.view(np.float32),
            top_tokens.reshape(capacity, top),
            top_logprobs.view(np.float32).reshape(capacity, top),
        )
        own = dict.fromkeys(["arrived", "cursors", "ends", "outcomes", "tokens"])
        records = dict.fromkeys(["logprobs", "top_tokens", "top_logprobs"])
        fields = {"state": state, "records": pack("Records", **records), "capacity": capacity}
        varying = [*own, *(f"records.{name}" for name in records)]
        self._launch = Launch(_REPORT, gpu, _GRID, "", fields | own, varying)
        self._addresses = [part.ctypes.data for part in parts]

    def send(self, cursors: NDArray[np.int32]) -> None:
        self.cursors[:], self.flag[0] = cursors, _ASKED
        self._launch(*self._addresses)


class Mailbox:
    """Asks for one report at a time. A report changes nothing, so an unread one can be dropped."""

    def __init__(self, gpu: Place, state: Packed, slots: int, top: int, any_array: Any) -> None:
        assert isinstance(gpu, Gpu)
        self._gpu, self._shape, self._any_array = gpu, (state, slots, top), any_array
        self._paper = _Paper(gpu, *self._shape, _FIRST_ROOM * slots)
        self._unread = False

    def ask(self, cursors: NDArray[np.int32]) -> bool:
        """Queues a report, unless one is unread. Returns whether it did."""
        if self._unread:
            return False
        # The paper may be too small, or still in use by a report that was dropped.
        if (flag := self._paper.flag[0]) != _ALL:
            capacity = self._paper.capacity * (4 if flag == _SOME else 1)
            self._paper = _Paper(self._gpu, *self._shape, capacity)
        self._paper.send(cursors)
        self._unread = True
        return True

    def answer(self) -> Report | None:
        """The unread report, if it has arrived. It lasts until the next `ask`."""
        if not self._unread or self._paper.flag[0] == _ASKED:
            return None
        self._unread = False
        return self._paper.report

    def report(self, cursors: NDArray[np.int32]) -> Report:
        """Waits for one on all that has been queued."""
        if self._paper.flag[0] == _ASKED:
            self._wait()
        while True:
            self._unread = False
            self.ask(cursors)
            self._wait()
            if self._paper.flag[0] == _ALL:
                self._unread = False
                return self._paper.report

    def _wait(self) -> None:
        self._gpu.download(self._any_array)
