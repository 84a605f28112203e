"""Step a model from graphs, over buffers that outlive the call.

The prompt goes through the eager runner and transformers' own cache, so every kind of prompt works
as in plain ``generate``. Its keys and values then move into a `FixedCache`.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._constants import MAX_LENGTH
from . import _graphs, _trust
from ._cache import Layout, read
from ._call import Call
from ._rules import Rules
from ._runner import Runner
from ._snapshot import Snapshot
from ._trust import Untrusted
from ._versions import CACHE
from ._workspace import Shape, Workspace, room_for

T = TypeVar("T")
MOST_CACHES = 32  # that a model keeps between calls, each with its graphs
MEMORY_SHARE = 1 / 8  # of the GPU's, that they may take
MOST_DRAFTS = 64
HEADROOM = 64  # positions past the prompt, so that a short answer never moves
_MOST_FAILURES = 2  # another thread's synchronize can spoil one capture


class Replays:
    """A model's idle workspaces. A call takes one out, so threads never share it."""

    def __init__(self, graph: bool, compile: bool) -> None:
        self.graph, self.compile = graph, compile
        self._lock = threading.Lock()
        self._idle: list[Workspace] = []  # the least recently used first
        self._snapshot: Snapshot | None = None
        self._model: Any = None  # the understudy
        self.failures: list[str] = []

    def captures(self, device: Any) -> bool:
        return self.graph and _graphs.available(device)

    def budget(self, device: Any) -> float:
        """Bytes. A cache is worth keeping only for its graphs."""
        return _memory(device) * MEMORY_SHARE if self.captures(device) else 0

    def runner(self, call: Call, eager: Runner, rules: Rules, warn: Callable[[str], None]) -> Any:
        device, drafts = eager.logits.device, _drafts(call, eager, rules)
        if not (self.captures(device) or drafts):
            self._idle.clear()  # the model may have left the GPU
            return eager
        model = self._understudy(call.model, device)
        inputs = _step_inputs(call, eager)
        shape = _shape(call, eager, rules, inputs, drafts)
        with self._lock:
            found = [each for each in self._idle if (each.model, each.shape) == (model, shape)]
            if found:
                self._idle.remove(found[-1])
        compile = self.compile and self.captures(device)
        space = found[-1] if found else Workspace(model, shape, eager.logits, compile)
        return StaticRunner(self, space, call, eager, inputs, warn)

    def give_back(self, space: Workspace) -> None:
        with self._lock:
            idle, budget = self._idle, self.budget(space.device)
            if space.model is self._model and space.stages and space.nbytes <= budget:
                idle.append(space)
            while sum(len(each.stages) for each in idle) > MOST_CACHES or (
                sum(each.nbytes for each in idle) > budget
            ):
                del idle[0]

    def _understudy(self, model: Any, device: Any) -> Any:
        with self._lock:
            if not (self._snapshot and self._snapshot.matches(model)):
                self._snapshot, self._model, self._idle, self.failures = None, None, [], []
                _trust.check(model, device)
                self._model, self._snapshot = _trust.understudy(model), Snapshot(model)
            if len(self.failures) >= _MOST_FAILURES:
                self._idle.clear()
                raise Untrusted(self.failures[0])
            return self._model


def _memory(device: Any) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


