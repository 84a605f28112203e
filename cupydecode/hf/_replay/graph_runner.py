"""Runs a model's steps from CUDA graphs, over buffers that outlive the call.

The prefill runs eagerly on transformers' own cache, so every kind of prompt works as in plain
``generate``. Its keys, values and states then move into a `FixedCache`. If the model changes,
memory runs short or a step fails, they move back, and the eager runner finishes the call.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch

from . import NO_MEMORY, NO_REMEDY, CannotReplay, eligibility, graphs, memory
from .cache import FixedCache
from .cache_layers import cache_length, layer_specs, position_bytes, split_cache, states_of
from .cache_transfer import CacheTransfer
from .call import GenerateCall
from .graph_key import graph_key, torch_settings
from .padding import can_pad, padded_rows
from .pool import ModelVersion, WorkspacePool, release_all
from .runner import BeamOrder, EagerRunner, Runner, SampleFunction
from .workspace import Workspace

T = TypeVar("T")
HEADROOM = 64  # The first cache has this many positions past the prompt, to fit a short answer.
_SHORT_CALL = 64  # Up to this many steps, a call holds at most twice plain generate's memory.
# A capture costs about two eager steps. Where graphs are seldom used again, a call captures only
# if it is sure to take `_STEPS_TO_PAY` steps, or once it has taken `_EAGER_STEPS`.
_STEPS_TO_PAY, _EAGER_STEPS = 8, 16

_MODEL_CHANGED = (
    "a logits processor or stopping criterion changed the model during the call",
    "Change it between calls to keep the graph",
)
_TABLE_GROWS = "the text has outgrown the model's table of positions", NO_REMEDY
_WILL_RETRY = "A later call tries again, unless you pass graph=False to enable"


class StepPlan(NamedTuple):
    """Holds what a `GraphRunner` must know of the sampler and of the code between steps."""

    drafts: int
    min_steps: int  # The call is sure to generate this many tokens.
    sampler_settings: Hashable  # It is built with these, so only calls that agree can share one.
    captures_verify: bool  # A `verify` that needs the host runs after the graph instead.
    user_code: list[Any]  # These processors and criteria could change the model between steps.


def check_replayable(pool: WorkspacePool, model: Any, device: Any) -> ModelVersion:
    """Returns the model's present version, or raises `CannotReplay`."""
    version = pool.version_of(model, device, check=eligibility.check_model)
    if refusal := version.snapshot.code.refusal:
        raise CannotReplay(*refusal)
    if pool.can_capture(device):
        graphs.check_allocator(device)
    return version


