"""What an enabled model keeps between calls: idle workspaces, samplers, and copies of itself."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from . import CannotReplay, fused, graphs, memory, position_tables, quantised
from .graph_key import GraphKey
from .model_copy import copy_for_capture
from .snapshot import ModelSnapshot, has_storage
from .workspace import ModelCopy, SamplerState, Workspace

MAX_CACHES = 32  # A model keeps at most this many between calls, each with its graphs.
MAX_VERSIONS = 8  # They may belong to this many versions of it, such as one for each adapter.
MEMORY_SHARE = 1 / 16  # By default they may take this share of the free memory.
_MAX_COUNTED_KEYS = 1024

_POOLS: weakref.WeakSet[WorkspacePool] = weakref.WeakSet()


class Settings(NamedTuple):
    """Holds the arguments of `enable`."""

    graph: bool
    compile: bool
    fuse: bool
    trust: bool
    max_memory: int | None

    @property
    def fuses(self) -> bool:
        """torch.compile fuses in its own way, and cannot see into our kernels."""
        return self.graph and self.fuse and not self.compile


class ModelVersion:
    """Holds all that was made for a model in one state, such as a mode or a choice of adapter."""

    def __init__(self, model: Any, device: Any, pool: WorkspacePool) -> None:
        def on_free(_: Any) -> None:
            if (pool := owner()) and (version := this()):
                pool.drop(version)

        this, owner = weakref.ref(self), weakref.ref(pool)
        self.snapshot = ModelSnapshot(model, device, pool.settings.trust, on_free)
        self.device = device
        # One module of experts stands for all. It is a quantised one, if the model has any.
        experts = [each for each in model.modules() if "has_gate" in vars(each)]
        self.experts_module = max(experts, key=quantised.is_quantised, default=None)
        self.max_length = position_tables.max_length(model)
        self.copies: dict[str | None, ModelCopy] = {}  # The key is their experts' implementation.
        self.idle: list[Workspace] = []  # The least recently used comes first.
        # This counts, for each key, the calls in a row that have found no idle workspace.
        self.misses: collections.Counter[GraphKey] = collections.Counter()
        # For each key that has failed, this says why, how often, and how many calls are to skip it.
        self._failures: dict[GraphKey, tuple[tuple[str, str], int, int]] = {}

    def is_seldom_reused(self, key: GraphKey) -> bool:
        """Says whether such graphs go unused. Every eighth call captures anyway, to find out."""
        return self.misses[key] > 2 and self.misses[key] % 8 > 0

    def note_failure(self, key: GraphKey, why: tuple[str, str]) -> None:
        """Backs off only from the second failure on, since another thread can spoil a capture."""
        count = self._failures[key][1] if key in self._failures else 0
        self._failures[key] = why, count + 1, 16**count - 1

    def note_success(self, key: GraphKey) -> None:
        self._failures.pop(key, None)

    def check_backoff(self, key: GraphKey) -> None:
        if key in self._failures:
            why, count, skips = self._failures[key]
            if skips:
                self._failures[key] = why, count, skips - 1
                raise CannotReplay(*why)


class WorkspacePool:
    """A call gets a sampler and a workspace and puts them back, so threads never share one."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.fusion: fused.Fusion | None = None  # This says what the last call had fused.
        # The least recently used comes first. `drop` takes no lock, so each change must be atomic.
        self._versions = collections.OrderedDict[ModelVersion, None]()
        self.capture_count = 0
        # The last call's sampler is keyed by a weight's storage, to leave the GPU with the model.
        self._last_sampler = weakref.WeakKeyDictionary[Any, SamplerState]()
        self._lock = threading.Lock()
        _POOLS.add(self)

    @property
    def versions(self) -> list[ModelVersion]:
        return list(self._versions)

    @property
    def idle(self) -> list[Workspace]:
        return [workspace for version in self.versions for workspace in version.idle]

    @property
    def bytes_held(self) -> int:
        held: set[Workspace | SamplerState] = {*self.idle, *self._samplers()}
        return sum(each.nbytes for each in held)

    def drop(self, version: ModelVersion) -> None:
        """Drops a version's graphs. The garbage collector may call this, so it takes no lock."""
        if self._versions.pop(version, True) is None and not self._versions:
            self._last_sampler = weakref.WeakKeyDictionary()

    def can_capture(self, device: Any) -> bool:
        return self.settings.graph and graphs.available(device)

    def budget(self, device: Any, held: int) -> float:
        """Returns how many bytes may stay held between calls, given that `held` are held now."""
        if not self.can_capture(device):  # A cache is worth keeping only for its graphs.
            return 0
        if self.settings.max_memory is not None:
            return self.settings.max_memory
        return (memory.free_bytes(device) + held) * MEMORY_SHARE

    def version_of(self, model: Any, device: Any, check: Callable[..., None]) -> ModelVersion:
        """Finds the version that the model is in now, or calls `check` and makes a new one."""
        with self._lock:
            for version in reversed(self.versions):
                if version.device == device and version.snapshot.matches(model):
                    with contextlib.suppress(KeyError):  # It has just been dropped.
                        self._versions.move_to_end(version)
                        return version
            weights: set[Any] = set()
            older = self.versions
            try:
                check(model, device)
                version = ModelVersion(model, device, self)
                self._versions[version], weights = None, {*version.snapshot.storages()}
            except CannotReplay:
                if older:  # The model may go back to one of them, as from training with dropout.
                    tensors = *model.parameters(), *model.buffers()
                    weights = {t.untyped_storage() for t in tensors if has_storage(t)}
                raise
            finally:
                # A version would keep alive the weights that the model no longer has.
                kept = [each for each in older if {*each.snapshot.storages()} <= weights]
                for each in {*older} - {*kept[1 - MAX_VERSIONS :]}:
                    self._versions.pop(each, None)
        return version

    def get_sampler(self, key: Hashable, rows: int, device: Any, owner: object) -> SamplerState:
        with self._lock:
            free = (each for each in self._samplers() if each.key == key and each.is_free)
            sampler = next(free, None) or SamplerState(key, rows, device)
            sampler.owner = weakref.ref(owner)
        return sampler

    def get_workspace(
        self, version: ModelVersion, model: Any, key: GraphKey, sampler: SamplerState, logits: Any
    ) -> Workspace:
        with self._lock:
            version.check_backoff(key)
            for workspace in reversed(version.idle):
                if workspace.sampler is sampler and workspace.key == key:
                    version.idle.remove(workspace)
                    del version.misses[key]
                    self.fusion = workspace.fusion
                    return workspace
            if len(version.misses) >= _MAX_COUNTED_KEYS:
                version.misses.clear()
            version.misses[key] += 1
            can_capture, experts = self.can_capture(logits.device), key.experts_implementation
            if experts not in version.copies:
                clone = copy_for_capture(model, experts)
                fusion = fused.fuse(clone) if can_capture and self.settings.fuses else None
                version.copies[experts] = ModelCopy(clone, fusion)
            copy = version.copies[experts]
            self.fusion = copy.fusion
        return Workspace(copy, key, sampler, logits, compile=can_capture and self.settings.compile)

    def put_workspace(self, version: ModelVersion, workspace: Workspace) -> None:
        with self._lock:
            budget = self.budget(workspace.device, self.bytes_held + workspace.nbytes)
            if workspace.buckets and workspace.nbytes + workspace.sampler.nbytes <= budget:
                version.idle.append(workspace)
            self._trim(budget)

    def put_sampler(self, sampler: SamplerState, model: Any, trim: bool) -> None:
        with self._lock:
            weight = next(model.parameters()).untyped_storage()
            self._last_sampler, sampler.owner = weakref.WeakKeyDictionary({weight: sampler}), None
            if trim:
                self._trim(self.budget(sampler.device, self.bytes_held))

    def capture(self, workspace: Workspace, work: Callable[[], None]) -> Callable[[], None]:
        replay = workspace.recorder.capture(work)
        self.capture_count += 1
        return replay

    def holds(self, device: Any) -> bool:
        return any(each.device == device for each in self._samplers())

    def release(self, device: Any) -> bool:
        """Drops what is idle on the device, and returns whether there was any."""
        with self._lock:
            if had_some := self.holds(device):
                self._trim(0)
        return had_some

    def _samplers(self) -> list[SamplerState]:
        """Lists the kept samplers, the most recently used first."""
        return [*self._last_sampler.values(), *(each.sampler for each in reversed(self.idle))]

    def _trim(self, budget: float) -> None:
        if self.bytes_held > budget:  # A sampler without graphs is the cheapest to make again.
            self._last_sampler = weakref.WeakKeyDictionary()
        for version in self.versions:
            while version.idle and (
                sum(len(each.buckets) for each in self.idle) > MAX_CACHES
                or self.bytes_held > budget
            ):
                del version.idle[0]


def any_held(device: Any) -> bool:
    return any(each.holds(device) for each in _all_pools())


def release_all(device: Any) -> bool:
    """Drops what any model keeps on the device, and returns whether there was any."""
    return sum(each.release(device) for each in _all_pools()) > 0


def _all_pools() -> list[WorkspacePool]:
    while True:
        with contextlib.suppress(RuntimeError):  # Another thread has just enabled a model.
            return list(_POOLS)