class StaticRunner:
    """As `Runner`. If the call is interrupted, its workspace is dropped."""

    def __init__(
        self,
        replays: Replays,
        space: Workspace,
        call: Call,
        eager: Runner,
        inputs: dict[str, Any],
        warn: Callable[[str], None],
    ) -> None:
        self._replays, self._space, self._warn = replays, space, warn
        self._width, self._inputs, self._eager = call.width, inputs, eager
        self.logits, self.cache, self.drafts = eager.logits, eager.cache, space.shape.drafts
        self._own = getattr(self.cache, "self_attention_cache", self.cache)
        # Positions in the cache: the prompt's, and at most how many there are now.
        self._start = self._length = self._own.get_seq_length()
        self._room = min(call.stops.max_new_tokens, HEADROOM) + self.drafts
        self._agreed = 0
        self._is_loaded = self._is_ahead = self._has_failed = False

    def keep(self, make: Callable[[int], T], length: int) -> T:
        if self._space.search is None:
            self._space.search = make(self._space.shape.max_length)
        return self._space.search  # type: ignore[no-any-return]

    def decoding(self) -> Any:
        return contextlib.nullcontext()

    def may_overrun(self) -> bool:
        self._is_ahead = bool(self._length < self._eager.positions)
        return self._is_ahead

    def advance(self, tokens: Any, parents: Any, then: Callable[[Any], None] | None) -> None:
        space = self._make_room()
        if parents is not None and self._length > (first := self._start + self._agreed):
            # Outside the graph, the host can name just the positions that differ between beams.
            space.stage.cache.reorder(parents, self._width, first, self._length)

        def step() -> None:
            (then or space.logits.copy_)(space.forward(tokens[:, None])[:, 0])
            space.move_on(1)

        self._run("step" if then else "forward", step)
        self.logits = space.logits

    def agree(self, count: int) -> None:
        self._agreed = count

    def speculate(self, draft: Callable[[], Any], verify: Callable[[Any, Any], Any]) -> None:
        """`draft` gives each row's last token and its drafts. `verify` says how many count."""
        space = self._make_room()

        def step() -> None:
            ids = draft()
            known = ids.clamp(0, space.logits.shape[1] - 1)
            space.move_on(verify(space.forward(known), ids))

        self._run("speculate", step)

    def has_taken(self, count: int) -> None:
        """The longest row had fed the model `count` new tokens, before any step that is ahead."""
        self._length = self._start + count + self._is_ahead * (self.drafts + 1)
        self._is_ahead = False

    def finish(self, steps: int) -> None:
        if self._is_loaded and self._eager.cache_is_seen:
            self._write_back(self._start + steps - 1)
        self._replays.give_back(self._space)

    def _write_back(self, end: int) -> None:
        """Brings transformers' cache up to date. One that will not be kept goes piece by piece."""
        space = self._space
        tensors = list(space.stage.cache.tensors)
        if space.nbytes > self._replays.budget(space.device):
            space.stages.clear()
            space.stage.cache.release()
        for index, layer in enumerate(_layers(self._own)):
            start = 0 if layer.keys is None else self._start
            keys, values = (read(tensors.pop(0), start, end) for _ in range(2))
            if layer.keys is None:
                layer.keys, layer.values = keys, values
            else:
                self._own.update(keys, values, index)

    def _make_room(self) -> Workspace:
        space = self._space
        if not self._is_loaded:
            own, cross = (self._take(each) for each in _halves(self.cache))
            space.load(self._inputs, own, cross, self._start, self._start + self._room)
            self._is_loaded = True
        elif (needed := self._length + self.drafts + 1) > space.stage.cache.capacity:
            is_small = space.nbytes < self._replays.budget(space.device) / 2
            space.grow(needed, keep=is_small and len(space.stages) < MOST_CACHES)
        return space

    def _take(self, cache: Any) -> list[Any]:
        """Its tensors. It lets go of those that nobody will miss, so as not to hold two copies."""
        tensors, eager = _tensors(cache), self._eager
        for layer in _layers(cache):
            comes_back = cache is self._own and not layer.is_sliding and not eager.cache_is_given
            if comes_back or not eager.cache_is_seen:
                layer.keys = layer.values = None
        return tensors

    def _run(self, name: str, step: Callable[[], None]) -> None:
        """The first step of its kind runs as it is, which warms it up. The second is captured."""
        graphs, device = self._space.stage.graphs, self._space.device
        if name not in graphs or self._has_failed or not self._replays.captures(device):
            step()
            graphs.setdefault(name, None)
        elif replay := graphs[name] or self._capture(step):
            graphs[name] = replay
            replay()
        else:
            step()
        self._length += self.drafts + 1

    def _capture(self, step: Callable[[], None]) -> Any:
        try:
            return _graphs.capture(step, self._space.device)
        except RuntimeError as error:
            failures, self._has_failed = self._replays.failures, True
            failures.append(f"its capture failed: {str(error).strip().splitlines()[0]}")
            self._warn(f"runs the model without a CUDA graph, because {failures[0]}")
            return None


def _drafts(call: Call, eager: Runner, rules: Rules) -> int:
    """Drafts never change the output, so a call that cannot use them goes without."""
    count = min(call.config.prompt_lookup_num_tokens or 0, MOST_DRAFTS)
    by_step = rules.needs_scores or call.wants("logits") or call.stops.others
    # An encoder-decoder takes positions from the cache, and a caller expects a rectangular one.
    in_step = call.model.config.is_encoder_decoder or eager.cache_is_seen
    if by_step or call.width > 1 or rules.masked_step > 0 or (in_step and len(call.ids) > 1):
        return 0
    return count


