"""Fetch new tokens through pinned host memory, so that `poll` need not wait for the GPU."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._runtime import Gpu, Grid, Kernel, Launch, Packed, Place, pack
from .results import Report

_REPORT = Kernel("decoder/report.cu", "report")
_GRID = Grid(1, 1024)
_PENDING, _COMPLETE, _TRUNCATED = range(3)  # The values of a report's flag, which the kernel sets.
_FIRST_CAPACITY = 16  # In tokens for each slot.

# Pinned memory whose owner is gone, but which a queued kernel may still write.
_orphans: dict[int, NDArray[Any]] = {}


class PinnedReport:
    """Host memory for one report of up to `capacity` tokens, and the launch that fills it."""

    def __init__(self, gpu: Gpu, state: Packed, slots: int, top: int, capacity: int) -> None:
        for key, orphan in list(_orphans.items()):
            if orphan[0] != _PENDING:
                _orphans.pop(key, None)
        sizes = [1, slots, slots, slots, capacity, capacity, capacity * top, capacity * top]
        words = gpu.pinned(sum(sizes))
        words[0] = _COMPLETE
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
        own = dict.fromkeys(["done_flag", "cursors", "ends", "outcomes", "tokens"])
        records = dict.fromkeys(["logprobs", "top_tokens", "top_logprobs"])
        fields = {"state": state, "records": pack("LogprobArrays", **records), "capacity": capacity}
        varying = [*own, *(f"records.{name}" for name in records)]
        self._launch = Launch(_REPORT, gpu, _GRID, "", fields | own, varying)
        self._addresses = [part.ctypes.data for part in parts]

    def request(self, cursors: NDArray[np.int32]) -> None:
        self.cursors[:], self.flag[0] = cursors, _PENDING
        self._launch.queue(_GRID, self._addresses)


class AsyncReporter:
    """Requests one report at a time. A report changes no state, so an unread one can be dropped."""

    def __init__(self, gpu: Place, state: Packed, slots: int, top: int, any_array: Any) -> None:
        assert isinstance(gpu, Gpu)
        self._gpu, self._arguments, self._any_array = gpu, (state, slots, top), any_array
        self._pinned = PinnedReport(gpu, *self._arguments, _FIRST_CAPACITY * slots)
        self._unread = False

    def request(self, cursors: NDArray[np.int32]) -> bool:
        """Queues a report, unless one is unread. Returns whether it did."""
        if self._unread:
            return False
        # The memory may be too small, or still in use by a report that was dropped.
        if (flag := self._pinned.flag[0]) != _COMPLETE:
            capacity = self._pinned.capacity * (4 if flag == _TRUNCATED else 1)
            self._pinned = PinnedReport(self._gpu, *self._arguments, capacity)
        self._pinned.request(cursors)
        self._unread = True
        return True

    def receive(self) -> Report | None:
        """The unread report, if it has arrived. It is valid until the next `request`."""
        if not self._unread or self._pinned.flag[0] == _PENDING:
            return None
        self._unread = False
        return self._pinned.report

    def report(self, cursors: NDArray[np.int32]) -> Report:
        """Waits for a complete report, which covers all the work that has been queued."""
        if self._pinned.flag[0] == _PENDING:
            self._wait()
        while True:
            self._unread = False
            self.request(cursors)
            self._wait()
            if self._pinned.flag[0] == _COMPLETE:
                self._unread = False
                return self._pinned.report

    def _wait(self) -> None:
        self._gpu.download(self._any_array)
