"""Record CUDA graphs, and keep memory alive for as long as any graph that uses it.

Our own graphs hold a list of what they keep. Another library's graph gets a CUDA user object,
whose destructor tells us that the graph is gone.
"""

import contextlib
import ctypes
import gc
from collections.abc import Callable
from typing import Any, TypeVar

from .driver import check, cupy, driver
from .references import Opaque

T = TypeVar("T")

_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1
_OLDEST_GENERATION = 2

# Both are keyed by a capture's id. CUDA releases the lock when that capture's graph is destroyed.
_kept: dict[int, list[Any]] = {}
_locks: dict[int, ctypes.c_void_p] = {}


class Graph(Opaque):
    """An instantiated graph, and in `kept` the objects that own its memory."""

    def __init__(self, graph: Any, kept: list[Any], place: Any) -> None:
        self._graph, self.kept, self._place = graph, kept, place

    def launch(self) -> None:
        """Queues it on the current stream."""
        place = self._place
        place.refuse_capture("a graph is replayed")
        place.in_context(cupy.cuda.runtime.graphLaunch, self._graph.graphExec, place.stream())


def record(place: Any, stream: Any, work: Callable[[], T]) -> tuple[Graph, T]:
    """Captures what `work` queues on `stream`, a CuPy stream that it must find current."""
    # In this mode, neither this thread nor any other is forbidden to allocate.
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
    capture_id = None
    try:
        capture_id, _ = _capture_of(stream.ptr)
        kept = _kept[capture_id] = []
        result = work()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # This would only repeat that the capture failed.
            stream.end_capture()
        raise
    finally:
        _kept.pop(capture_id or 0, None)
    return Graph(stream.end_capture(), kept, place), result


def kept_by(stream: int) -> list[Any]:
    """What is put in this list lives as long as the graph that `stream` is capturing."""
    capture_id, graph = _capture_of(stream)
    if capture_id not in _kept:
        _release_dead()
        _locks[capture_id] = _released_with(graph)
        _kept[capture_id] = []
        if _after_collection not in gc.callbacks:
            gc.callbacks.append(_after_collection)
    return _kept[capture_id]


def _capture_of(stream: int) -> tuple[int, ctypes.c_void_p]:
    status, capture_id, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
    results = map(ctypes.byref, (status, capture_id, graph))
    check(driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream), *results, None, None))
    if not graph:
        raise RuntimeError("an earlier call has invalidated this CUDA graph capture")
    return capture_id.value, graph


def _released_with(graph: ctypes.c_void_p) -> ctypes.c_void_p:
    """A lock that CUDA releases once the graph and its instances are gone, and their work is done.

    CUDA does that on a thread of its own, where Python code could deadlock. Releasing one of the
    interpreter's own locks needs no GIL.
    """
    lock = ctypes.c_void_p(_allocate_lock())
    ctypes.pythonapi.PyThread_acquire_lock(lock, 0)
    user_object, destructor = ctypes.c_void_p(), ctypes.pythonapi.PyThread_release_lock
    create, retain = driver().cuUserObjectCreate, driver().cuGraphRetainUserObject
    check(create(ctypes.byref(user_object), lock, destructor, 1, _NO_DESTRUCTOR_SYNC))
    check(retain(graph, user_object, 1, _MOVE_REFERENCE))
    return lock


_allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))


def _release_dead() -> None:
    for capture_id in list(_locks):
        # Taken out while it is tested, since a collection may call this function again.
        if (lock := _locks.pop(capture_id, None)) is None:
            continue
        if ctypes.pythonapi.PyThread_acquire_lock(lock, 0):
            ctypes.pythonapi.PyThread_free_lock(lock)
            del _kept[capture_id]
        else:
            _locks[capture_id] = lock


def _after_collection(phase: str, info: dict[str, int]) -> None:
    """CuPy collects before it reports that memory has run out, so dead graphs never cause that."""
    if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
        _release_dead()
