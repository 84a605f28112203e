"""Captures torch's kernels, into memory that lives as long as the graph.

This uses CUDA's stream capture directly. `torch.cuda.CUDAGraph` would also put torch's generator
into capture mode, in which every other thread's random numbers raise.
"""

import collections
import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._runtime import view
from . import CannotReplay

_LOCK = threading.Lock()  # Only one thread captures at a time.
_USE_DEFAULT = "Use torch's default allocator to get the graph"


def available(device: Any) -> bool:
    return bool(device.type == "cuda")


def replay_stream(device: Any) -> Any:
    """Returns the current stream. A graph may replay only on the one that it was captured for."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def check_allocator(device: Any) -> None:
    if device.type == "cuda" and (backend := torch.cuda.get_allocator_backend()) != "native":
        cause = f"torch's {backend} allocator gives a graph no memory pool"
        raise CannotReplay(cause, _USE_DEFAULT)


class _MemoryPool:
    """Owns memory that torch hands out only inside `in_use`, and keeps until this object goes.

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
        """Returns the pool's bytes, where `size` is torch's "total_size" or "active_size"."""
        return sum(segment[size] for segment in torch.cuda.memory_snapshot(self._key[1]))


class _CaptureStream:
    """Owns a stream that only captures, and cuBLAS's workspaces for that stream.

    torch makes a cuBLAS workspace for each stream and thread on first use, and frees it at anyone's
    request. So these lie in a memory pool that is never dropped, where they stay ours even then.
    """

    def __init__(self, device: Any) -> None:
        place: Any = view(torch.empty(0, device=device), "device").place
        self.place, self.stream = place, place.new_stream()
        self.as_torch = torch.cuda.ExternalStream(self.stream.ptr, device)
        self.cublas_pool = _MemoryPool(device)
        self.has_dropped_pools = False

    def prepare_cublas(self) -> int:
        """Makes cuBLAS allocate, and returns its bytes. The products are captured and never run."""

        def multiply() -> None:
            matrix = torch.empty((16, 16), dtype=torch.float16, device=self.as_torch.device)
            torch.addmm(matrix[0], matrix, matrix @ matrix)  # With a bias, torch uses cuBLASLt.

        with self.cublas_pool.in_use():
            self.place.record(self.stream, multiply)
        return self.cublas_pool.count("active_size")


class _Lease:
    """Lends a `_CaptureStream` to all graphs of one replay stream, which never run at once."""

    def __init__(self, device: Any) -> None:
        spare = _SPARE_STREAMS[device]
        self.stream = spare.pop() if spare else _CaptureStream(device)
        self.on_drop = weakref.finalize(self, spare.append, self.stream)


# Leases are listed by their replay stream, and the streams that nobody has by their device.
_LEASES: weakref.WeakValueDictionary[Any, _Lease] = weakref.WeakValueDictionary()
_SPARE_STREAMS: dict[Any, list[_CaptureStream]] = collections.defaultdict(list)


class GraphRecorder:
    """Captures graphs that never run at once, and so share the memory for their temporaries."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._pool: _MemoryPool | None = None
        self.nbytes = 0

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Records `work` without running it. Tensors that it makes do not outlive a replay."""
        with _LOCK, torch.cuda.device(self._device), _gc_disabled():
            current = replay_stream(self._device)
            lease = _LEASES[current] = _LEASES.get(current) or _Lease(self._device)
            side, pool = lease.stream, self._pool or self._new_pool(lease.stream)
            with torch.cuda.stream(side.as_torch):
                before = side.prepare_cublas()
                with pool.in_use():
                    graph, _ = side.place.record(side.stream, work)
            if side.cublas_pool.count("active_size") != before:
                # cuBLAS's workspace now lies in `pool`, so no later graph may use this stream.
                lease.on_drop.detach()
                del _LEASES[current]
                raise RuntimeError("another thread cleared cuBLAS's workspaces")
            self.nbytes = pool.count("total_size")
        if not self.nbytes:
            raise CannotReplay("torch's memory caching is off", _USE_DEFAULT)
        graph.kept += pool, lease
        return graph.launch  # type: ignore[no-any-return]

    def _new_pool(self, side: _CaptureStream) -> _MemoryPool:
        self._pool = _MemoryPool(self._device)
        if side.has_dropped_pools:
            side.has_dropped_pools = False
            with self._pool.in_use():  # This makes torch free dropped pools, and no more.
                torch.cuda.empty_cache()
        weakref.finalize(self._pool, setattr, side, "has_dropped_pools", True)
        return self._pool


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    """Pauses the collector, since garbage may hold CUDA objects that a capture forbids freeing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