class GraphRunner(Runner):
    """Takes over from `eager` after the prefill. If the call is interrupted, its workspace goes.

    It checks the model only when a second token is needed, so a call that ends sooner pays little.
    It tells `report` why the call has not replayed, or None once it has.
    """

    def __init__(
        self,
        pool: WorkspacePool,
        call: GenerateCall,
        eager: EagerRunner,
        plan: StepPlan,
        report: Callable[[str | None], None],
        on_fallback: Callable[[CannotReplay], None],
    ) -> None:
        self._pool, self._call, self._eager, self._plan = pool, call, eager, plan
        self._report, self._on_fallback = report, on_fallback
        self.logits, self.drafts, self._device = eager.logits, plan.drafts, eager.logits.device
        mode = self._device, graphs.replay_stream(self._device), torch.is_inference_mode_enabled()
        # Under drafts, an extra row could outrun the row that it repeats, and leave the cache.
        # A hook that the user vouches for may hold a value for each row.
        pads = not (plan.drafts or pool.settings.trust)
        rows = padded_rows(eager.rows, call.num_beams, eager.cache) if pads else eager.rows
        self.rows = rows if rows > eager.rows and can_pad(call.model) else eager.rows
        key = (
            self.rows,
            self.logits.shape[1],
            call.num_beams,
            plan.drafts,
            plan.sampler_settings,
            mode,
        )
        self._sampler = pool.get_sampler(key, self.rows, self._device, owner=self)
        self._sampler_bytes_before = self._sampler.nbytes
        # This is None before the first step, and after the eager runner has taken over for good.
        self._workspace: Workspace | None = None
        self._weights: list[Any] = []  # This keeps alive the model's memory, which the graphs read.
        self._transfers: list[CacheTransfer] = []  # There is one for each cache that has moved.
        self._eager_context = contextlib.ExitStack()
        self._can_capture = pool.can_capture(self._device)
        # These count cached positions: the prompt's, and at most how many now and at the end.
        # They leave out the prompt until there is a workspace.
        self._prompt_length = self._length = self._max_length = 0
        self._last_graph_name = ""
        self._switch = 0  # The step that passes this many ids must be eager, and needs `_ids`.
        self._ids: Any = None
        self._has_stepped = self._is_ahead = self._delays_capture = self._shows_states = False
        if self._can_capture:
            report("one new token needs no step after the prompt.")

    def allocate(self, make: Callable[[int], T], length: int) -> T:
        return self._sampler.allocate(make, length)

    def decoding(self) -> contextlib.ExitStack:
        return self._eager_context

    def can_run_ahead(self) -> bool:
        if self._workspace is None:
            return self._eager.can_run_ahead()
        # Only a replay may run ahead, since an eager step would leave a trace in the cache. So
        # would a replay in a state, which cannot be stepped back.
        self._is_ahead = bool(
            self._last_graph_name
            and self._workspace.bucket.graphs.get(self._last_graph_name)
            and self._length + self.drafts + 1 <= self._workspace.bucket.cache.capacity
            and self._length < min(self._eager.max_positions, self._version.max_length)
            and not (self._shows_states or self._is_at_switch())
            and not self._model_has_changed()
        )
        return self._is_ahead

    def step(self, tokens: Any, order: BeamOrder | None, sample: SampleFunction | None) -> None:
        def work(workspace: Workspace) -> None:
            (sample or workspace.logits.copy_)(workspace.forward(tokens[:, None])[:, 0])
            workspace.lengths += 1

        self._prepare_first_step()
        if self._delays_capture:
            self._end_delay_if_it_pays()
        if is_at_switch := self._is_at_switch():
            self._return_cache(self._length)
        if self._ids is not None:
            self._ids = self._eager.extended(self._ids, tokens, order)
        if not (is_at_switch or self._delays_capture) and self._try(self._make_room):
            self._reorder(order)
            order = None
            self._try(functools.partial(self._run, "step" if sample else "forward", work))
        if self._workspace and self._transfers:
            self.logits = self._workspace.logits[: self._eager.rows]
        else:
            self._eager.step(tokens, order, sample, self._ids)
            self.logits = self._eager.logits
        self._length += 1
        self._is_ahead = False
        if is_at_switch:
            self._ids = None
            self._try(self._check_new_cache)

    def speculate(self, draft: Callable[[], Any], verify: Callable[[Any], Any]) -> bool:
        def work(workspace: Workspace) -> None:
            ids = draft()
            logits = workspace.forward(ids.clamp(0, workspace.logits.shape[1] - 1))
            if self._plan.captures_verify:
                workspace.lengths += verify(logits)
            else:
                workspace.keep_draft_logits(logits)

        self._prepare_first_step()
        run = functools.partial(self._run, "speculate", work)
        if has_run := self._try(self._make_room) and self._try(run):
            self._length += self.drafts + 1
            if self._workspace and not self._plan.captures_verify:
                self._workspace.lengths += verify(self._workspace.draft_logits)
        return has_run

    def set_confirmed_length(self, count: int) -> None:
        self._length = self._prompt_length + count + self._is_ahead * (self.drafts + 1)
        self._is_ahead = False

    def finish(self, steps: int) -> None:
        if self._transfers and self._eager.cache_is_visible:
            end = self._prompt_length + steps - 1
            if not self._can_keep_beside_copy(end):
                self._workspace = None  # Its cache is then freed bit by bit, as it is copied.
            self._restore_cache(end)
        # Asking CUDA what is free would slow a call of one token, which holds nothing new.
        may_hold_more = self._has_stepped or self._sampler.nbytes > self._sampler_bytes_before
        self._pool.put_sampler(
            self._sampler, self._call.model, may_hold_more and not self._workspace
        )
        if self._workspace:
            self._pool.put_workspace(self._version, self._workspace)
        self._workspace, self._weights = None, []  # A traceback may keep this runner alive.

    def _prepare_first_step(self) -> None:
        """Gets a workspace from the pool, or leaves the call to the eager runner."""
        if self._has_stepped:
            return
        self._has_stepped = True
        if self._can_capture:
            self._report("the call ended before a capture would have paid.")
        may_not_pay = self._plan.min_steps < _STEPS_TO_PAY and not self.drafts
        if may_not_pay and self._pool.settings.max_memory == 0 and not self._eager.longrope_switch:
            # No graph is ever used again, so even the checks can wait. They cannot under longrope,
            # where they must see the cache before the model replaces it.
            self._delays_capture = True
        elif self._try_to_get_workspace():
            self._delays_capture = may_not_pay and self._version.is_seldom_reused(self._key)
        if self._workspace is None or self._delays_capture:
            self._eager_context.enter_context(self._eager.decoding())

    def _try_to_get_workspace(self) -> bool:
        try:
            self._get_workspace()
        except CannotReplay as refusal:
            self._on_fallback(refusal)
        return self._workspace is not None

    def _get_workspace(self) -> None:
        pool, call, eager, plan = self._pool, self._call, self._eager, self._plan
        version = check_replayable(pool, call.model, self._device)
        eligibility.check_call(call, eager.cache)
        eligibility.check_filled_cache(call, eager.cache)
        if eager.cache_is_given and plan.user_code:
            eligibility.check_cache_is_unreachable(eager.cache, plan.user_code)
        experts = version.experts_module if self._can_capture else None
        key = graph_key(call, eager, self.rows, plan.drafts, experts)
        self._workspace = pool.get_workspace(version, call.model, key, self._sampler, self.logits)
        self._version, self._key, self._workspace_is_new = version, key, not self._workspace.buckets
        self._weights = version.snapshot.storages()
        cache = split_cache(eager.cache)[0]
        taken, self._length = self._length, cache_length(cache)
        self._prompt_length = self._length - taken
        self._max_length = self._prompt_length + call.criteria.max_new_tokens + plan.drafts
        self._shows_states = eager.cache_is_visible and bool(states_of(cache))
        self._switch = eager.longrope_switch
        if self._length <= self._switch < self._max_length:
            self._ids = eager.ids

    def _end_delay_if_it_pays(self) -> None:
        taken = self._length - self._prompt_length
        if taken >= _EAGER_STEPS and self._call.criteria.max_new_tokens - taken >= _STEPS_TO_PAY:
            self._delays_capture = False
            self._eager_context.close()
            if not (self._workspace or self._try_to_get_workspace()):
                self._eager_context.enter_context(self._eager.decoding())

    def _is_at_switch(self) -> bool:
        return self._ids is not None and self._ids.shape[1] == self._switch

    def _check_new_cache(self, workspace: Workspace) -> None:
        cache = split_cache(self._eager.cache)[0]
        is_alike = layer_specs(cache, self.drafts) == self._key.self_attention
        if not (is_alike and cache_length(cache) == self._length):
            raise CannotReplay(f"the model has changed its cache after {self._switch} tokens")

    def _model_has_changed(self) -> bool:
        return bool(self._plan.user_code) and not (
            self._version.snapshot.matches(self._call.model)
            and torch_settings(self._device) == self._key.torch_settings
        )

    def _make_room(self, workspace: Workspace) -> None:
        """Moves the keys and values into a cache that has room for the next step."""
        if not self._is_ahead and self._model_has_changed():  # `can_run_ahead` has checked already.
            raise CannotReplay(*_MODEL_CHANGED)
        needed = self._length + self.drafts + 1
        if needed > self._version.max_length:
            raise CannotReplay(*_TABLE_GROWS)
        if not self._transfers:
            self._load_prompt(workspace, needed)
        elif needed > workspace.bucket.cache.capacity:
            # A later call can also start in the larger cache, unless that is much too large.
            old = workspace.bucket.cache.nbytes
            keep = old <= 2 * memory.SPARE_BYTES or needed - self._prompt_length > _SHORT_CALL
            keep &= 2 * workspace.nbytes < self._pool.budget(self._device, workspace.nbytes)
            workspace.grow(needed, self._max_length, keep)
            self._require_memory([workspace.bucket.cache], freed=0 if keep else old)
            self._transfers[0].move_into(workspace.bucket.cache)

    def _load_prompt(self, workspace: Workspace, needed: int) -> None:
        eager, key = self._eager, self._key
        spare = memory.SPARE_BYTES // position_bytes(key.self_attention, key.rows)
        certain = min(self._prompt_length + self._plan.min_steps - needed, memory.GROWTH_STEP)
        room = max(min(needed + max(min(HEADROOM, spare) - 1, certain), self._max_length), needed)
        transfers = [CacheTransfer(each, eager.cache_is_given) for each in split_cache(eager.cache)]
        lengths = [each.length for each in transfers]
        caches = workspace.start(eager.next_inputs(), eager.rows, lengths, room, self._max_length)
        # The states are held twice until the first step has run.
        states = 0 if workspace.states.tensors else workspace.states.nbytes
        self._require_memory(caches, freed=sum(each.nbytes for each in transfers) - states)
        self._transfers = transfers
        for transfer, cache in zip(transfers, caches, strict=True):
            transfer.move_into(cache)

    def _require_memory(self, caches: list[FixedCache], freed: int) -> None:
        """Raises unless the caches fit while `freed` bytes go, with room to move and to step."""
        if new := [each for each in caches if not each.tensors]:
            needed = sum(each.nbytes for each in new) - freed
            needed += 2 * new[0].buffer_bytes + 4 * self.logits.nbytes
            if needed > memory.free_bytes(self._device):
                release_all(self._device)
                if needed > memory.free_bytes(self._device):
                    raise CannotReplay(*NO_MEMORY)

    def _reorder(self, order: BeamOrder | None) -> None:
        """Runs outside the graph, so that it can copy just the positions where beams differ."""
        if self._workspace and order and self._length > self._prompt_length + order.common_prefix:
            differing = self._prompt_length + order.common_prefix, self._length
            self._transfers[0].drop_backup()
            self._workspace.bucket.cache.reorder(order.parents, *differing)

    def _run(self, name: str, work: Callable[[Workspace], None], workspace: Workspace) -> None:
        """Runs `work` directly the first time, to warm it up, and from a graph after that."""
        known, self._last_graph_name = workspace.bucket.graphs, name
        if self._can_capture and name in known and known[name] is None:
            known[name] = self._capture(functools.partial(work, workspace), workspace)
            if known[name]:
                self._version.note_success(self._key)
        if replay := known.get(name):
            replay()
            if self._can_capture:
                self._report(None)
        else:
            self._transfers[0].back_up_states()
            work(workspace)
            known[name] = None
        self._transfers[0].drop_backup()

    def _capture(self, work: Callable[[], None], workspace: Workspace) -> Callable[[], None] | None:
        try:
            # During a capture, torch does not free its cached blocks to make room.
            with contextlib.suppress(torch.OutOfMemoryError):
                return self._pool.capture(workspace, work)
            release_all(self._device)
            torch.cuda.empty_cache()
            return self._pool.capture(workspace, work)
        except torch.OutOfMemoryError:
            why = NO_MEMORY
        except RuntimeError as error:
            why = f"its capture failed ({_first_line(error)})", _WILL_RETRY
            self._version.note_failure(self._key, why)
        self._can_capture = False
        self._on_fallback(CannotReplay(*why))
        return None

    def _try(self, work: Callable[[Workspace], None]) -> bool:
        """Returns whether `work` ran. If it did not, the eager runner is ready to take the step."""
        if self._workspace is None:
            return False
        try:
            work(self._workspace)
            return True
        except Exception as error:
            why = error.args
            if isinstance(error, torch.OutOfMemoryError):
                why = NO_MEMORY
            elif not isinstance(error, CannotReplay):
                why = f"a step over the graph's cache failed ({_first_line(error)})", _WILL_RETRY
            lengths = self._workspace.lengths.tolist() if self._transfers else [self._length]
            # transformers' cache has no place for uneven rows, and cannot take a step back.
            if len({*lengths}) > 1 or (self._is_ahead and self._eager.cache_is_visible):
                raise torch.OutOfMemoryError(why[0]) if why == NO_MEMORY else error from None
        self._fall_back(why, lengths[0])  # The traceback, which held the workspace, is gone by now.
        return False

    def _fall_back(self, why: tuple[str, str], length: int) -> None:
        self._workspace, self._weights, self._delays_capture = None, [], False
        if why == NO_MEMORY:
            release_all(self._device)
            torch.cuda.empty_cache()
        elif why not in (_MODEL_CHANGED, _TABLE_GROWS):
            self._version.note_failure(self._key, why)
        self._return_cache(length)
        self._eager_context.enter_context(self._eager.decoding())
        self._on_fallback(CannotReplay(*why))

    def _return_cache(self, length: int) -> None:
        """Lets the eager runner take the next step."""
        if self._transfers:
            self._eager.skip(length - self._transfers[0].length)
            self._restore_cache(length)

    def _restore_cache(self, end: int) -> None:
        (self_attention, *cross_attention), self._transfers = self._transfers, []
        self_attention.restore(end, self._device)
        for each in cross_attention:
            each.restore(each.length, self._device)

    def _can_keep_beside_copy(self, end: int) -> bool:
        """Says whether to keep the workspace although the caller gets a copy of its cache."""
        assert self._workspace is not None
        used = end * position_bytes(self._key.self_attention, self._eager.rows)
        is_oversized = self._workspace.bucket.cache.nbytes > used * 17 / 16 + 2 * memory.SPARE_BYTES
        if is_oversized and self._workspace_is_new and end - self._prompt_length < _SHORT_CALL:
            return False
        free, budget = memory.free_bytes(self._device), self._pool.budget(self._device, 0)
        return self._workspace.nbytes <= min(free / 2, budget)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
