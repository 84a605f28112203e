"""Capture torch's kernels, into memory that lives as long as the graph.

The capture is CUDA's own. `torch.cuda.CUDAGraph` would also put torch's generator into capture
mode, in which every other thread's random numbers raise.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._runtime import view
from .obstacle import Obstacle

_LOCK = threading.Lock()  # one capture at a time
_ALLOCATOR = "Use torch's default allocator to get the graph"


def available(device: Any) -> bool:
    return bool(device.type == "cuda")


def lane(device: Any) -> Any:
    """Graphs may replay only where this is the same as at their capture."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def check_allocator(device: Any) -> None:
    if device.type == "cuda" and (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Obstacle(f"torch's {backend} allocator gives a graph no memory pool", _ALLOCATOR)


class _Pool:
    """Memory that torch hands out only on request, and keeps until this object is dropped.

    `torch.cuda.MemPool` would abort the process if it were dropped during any capture.
    """

    def __init__(self, device: Any) -> None:
        self._key = device.index, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        torch._C._cuda_endAllocateToPool(*self._key)
        weakref.finalize(self, torch._C._cuda_releasePool, *self._key).atexit = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(*self._key)
            torch._C._cuda_releasePool(*self._key)

    def count(self, size: str) -> int:
        """Its bytes, by the name that torch gives them: "total_size" or "active_size"."""
        return sum(segment[size] for segment in torch.cuda.memory_snapshot(self._key[1]))


class _Stream:
    """A stream that only captures, and cuBLAS's workspaces for it.

    torch makes a workspace for each stream and thread on first use, and frees it at anyone's
    request. So these lie in a pool that is never dropped, where they stay ours even then.
    """

    def __init__(self, device: Any) -> None:
        place: Any = view(torch.empty(0, device=device), "device").place
        self.place, self.stream = place, place.new_stream()
        self.as_torch = torch.cuda.ExternalStream(self.stream.ptr, device)
        self.workspaces = _Pool(device)
        self.has_dropped_pools = False

    def make_workspaces(self) -> int:
        """Returns their bytes. The products are captured, so they never run."""

        def multiply() -> None:
            matrix = torch.empty((16, 16), dtype=torch.float16, device=self.as_torch.device)
            torch.addmm(matrix[0], matrix, matrix @ matrix)  # a bias takes cuBLASLt

        with self.workspaces.in_use():
            self.place.record(self.stream, multiply)
        return self.workspaces.count("active_size")


class _Lease:
    """The graphs that replay on one stream never run at once, so they share one `_Stream`."""

    def __init__(self, device: Any) -> None:
        spare = _SPARE_STREAMS[device]
        self.stream = spare.pop() if spare else _Stream(device)
        self.give_back = weakref.finalize(self, spare.append, self.stream)


_LEASES: weakref.WeakValueDictionary[Any, _Lease] = weakref.WeakValueDictionary()  # by `lane`
_SPARE_STREAMS: dict[Any, list[_Stream]] = collections.defaultdict(list)  # by device


class Recorder:
    """Captures graphs that never run at once, and so share the memory for their temporaries."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._pool: _Pool | None = None
        self.nbytes = 0

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records `work` without running it. Tensors that it makes do not outlive a replay."""
        with _LOCK, torch.cuda.device(self._device), _without_collection():
            current = lane(self._device)
            lease = _LEASES[current] = _LEASES.get(current) or _Lease(self._device)
            own, pool = lease.stream, self._pool or self._new_pool(lease.stream)
            with torch.cuda.stream(own.as_torch):
                before = own.make_workspaces()
                with pool.in_use():
                    graph, _ = own.place.record(own.stream, work)
            if own.workspaces.count("active_size") != before:
                # The workspace now lies in `pool`, so no later graph may use this stream.
                lease.give_back.detach()
                del _LEASES[current]
                raise RuntimeError("another thread cleared cuBLAS's workspaces")
            self.nbytes = pool.count("total_size")
        if not self.nbytes:
            raise Obstacle("torch's memory caching is off", _ALLOCATOR)
        graph.kept += pool, lease
        return graph.launch  # type: ignore[no-any-return]

    def _new_pool(self, own: _Stream) -> _Pool:
        self._pool = _Pool(self._device)
        if own.has_dropped_pools:
            own.has_dropped_pools = False
            with self._pool.in_use():  # which makes torch leave the rest of its cache alone
                torch.cuda.empty_cache()
        weakref.finalize(self._pool, setattr, own, "has_dropped_pools", True)
        return self._pool


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage may hold CUDA objects that cannot be destroyed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
