"""Step a model from graphs, over buffers that outlive the call.

The prompt goes through the eager runner and transformers' own cache, so every kind of prompt works
as in plain ``generate``. Its keys and values then move into a `FixedCache`. If the model changes,
memory runs short or a step fails, they move back, and the eager runner finishes the call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..._runtime import arrays_in
from .._rules import Rules
from . import graphs as _graphs
from . import memory as _memory
from .cache import FixedCache, position_bytes
from .cache_transfer import Handover, filled_layers, halves
from .call import Call
from .graph_key import check_call, settings, shape_of, step_inputs
from .obstacle import Obstacle
from .pool import Replays, release_all
from .runner import Runner
from .workspace import Workspace

T = TypeVar("T")
HEADROOM = 64  # positions past the prompt, so that a short answer never moves
_SHORT_CALL = 64  # steps, up to which a call holds no more than twice plain generate's memory
# A capture costs about two eager steps. Where graphs are made and not kept, a call captures only
# if it is sure to take `_PAYING_STEPS`, or once it has taken `_PATIENCE`.
_PAYING_STEPS, _PATIENCE = 8, 16

NO_MEMORY = "the GPU has too little free memory", "Free some, or use a smaller batch"
_CHANGED = (
    "a logits processor or stopping criterion changed the model during the call",
    "Change it between calls to keep the graph",
)
_RETRIED = "A later call tries again, unless you pass graph=False to enable"
_SEES_CACHE = (
    "a logits processor or stopping criterion refers to the cache, which a graph leaves behind",
    "Give it no way to reach the cache to get the graph",
)
_ONE_TOKEN = "one new token needs no step after the prompt."
_TOO_SHORT = "the call ended before a capture would have paid."


class StaticRunner:
    """As `Runner`. If the call is interrupted, its workspace is dropped.

    The model is checked only when a second token is needed, so one that ends sooner pays little.
    """

    def __init__(
        self,
        replays: Replays,
        call: Call,
        eager: Runner,
        rules: Rules,
        drafts: int,
        on_obstacle: Callable[[Obstacle], None],
    ) -> None:
        self._replays, self._call, self._eager, self._rules = replays, call, eager, rules
        self.logits, self.drafts, self._device = eager.logits, drafts, eager.logits.device
        self._on_obstacle = on_obstacle
        mode = self._device, _graphs.lane(self._device), torch.is_inference_mode_enabled()
        key = self.logits.shape, call.width, drafts, rules.fed_pad_id, mode
        self._search = replays.take_search(key, self.logits, user=self)
        self._search_bytes = self._search.nbytes
        self._is_opened = False
        # None before the first step, and once the call has gone back to the eager runner for good.
        self._space: Workspace | None = None
        self._weights: list[Any] = []  # their memory, which the graphs read
        self._handovers: list[Handover] = []  # one for each half of the cache, once that has moved
        self._eager_context = contextlib.ExitStack()
        self._captures = replays.captures(self._device)
        self._user_code = call.user_code(rules.in_torch)

        # Positions in the cache: the prompt's, and at most how many there are now and at the end.
        self._start = self._length = self._limit = self._agreed = 0
        self._last_kind, self._is_ahead, self._waits = "", False, False
        if self._captures:
            replays.reason = _ONE_TOKEN

    @property
    def cache(self) -> Any:
        return self._eager.cache

    @property
    def layers(self) -> Any:
        return self._eager.layers

    def keep(self, make: Callable[[int], T], length: int) -> T:
        return self._search.with_room(make, length)

    def decoding(self) -> Any:
        return self._eager_context

    def may_overrun(self) -> bool:
        """Only a replay may, since an eager step would leave a trace in the cache."""
        space, needed = self._space, self._length + self.drafts + 1
        if space is None:
            return self._eager.may_overrun()
        self._is_ahead = bool(
            self._last_kind
            and space.stage.graphs.get(self._last_kind)
            and needed <= space.stage.cache.capacity
            and self._length < self._eager.positions
            and not self._has_changed()
        )
        return self._is_ahead

    def advance(self, tokens: Any, parents: Any, then: Callable[[Any], None] | None) -> None:
        def step(space: Workspace) -> None:
            (then or space.logits.copy_)(space.forward(tokens[:, None])[:, 0])
            space.move_on(1)

        self._open()
        if not self._is_waiting() and self._in_workspace(self._make_room):
            self._reorder(parents)
            parents = None
            self._in_workspace(functools.partial(self._run, "step" if then else "forward", step))
        if self._space and not self._waits:
            self.logits = self._space.logits
        else:
            self._eager.advance(tokens, parents, then)
            self.logits = self._eager.logits
        self._length += 1
        self._is_ahead = False

    def agree(self, count: int) -> None:
        self._agreed = count

    def speculate(self, draft: Callable[[], Any], verify: Callable[[Any, Any], Any]) -> bool:
        """`draft` gives each row's last token and its drafts. `verify` says how many count.

        Returns False, with nothing done, once the call runs eagerly.
        """

        def step(space: Workspace) -> None:
            ids = draft()
            known = ids.clamp(0, space.logits.shape[1] - 1)
            space.move_on(verify(space.forward(known), ids))

        self._open()
        run = functools.partial(self._run, "speculate", step)
        if has_run := self._in_workspace(self._make_room) and self._in_workspace(run):
            self._length += self.drafts + 1
        return has_run

    def has_taken(self, count: int) -> None:
        """The longest row had fed the model `count` new tokens, before any step that is ahead."""
        self._length = self._start + count + self._is_ahead * (self.drafts + 1)
        self._is_ahead = False

    def finish(self, steps: int) -> None:
        if self._handovers and self._eager.cache_is_seen:
            end = self._start + steps - 1
            if not self._stays_beside_a_copy(end):
                self._space = None  # so that it is freed piece by piece
            self._give_back(end)
        # Asking CUDA what is free would slow a call of one token, which holds nothing new.
        trim = not self._space and (self._is_opened or self._search.nbytes > self._search_bytes)
        self._replays.give_back_search(self._search, self._call.model, trim)
        if self._space:
            self._replays.give_back(self._version, self._space)
        self._space, self._weights = None, []  # a traceback may keep this runner alive

    def _open(self) -> None:
        """Before the first step, takes a workspace, or leaves the call to the eager runner."""
        if self._is_opened:
            return
        self._is_opened = True
        try:
            self._take_workspace()
        except Obstacle as obstacle:
            self._on_obstacle(obstacle)
        if self._space is None or self._waits:
            self._eager_context.enter_context(self._eager.decoding())

    def _take_workspace(self) -> None:
        replays, call, eager, rules = self._replays, self._call, self._eager, self._rules
        version = replays.version_of(call.model, self._device)
        check_call(call, self.cache)
        own = halves(self.cache)[0]
        if eager.cache_is_given and self._user_code:
            reached = {*map(id, arrays_in(self._user_code, through_code=True))}
            if any(id(layer.keys) in reached for layer in filled_layers(own)):
                raise Obstacle(*_SEES_CACHE)
        shape = shape_of(call, eager, self.drafts)
        self._space = replays.take(version, call.model, shape, self._search, self.logits)
        self._version, self._shape, self._is_new = version, shape, not self._space.stages
        self._weights = version.snapshot.storages()
        self._start = self._length = own.get_seq_length()
        self._limit = self._start + rules.max_new_tokens + self.drafts
        self._waits = rules.sure_steps < _PAYING_STEPS and not self.drafts
        self._waits &= version.is_seldom_reused(shape)
        if self._captures:
            replays.reason = _TOO_SHORT

    def _is_waiting(self) -> bool:
        taken, left = self._length - self._start, self._limit - self._length
        if self._waits and taken >= _PATIENCE and left >= _PAYING_STEPS:
            self._waits = False
            self._eager_context.close()
        return self._waits

    def _has_changed(self) -> bool:
        return bool(self._user_code) and not (
            self._version.snapshot.matches(self._call.model)
            and settings(self._device) == self._shape.settings
        )

    def _make_room(self, space: Workspace) -> None:
        if not self._is_ahead and self._has_changed():  # `may_overrun` has looked already
            raise Obstacle(*_CHANGED)
        needed, spare = self._length + self.drafts + 1, _memory.SPARE_BYTES
        if not self._handovers:
            self._load(space, needed)
        elif needed > space.stage.cache.capacity:
            # A later call can also start in the larger cache, unless that is much too large.
            old = space.stage.cache.nbytes
            keeps = old <= 2 * spare or needed - self._start > _SHORT_CALL
            keeps &= 2 * space.nbytes < self._replays.budget(self._device, space.nbytes)
            space.grow(needed, self._limit, keeps)
            self._require([space.stage.cache], freed=0 if keeps else old)
            self._handovers[0].move_into(space.stage.cache)

    def _load(self, space: Workspace, needed: int) -> None:
        spare = _memory.SPARE_BYTES // position_bytes(self._shape.own, self._shape.rows)
        sure = min(self._start + self._rules.sure_steps - needed, _memory.LEAST_STEP)
        room = max(min(needed + max(min(HEADROOM, spare) - 1, sure), self._limit), needed)
        handovers = [Handover(each, self._eager.cache_is_given) for each in halves(self.cache)]
        lengths = [each.length for each in handovers]
        caches = space.load(step_inputs(self._call, self._eager), lengths, room, self._limit)
        self._require(caches, freed=sum(each.nbytes for each in handovers))
        self._handovers = handovers
        for handover, cache in zip(handovers, caches, strict=True):
            handover.move_into(cache)

    def _require(self, caches: list[FixedCache], freed: int) -> None:
        """Raises unless the caches fit as `freed` bytes go, with room to move and to step."""
        if new := [each for each in caches if not each.tensors]:
            needed = sum(each.nbytes for each in new) - freed
            needed += 2 * new[0].slab_bytes + 4 * self.logits.nbytes
            if needed > _memory.free_bytes(self._device):
                release_all(self._device)
                if needed > _memory.free_bytes(self._device):
                    raise Obstacle(*NO_MEMORY)

    def _reorder(self, parents: Any) -> None:
        if self._space and parents is not None and self._length > self._start + self._agreed:
            # Outside the graph, the host can name just the positions that differ between beams.
            span = self._start + self._agreed, self._length
            self._space.stage.cache.reorder(parents, self._shape.width, *span)

    def _run(self, kind: str, step: Callable[[Workspace], None], space: Workspace) -> None:
        """The first step of its kind runs as it is, which warms it up. The second is captured."""
        graphs, self._last_kind = space.stage.graphs, kind
        if self._captures and kind in graphs and graphs[kind] is None:
            graphs[kind] = self._capture(functools.partial(step, space), space)
            if graphs[kind]:
                self._version.note_success(self._shape)
        if replay := graphs.get(kind):
            replay()
            if self._captures:
                self._replays.reason = None
        else:
            step(space)
            graphs[kind] = None

    def _capture(self, step: Callable[[], None], space: Workspace) -> Any:
        try:
            # During a capture, torch does not free its cached blocks to make room.
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._replays.capture(space, step)
            release_all(self._device)
            torch.cuda.empty_cache()
            return self._replays.capture(space, step)
        except torch.OutOfMemoryError:
            why = NO_MEMORY
        except RuntimeError as error:
            why = f"its capture failed ({_first_line(error)})", _RETRIED
            self._version.note_failure(self._shape, why)
        self._captures = False
        self._on_obstacle(Obstacle(*why))
        return None

    def _in_workspace(self, work: Callable[[Workspace], None]) -> bool:
        """Returns whether `work` ran. If not, the eager runner can take over where it stood."""
        if self._space is None:
            return False
        try:
            work(self._space)
            return True
        except Exception as error:
            why = error.args
            if isinstance(error, torch.OutOfMemoryError):
                why = NO_MEMORY
            elif not isinstance(error, Obstacle):
                why = f"a step over the graph's cache failed ({_first_line(error)})", _RETRIED
            lengths = self._space.lengths.tolist() if self._handovers else [self._length]
            # transformers' cache has no place for uneven rows, and cannot take a step back.
            if len({*lengths}) > 1 or (self._is_ahead and self._eager.cache_is_seen):
                raise torch.OutOfMemoryError(why[0]) if why == NO_MEMORY else error from None
        self._fall_back(why, lengths[0])
        return False

    def _fall_back(self, why: tuple[str, str], length: int) -> None:
        self._space, self._weights = None, []
        if why == NO_MEMORY:
            release_all(self._device)
            torch.cuda.empty_cache()
        elif why != _CHANGED:
            self._version.note_failure(self._shape, why)
        if self._handovers:
            self._eager.skip(length - self._handovers[0].length)
            self._give_back(length)
        self._eager_context.enter_context(self._eager.decoding())
        self._on_obstacle(Obstacle(*why))

    def _give_back(self, end: int) -> None:
        own, *cross = self._handovers
        self._handovers = []
        own.give_back(end, self._device)
        for each in cross:
            each.give_back(each.length, self._device)

    def _stays_beside_a_copy(self, end: int) -> bool:
        """Whether to keep the workspace although the caller gets a copy of its cache."""
        space = self._space
        assert space is not None
        used = end * position_bytes(self._shape.own, self._shape.rows)
        is_loose = space.stage.cache.nbytes > used * 17 / 16 + 2 * _memory.SPARE_BYTES
        if is_loose and self._is_new and end - self._start < _SHORT_CALL:
            return False
        free, budget = _memory.free_bytes(self._device), self._replays.budget(self._device, 0)
        return space.nbytes <= min(free / 2, budget)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
