"""GPU and host timers. The timed function takes a call number, with which it chooses its input."""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .results import Outcome

Call = Callable[[int], Any]

CALLS = 32
REPLAYS = 9
BURSTS = 25
# No timer makes this many calls, so a request with room for this many tokens keeps running.
MAX_CALLS = 1024

# Slow functions get fewer calls and replays, to stay near these times in microseconds.
_GRAPH_BUDGET = 5_000
_REPLAY_BUDGET = 25_000

# Graphs whose capture failed are kept alive, because torch's allocator may still refer to them.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


@contextlib.contextmanager
def shared_stream() -> Iterator[None]:
    """Put torch and CuPy on one stream that, unlike the default stream, can be captured."""
    import cupy

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        yield


def device_time(call: Call, back_to_back: bool = True) -> Outcome:
    """The time that a call adds between two ordinary kernels, and its time back to back.

    The first is what a real loop pays. The second favours our kernels, which can start while the
    previous call's are ending. A stateful call has a `restart()`, so both cover the same steps.
    """
    spacer, spacer_micros = timed_spacer()
    micros, eager = _replayed(lambda number: (spacer(number), call(number)))
    if back_to_back and hasattr(call, "restart"):
        call.restart()
    unspaced = _replayed(call)[0] if back_to_back else None
    return Outcome(micros - spacer_micros, eager, back_to_back=unspaced)


def _replayed(call: Call) -> tuple[float, bool]:
    """The median over replays of a graph of calls, and whether they had to run eagerly instead."""
    estimate = min(_event_times(lambda: call(1), 2))
    calls = max(1, min(CALLS, int(_GRAPH_BUDGET / estimate)))
    replays = max(3, min(REPLAYS, int(_REPLAY_BUDGET / (calls * estimate))))

    def run() -> None:
        for number in range(calls):
            call(number)

    graph = None if _waits(call) else _capture(run)
    replay = run if graph is None else graph.replay
    replay()  # This uploads the graph, and keeps the GPU busy while the timed replays are queued.
    micros = statistics.median(_event_times(replay, replays)) / calls
    # Each freed graph leaves its memory reserved, and no memory can be freed during a capture.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
        torch.cuda.empty_cache()
    return micros, graph is None


@functools.cache
def timed_spacer() -> tuple[Call, float]:
    """A minimal ordinary kernel to run between the timed calls, and its own time."""
    cell = torch.zeros(1, device="cuda")

    def spacer(number: int) -> None:
        cell.add_(1)

    spacer(0)
    return spacer, _replayed(spacer)[0]


def host_time(call: Call) -> Outcome:
    """The time to issue a call, in bursts too short to fill the launch queue."""
    bursts = []
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for number in range(CALLS):
            call(number)
        bursts.append(time.perf_counter() - start)
    return Outcome(statistics.median(bursts) / CALLS * 1e6)


def _event_times(run: Callable[[], Any], repeats: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return [1e3 * events[i].elapsed_time(events[i + 1]) for i in range(repeats)]


def _waits(call: Call) -> bool:
    """Whether the call waits for the GPU. Such a call would break a capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call(0)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _capture(run: Callable[[], Any]) -> torch.cuda.CUDAGraph | None:
    # torch.cuda.graph would empty the allocator's cache each time, which is slower than the timing.
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool)
    try:
        try:
            run()
        finally:
            graph.capture_end()
    except Exception as error:
        print(f"Capture failed, so timing eagerly: {error.__context__ or error}", file=sys.stderr)
        _recover(graph, pool)
        return None
    return graph


def _recover(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """A broken capture leaves torch's allocator and random generator in their capturing state."""
    _broken_graphs.append(graph)
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    # Only a successful capture resets the generator.
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.rand(1, device="cuda")
