"""The generation loop: prefill, then sample a token and run the model on it until all rows end.

With a graph, the loop runs ahead: it queues the next step before it reads back what the last one
did, so that the GPU never waits for Python. Ended rows ignore the one step that this adds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import generation

from ._replay import cudnn
from ._replay.call import CACHE, GenerateCall
from ._replay.runner import EagerRunner, Runner
from ._rules import Rules
from ._strategies import BeamStrategy, LookupStrategy, SamplingStrategy, Strategy

# The key says whether there are beams, and whether there is an encoder.
_OUTPUT_CLASSES = {
    (False, False): generation.GenerateDecoderOnlyOutput,
    (False, True): generation.GenerateEncoderDecoderOutput,
    (True, False): generation.GenerateBeamDecoderOnlyOutput,
    (True, True): generation.GenerateBeamEncoderDecoderOutput,
}


def generate(
    call: GenerateCall,
    prefill: Callable[[GenerateCall], EagerRunner] = EagerRunner,
    choose_runner: Callable[[EagerRunner, Rules], Runner] = lambda eager, rules: eager,
    always_score_beams: bool = False,
) -> Any:
    """Returns what transformers' loop would. `choose_runner` says what runs after the prefill."""
    # Both of these wait for the GPU, so they come before any work is queued.
    prompts, seeds = call.ids.cpu().numpy(), call.draw_seeds()
    eager = prefill(call)
    rules = Rules(call, prompts, eager.logits)
    runner = choose_runner(eager, rules)
    if call.num_beams > 1:
        strategy: Strategy = BeamStrategy(call, rules, runner.allocate, runner.rows)
    else:
        kind = LookupStrategy if runner.drafts else SamplingStrategy
        strategy = kind(call, rules, runner.allocate, runner.rows, seeds, runner.drafts)
    outputs = _StepOutputs(call, eager)

    with runner.decoding(), cudnn.paused():
        _decode_tokens(call, rules, runner, strategy, outputs)
        while not _all_ranks_ended(call, True):  # The others need this rank's share of the weights.
            runner.step(torch.full_like(strategy.tokens, rules.input_pad_id), None, None)
    fields = strategy.results()
    runner.finish(strategy.steps)
    if call.streamer is not None:
        call.streamer.end()

    if not call.config.return_dict_in_generate:
        return fields["sequences"]
    if not (always_score_beams or call.wants("scores")):
        fields.pop("sequences_scores", None)
    output = _OUTPUT_CLASSES[call.num_beams > 1, bool(call.model.config.is_encoder_decoder)]
    return output(**fields, **outputs.fields(), **{CACHE: eager.cache})


def _decode_tokens(
    call: GenerateCall, rules: Rules, runner: Runner, strategy: Strategy, outputs: _StepOutputs
) -> None:
    def all_ended() -> bool:
        ended = strategy.update(readback.wait())
        if lookup:
            runner.set_confirmed_length(strategy.steps - 1)
        return ended

    readback, last_step, has_sampled = Readback(), rules.max_new_tokens - 1, False
    lookup = strategy if isinstance(strategy, LookupStrategy) else None
    _all_ranks_ended(call, False)
    for step in range(rules.max_new_tokens):
        if not has_sampled:
            scores = outputs.process(runner.logits, rules, strategy.ids)
            strategy.sample(scores, rules.bitmask(step))
        readback.start(strategy.progress(outputs.by_step.get("scores")))

        # The first token is read at once, so it waits for no capture, and an early end needs none.
        runs_ahead = 0 < step < last_step and readback.is_async and runner.can_run_ahead()
        if not runs_ahead and (all_ended() or step == last_step):
            return

        _all_ranks_ended(call, False)
        # Unless torch must see the next logits, the step samples too, inside the same graph.
        has_sampled = not (rules.needs_scores or outputs.keeps_any or step + 1 == rules.masked_step)
        tokens, order = strategy.next_inputs()
        if not (lookup and runner.speculate(lookup.draft, lookup.verify)):
            has_sampled &= not rules.grammar_tokens  # The host makes its masks during the step.
            runner.step(tokens, order, strategy.sample if has_sampled else None)

        if runs_ahead and all_ended():
            return


def _all_ranks_ended(call: GenerateCall, ended: bool) -> bool:
    """Under `synced_gpus`, joins the collective that plain ``generate`` has before each pass."""
    if not call.synced_gpus:
        return ended
    running = torch.tensor(0.0 if ended else 1.0, device=call.ids.device)
    torch.distributed.all_reduce(running)
    return not running.item()


class Readback:
    """Copies a few small arrays to the host, without waiting for work that is queued later."""

    def __init__(self) -> None:
        self._copies: list[Any] = []
        self._event: Any = None

    @property
    def is_async(self) -> bool:
        return self._event is not None

    def start(self, arrays: list[Any]) -> None:
        if not arrays[0].is_cuda:
            self._copies = [array.clone() for array in arrays]
            return
        if self._event is None:
            self._copies = [torch.empty_like(a, device="cpu", pin_memory=True) for a in arrays]
            self._event = torch.cuda.Event()
        for copy, array in zip(self._copies, arrays, strict=True):
            copy.copy_(array, non_blocking=True)
        self._event.record(torch.cuda.current_stream(arrays[0].device))

    def wait(self) -> list[Any]:
        if self._event is not None:
            self._event.synchronize()
        return [copy.numpy() for copy in self._copies]


class _StepOutputs:
    """Runs the processors that are left for torch, and keeps what the result has of each step."""

    def __init__(self, call: GenerateCall, eager: EagerRunner) -> None:
        self._call, self._eager = call, eager
        self._by_layer = [name for name in ("attentions", "hidden_states") if call.wants(name)]
        self._layer_fields = self._by_layer
        if call.model.config.is_encoder_decoder:
            self._layer_fields = [f"decoder_{name}" for name in self._by_layer]
            self._layer_fields += ["cross_attentions"] * call.wants("attentions")
        self._keeps_logits, self._keeps_scores = call.wants("logits"), call.wants("scores")
        self.keeps_any = bool(self._by_layer) or self._keeps_logits or self._keeps_scores
        self.by_step: dict[str, tuple[Any, ...]] = defaultdict(tuple)

    def process(self, logits: Any, rules: Rules, ids: Any) -> Any:
        """Returns the scores that the kernels sample from. `ids` are the sequences so far."""
        call = self._call
        for field in self._layer_fields:
            self.by_step[field] += (self._eager.by_layer.get(field),)
        if self._keeps_logits:
            self.by_step["logits"] += (logits.to(call.ids.device, torch.float32, copy=True),)
        if not rules.needs_scores:
            return logits
        scores = logits.to(call.ids.device, torch.float32, copy=True)
        scores = rules.in_torch(ids, scores.log_softmax(-1) if call.num_beams > 1 else scores)
        if self._keeps_scores:
            self.by_step["scores"] += (scores,)
        return scores.to(logits.device, torch.float32)

    def fields(self) -> dict[str, Any]:
        fields = dict(self.by_step)
        if self._call.model.config.is_encoder_decoder:
            encoded = self._call.model_kwargs["encoder_outputs"]
            fields |= {f"encoder_{name}": encoded.get(name) for name in self._by_layer}
        return fields
