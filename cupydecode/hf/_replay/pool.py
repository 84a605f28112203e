"""What an enabled model keeps between calls: its understudy, searches, and idle workspaces."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from . import eligibility as _trust
from . import graphs as _graphs
from . import memory as _memory
from .graph_key import Shape
from .model_copy import experts_for_graph, experts_in, understudy
from .obstacle import Obstacle
from .search_state import SearchState
from .snapshot import Snapshot
from .workspace import Workspace

MOST_CACHES = 32  # that a model keeps between calls, each with its graphs
MEMORY_SHARE = 1 / 16  # of what is free, that they may take by default
_MOST_SHAPES = 1024  # whose workspaces are counted

_ALL: weakref.WeakSet[Replays] = weakref.WeakSet()


class Version:
    """One state of a model, and all that was made for it."""

    def __init__(self, model: Any, device: Any, owner: weakref.ref[Replays]) -> None:
        def forget(_: Any) -> None:
            if (replays := owner()) and replays.version is this():
                replays.forget()

        this = weakref.ref(self)
        self.snapshot, self.device = Snapshot(model, device, forget), device
        self.experts = experts_in(model)
        self.understudies: dict[str | None, Any] = {}  # by how their experts run
        self.idle: list[Workspace] = []  # the least recently used first
        # How many workspaces in a row were made for each shape, with none used again.
        self.made: collections.Counter[Shape] = collections.Counter()
        # For each shape that has failed: why, how often, and how many calls are to skip it.
        self._failures: dict[Shape, tuple[tuple[str, str], int, int]] = {}

    def is_seldom_reused(self, shape: Shape) -> bool:
        """Every eighth call finds out whether that still holds."""
        return self.made[shape] > 2 and self.made[shape] % 8 > 0

    def note_failure(self, shape: Shape, why: tuple[str, str]) -> None:
        """The next call tries again, since another thread can spoil a capture. Later ones wait."""
        count = self._failures[shape][1] if shape in self._failures else 0
        self._failures[shape] = why, count + 1, 16**count - 1

    def note_success(self, shape: Shape) -> None:
        self._failures.pop(shape, None)

    def check_failures(self, shape: Shape) -> None:
        if shape in self._failures:
            why, count, skips = self._failures[shape]
            if skips:
                self._failures[shape] = why, count, skips - 1
                raise Obstacle(*why)


class Replays:
    """A call takes a search and a workspace, and gives them back, so threads never share one."""

    def __init__(self, graph: bool, compile: bool, max_memory: int | None) -> None:
        self.graph, self.compile, self.max_memory = graph, compile, max_memory
        self.version: Version | None = None
        self.capture_count = 0
        # Why the last call did not replay, or None if it did.
        self.reason: str | None = "generate has not been called yet."
        self.last_call = 0.0  # when it began
        # The last call's search, under the memory of a weight, so that it leaves the GPU with that.
        self._last_search: weakref.WeakKeyDictionary[Any, SearchState] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        _ALL.add(self)

    @property
    def idle(self) -> list[Workspace]:
        version = self.version
        return version.idle if version else []

    @property
    def bytes_held(self) -> int:
        held: set[Any] = {*self.idle, *self._searches()}
        return sum(each.nbytes for each in held)

    def forget(self) -> None:
        """Drops all that is held. The collector may call this at any time, so it takes no lock."""
        self.version, self._last_search = None, weakref.WeakKeyDictionary()

    def captures(self, device: Any) -> bool:
        return self.graph and _graphs.available(device)

    def budget(self, device: Any, held: int) -> float:
        """The bytes that may stay held, when `held` are. A cache is kept only for its graphs."""
        if not self.captures(device):
            return 0
        if self.max_memory is not None:
            return self.max_memory
        return (_memory.free_bytes(device) + held) * MEMORY_SHARE

    def version_of(self, model: Any, device: Any) -> Version:
        """Raises `Obstacle` if the model cannot replay as it is now."""
        with self._lock:
            version = self.version
            if not (version and version.device == device and version.snapshot.matches(model)):
                self.version = version = None
                _trust.check(model, device)
                self.version = version = Version(model, device, weakref.ref(self))
        if patch := version.snapshot.code.patch:
            raise Obstacle(*patch)
        if self.captures(device):
            _graphs.check_allocator(device)
        return version

    def experts_for(self, version: Version, rows: int, width: int, drafts: int) -> str | None:
        """How the understudy's experts must run, or None for as the model's do."""
        if not (version.experts and self.captures(version.device)):
            return None
        return experts_for_graph(version.experts, rows * (drafts + 1), width + drafts == 1)

    def take_search(self, key: Hashable, logits: Any, user: Any) -> SearchState:
        with self._lock:
            free = (each for each in self._searches() if each.key == key and each.is_free)
            search = next(free, None) or SearchState(key, len(logits), logits.device)
            search.user = weakref.ref(user)
        return search

    def take(
        self, version: Version, model: Any, shape: Shape, search: SearchState, logits: Any
    ) -> Workspace:
        experts = self.experts_for(version, shape.rows, shape.width, shape.drafts)
        with self._lock:
            version.check_failures(shape)
            for space in reversed(version.idle):
                if space.search is search and space.shape == shape:
                    version.idle.remove(space)
                    del version.made[shape]
                    return space
            if len(version.made) >= _MOST_SHAPES:
                version.made.clear()
            version.made[shape] += 1
            if experts not in version.understudies:
                version.understudies[experts] = understudy(model, experts)
        compile = self.compile and self.captures(logits.device)
        return Workspace(version.understudies[experts], shape, search, logits, compile)

    def give_back(self, version: Version, space: Workspace) -> None:
        with self._lock:
            budget = self.budget(space.device, self.bytes_held + space.nbytes)
            if space.stages and space.nbytes + space.search.nbytes <= budget:
                version.idle.append(space)
            self._trim(budget)

    def give_back_search(self, search: SearchState, model: Any, trim: bool) -> None:
        with self._lock:
            weight = next(model.parameters()).untyped_storage()
            self._last_search, search.user = weakref.WeakKeyDictionary({weight: search}), None
            if trim:
                self._trim(self.budget(search.device, self.bytes_held))

    def capture(self, space: Workspace, step: Callable[[], None]) -> Callable[[], None]:
        replay = space.recorder.capture(step)
        self.capture_count += 1
        return replay

    def holds(self, device: Any) -> bool:
        return any(each.device == device for each in self._searches())

    def release(self, device: Any) -> bool:
        """Drops what is idle on the device. Returns whether there was any."""
        with self._lock:
            if had_some := self.holds(device):
                self._trim(0)
        return had_some

    def _searches(self) -> list[SearchState]:
        """The most recently used first."""
        return [*self._last_search.values(), *(space.search for space in reversed(self.idle))]

    def _trim(self, budget: float) -> None:
        if self.bytes_held > budget:  # a search without graphs is the cheapest to make again
            self._last_search = weakref.WeakKeyDictionary()
        idle = self.idle
        while idle and (
            sum(len(each.stages) for each in idle) > MOST_CACHES or self.bytes_held > budget
        ):
            del idle[0]


def any_held(device: Any) -> bool:
    return any(each.holds(device) for each in _every_model())


def release_all(device: Any) -> bool:
    """Drops what any model keeps on the device. Returns whether there was any."""
    return sum(each.release(device) for each in _every_model()) > 0


def _every_model() -> list[Replays]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has just enabled a model
            return list(_ALL)
