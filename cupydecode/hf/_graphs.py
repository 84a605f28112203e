"""Capture, safely beside other threads and after a failure."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

_LOCK = threading.Lock()  # torch allows one capture at a time
# For each stream that replays: the stream that captures for it, and its graphs. They never run at
# once, so they share their scratch memory and cuBLAS's workspace.
_LANES: dict[Any, tuple[Any, weakref.WeakSet[Any]]] = {}


def available(device: Any) -> bool:
    return bool(device.type == "cuda")


def lane(device: Any) -> Any:
    """Graphs may replay only where this is the same as at their capture."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def capture(work: Callable[[], None], device: Any) -> Callable[[], None]:
    """Records `work` without running it. Tensors that it makes do not outlive a replay."""
    with _LOCK, torch.cuda.device(device), contextlib.ExitStack() as restore:
        if (current := lane(device)) not in _LANES:
            # Few programs ask for a priority, so no other thread is handed this stream.
            _LANES[current] = torch.cuda.Stream(priority=-1), weakref.WeakSet()
        stream, graphs = _LANES[current]
        if gc.isenabled():  # destroying a graph would spoil the capture
            gc.disable()
            restore.callback(gc.enable)
        with torch.cuda.stream(stream):
            try:
                graph = _record(work, next(iter(graphs), None))
            except BaseException:
                # torch's generator believes in a capture until one ends well.
                graphs.clear()
                _record(lambda: torch.zeros(1, device=device), None)
                raise
        graphs.add(graph)
    return graph.replay  # type: ignore[no-any-return]


def _record(work: Callable[[], Any], sibling: Any) -> Any:
    graph, pool = (
        torch.cuda.CUDAGraph(),
        sibling.pool() if sibling else torch.cuda.graph_pool_handle(),
    )
    try:
        with torch.inference_mode(False):  # it makes tensors that all later captures write
            graph.capture_begin(pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # it may only repeat that the capture failed
            graph.capture_end()
        # After a spoiled capture torch's allocator still waits for its end, and frees nothing.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        raise
    return graph
