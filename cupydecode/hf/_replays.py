"""What an enabled model keeps between calls: its understudy, and idle workspaces with graphs."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import _graphs, _memory, _trust
from ._obstacle import Obstacle
from ._shape import Shape
from ._snapshot import Snapshot
from ._understudy import experts_for_graph, experts_in, understudy
from ._workspace import Workspace

MOST_CACHES = 32  # that a model keeps between calls, each with its graphs
MEMORY_SHARE = 1 / 16  # of what is free, that they may take by default
_MOST_SHAPES = 1024  # whose workspaces are counted

_ALL: weakref.WeakSet[Replays] = weakref.WeakSet()


class Version:
    """One state of a model, and all that was made for it."""

    def __init__(self, model: Any, device: Any, owner: weakref.ref[Replays]) -> None:
        def forget(_: Any) -> None:
            if (replays := owner()) and replays.version is this():
                replays.version = None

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

    def check_failures(self, shape: Shape) -> None:
        if shape in self._failures:
            why, count, skips = self._failures[shape]
            if skips:
                self._failures[shape] = why, count, skips - 1
                raise Obstacle(*why)


class Replays:
    """A call takes a workspace out and gives it back, so threads never share one."""

    def __init__(self, graph: bool, compile: bool, max_memory: int | None) -> None:
        self.graph, self.compile, self.max_memory = graph, compile, max_memory
        self.version: Version | None = None
        self.capture_count = 0
        # Why the last call did not replay, or None if it did.
        self.reason: str | None = "generate has not been called yet."
        self.last_call = 0.0  # when it began
        self._lock = threading.Lock()
        _ALL.add(self)

    @property
    def idle(self) -> list[Workspace]:
        version = self.version
        return version.idle if version else []

    @property
    def bytes_held(self) -> int:
        return sum(each.nbytes for each in self.idle)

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
            raise Obstacle(patch, "A graph would not run that code, so undo the patch to get one")
        return version

    def take(self, version: Version, model: Any, shape: Shape, logits: Any) -> Workspace:
        captures, experts = self.captures(logits.device), None
        if captures:
            _graphs.check_allocator(logits.device)
        if captures and version.experts:
            tokens, is_plain_step = shape.rows * (shape.drafts + 1), shape.width + shape.drafts == 1
            experts = experts_for_graph(version.experts, tokens, is_plain_step)
        with self._lock:
            version.check_failures(shape)
            for space in reversed(version.idle):
                if space.shape == shape:
                    version.idle.remove(space)
                    del version.made[shape]
                    return space
            if len(version.made) >= _MOST_SHAPES:
                version.made.clear()
            version.made[shape] += 1
            if experts not in version.understudies:
                version.understudies[experts] = understudy(model, experts)
        return Workspace(version.understudies[experts], shape, logits, self.compile and captures)

    def give_back(self, version: Version, space: Workspace) -> None:
        with self._lock:
            budget = self.budget(space.device, self.bytes_held + space.nbytes)
            if space.stages and space.nbytes <= budget:
                version.idle.append(space)
            while sum(len(each.stages) for each in version.idle) > MOST_CACHES or (
                sum(each.nbytes for each in version.idle) > budget
            ):
                del version.idle[0]

    def capture(self, space: Workspace, step: Callable[[], None]) -> Callable[[], None]:
        replay = space.recorder.capture(step)
        self.capture_count += 1
        return replay

    def holds(self, device: Any) -> bool:
        return any(each.device == device for each in self.idle[:1])

    def release(self, device: Any) -> bool:
        """Drops what is idle on the device. Returns whether there was any."""
        with self._lock:
            if had_some := self.holds(device):
                self.idle.clear()
        return had_some


def any_held(device: Any) -> bool:
    return any(each.holds(device) for each in _every_model())


def release_all(device: Any) -> bool:
    """Drops what any model keeps on the device. Returns whether there was any."""
    return sum(each.release(device) for each in _every_model()) > 0


def _every_model() -> list[Replays]:
    while True:
        with contextlib.suppress(RuntimeError):  # another thread has just enabled a model
            return list(_ALL)