def _halves(cache: Any) -> tuple[Any, Any]:
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def _layers(cache: Any) -> list[Any]:
    return [] if cache is None else [layer for layer in cache.layers if layer.is_initialized]


def _tensors(cache: Any) -> list[Any]:
    return [tensor for layer in _layers(cache) for tensor in (layer.keys, layer.values)]


def _step_inputs(call: Call, eager: Runner) -> dict[str, Any]:
    """What the eager runner would pass next, less the tokens and the cache."""
    if call.synced_gpus:
        raise Untrusted("synced_gpus is on")
    for name in ("attentions", "hidden_states"):
        if getattr(call.config, f"output_{name}"):
            raise Untrusted(f"output_{name} is on")
    if not call.config.use_cache or eager.cache is None:
        raise Untrusted("use_cache is off")
    model_type = call.model.config.model_type
    for cache in filter(None, _halves(eager.cache)):
        kinds = {type(layer) for layer in getattr(cache, "layers", ())}
        is_usual = type(cache) is DynamicCache and kinds <= {
            DynamicLayer,
            DynamicSlidingWindowLayer,
        }
        if not is_usual or cache.offloading:
            raise Untrusted(f"the call asks for a {type(cache).__name__} of its own kind")
        if DynamicSlidingWindowLayer in kinds and model_type not in _trust.SLIDING_TYPES:
            raise Untrusted(f"its cache has a sliding window, which {model_type} does not mask")
    inputs = eager.inputs(torch.nn.functional.pad(call.ids, (0, 1)))
    dropped = (CACHE, "input_ids", "decoder_input_ids", "input_features")
    return {k: v for k, v in inputs.items() if v is not None and k not in dropped}


def _shape(call: Call, eager: Runner, rules: Rules, inputs: dict[str, Any], drafts: int) -> Shape:
    own, cross = _halves(eager.cache)
    length, config = own.get_seq_length(), call.model.config
    tensors = {"attention_mask", "position_ids"}
    if config.is_encoder_decoder:
        tensors = {"attention_mask", "decoder_attention_mask", "encoder_outputs"}
        tensors.add("decoder_position_ids")
    for name, value in inputs.items():
        if name not in tensors and not isinstance(value, (int, float, str)):
            raise Untrusted(f"each step takes {name}")
        if name.endswith(("mask", "ids")) and value.dim() != 2:
            raise Untrusted(f"{name} has {value.dim()} axes")
    if length + rules.max_new_tokens + drafts > eager.positions and not _is_rotary(config):
        drafts = 0  # they could pass the end of the table of positions

    def layouts(cache: Any) -> tuple[Layout, ...]:
        return tuple(
            # A ring also has room for drafts, and for the step that the host is ahead.
            Layout(
                tensor.shape[1],
                tensor.shape[3],
                tensor.dtype,
                window and room_for(window + drafts + 1, 16),
            )
            for layer in _layers(cache)
            for window in [getattr(layer, "sliding_window", 0)]
            for tensor in (layer.keys, layer.values)
        )

    encoded = _tensors(cross)[0].shape[2] if cross else 0
    device, total = eager.logits.device, rules.prompt_length + rules.max_new_tokens
    return Shape(
        rows=len(call.ids),
        width=call.width,
        drafts=drafts,
        pad_id=rules.fed_pad_id,
        max_length=min(max(1 << (total - 1).bit_length(), 2048), MAX_LENGTH),
        own=layouts(own),
        cross=layouts(cross),
        # Whisper cannot mask its encoder's output, whose length never changes.
        encoded=encoded if config.model_type == "whisper" else room_for(encoded, 64),
        constants=tuple((k, v) for k, v in inputs.items() if k not in tensors),
        positions=next((name for name in inputs if name.endswith("position_ids")), ""),
        modes=(
            _graphs.lane(device),
            eager.logits.dtype,
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            torch.backends.cuda.matmul.fp32_precision,
        ),
    )


def _is_rotary(config: Any) -> bool:
    return hasattr(config.get_text_config(decoder=True), "rope_parameters")
