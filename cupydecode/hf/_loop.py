"""The generation loop.

With a graph, the host queues the next forward pass before it reads what the last step did, so that
the GPU never waits for Python. Ended requests ignore the one step that this adds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import generation

from ._replay.call import Call
from ._replay.runner import Runner
from ._replay.versions import CACHE
from ._rules import Rules
from ._strategies import Beams, Lookup, Sampling, Search

# By whether there are beams, and whether there is an encoder.
_OUTPUTS = {
    (False, False): generation.GenerateDecoderOnlyOutput,
    (False, True): generation.GenerateEncoderDecoderOutput,
    (True, False): generation.GenerateBeamDecoderOnlyOutput,
    (True, True): generation.GenerateBeamEncoderDecoderOutput,
}


def generate(
    call: Call,
    prefill: Callable[[Call], Runner] = Runner,
    faster: Callable[[Runner, Rules], Any] | None = None,
    always_score_beams: bool = False,
) -> Any:
    """`faster` may give another runner, which goes on from the eager one's pass over the prompt."""
    prompts, seeds = call.ids.cpu().numpy(), call.draw_seeds()  # before the GPU has work queued
    runner = prefill(call)
    rules = Rules(call, prompts, like=runner.logits)
    if faster:
        runner = faster(runner, rules)
    search: Search
    if call.width > 1:
        search = Beams(call, rules, runner)
    else:
        search = (Lookup if runner.drafts else Sampling)(call, rules, runner, seeds)
    records = _Records(call)

    with runner.decoding():
        _run(call, rules, runner, search, records)
        while not _all_ranks_ended(call, True):  # the others need this rank's share of the weights
            runner.advance(torch.full_like(search.tokens, rules.fed_pad_id), None, None)
    fields = search.results()
    runner.finish(search.steps)
    if call.streamer is not None:
        call.streamer.end()

    if not call.config.return_dict_in_generate:
        return fields["sequences"]
    if not (always_score_beams or call.wants("scores")):
        fields.pop("sequences_scores", None)
    output = _OUTPUTS[call.width > 1, bool(call.model.config.is_encoder_decoder)]
    return output(**fields, **records.fields(), **{CACHE: runner.cache})


def _run(call: Call, rules: Rules, runner: Runner, search: Search, records: _Records) -> None:
    news, picked = _News(), False
    _all_ranks_ended(call, False)
    for step in range(rules.max_new_tokens):
        if not picked:
            scores = records.scores(runner, rules, search)
            search.pick(scores, rules.bitmask(step))
        news.send(search.watch(records.steps.get("scores")))

        # The first token does not wait behind a capture, which an early end also saves.
        lags = 0 < step < rules.max_new_tokens - 1 and news.is_late and runner.may_overrun()
        if not lags and (search.ended(*news.receive()) or step == rules.max_new_tokens - 1):
            return
        _all_ranks_ended(call, False)
        picked = not (rules.needs_scores or records.any or step + 1 == rules.masked_step)
        search.advance(picked)
        if lags and search.ended(*news.receive()):
            return


def _all_ranks_ended(call: Call, ended: bool) -> bool:
    """Under `synced_gpus`, the collective that plain ``generate`` has before each forward pass."""
    if not call.synced_gpus:
        return ended
    running = torch.tensor(0.0 if ended else 1.0, device=call.ids.device)
    torch.distributed.all_reduce(running)
    return not running.item()


class _News:
    """Carries a few small arrays to the host, without waiting for work that is queued later."""

    def __init__(self) -> None:
        self._copies: list[Any] = []
        self._copied: Any = None

    @property
    def is_late(self) -> bool:
        return self._copied is not None

    def send(self, arrays: list[Any]) -> None:
        if not arrays[0].is_cuda:
            self._copies = [array.clone() for array in arrays]
            return
        if self._copied is None:
            self._copies = [torch.empty_like(a, device="cpu", pin_memory=True) for a in arrays]
            self._copied = torch.cuda.Event()
        for copy, array in zip(self._copies, arrays, strict=True):
            copy.copy_(array, non_blocking=True)
        self._copied.record(torch.cuda.current_stream(arrays[0].device))

    def receive(self) -> list[Any]:
        if self._copied is not None:
            self._copied.synchronize()
        return [copy.numpy() for copy in self._copies]


class _Records:
    """Runs the processors that are left for torch, and keeps what the result has of each step."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._layers = [name for name in ("attentions", "hidden_states") if call.wants(name)]
        self._logits, self._scores = call.wants("logits"), call.wants("scores")
        self.any = bool(self._layers) or self._logits or self._scores
        self.steps: dict[str, tuple[Any, ...]] = defaultdict(tuple)

    def scores(self, runner: Runner, rules: Rules, search: Search) -> Any:
        """What the kernels pick from."""
        logits, call = runner.logits, self._call
        for name in self._layers:
            for field in self._fields_of(name):
                self.steps[field] += (runner.layers.get(field),)
        if self._logits:
            self.steps["logits"] += (logits.to(call.ids.device, torch.float32, copy=True),)
        if not rules.needs_scores:
            return logits
        scores = logits.to(call.ids.device, torch.float32, copy=True)
        scores = rules.in_torch(search.ids, scores.log_softmax(-1) if call.width > 1 else scores)
        if self._scores:
            self.steps["scores"] += (scores,)
        return scores.to(logits.device, torch.float32)

    def fields(self) -> dict[str, Any]:
        fields = dict(self.steps)
        if self._call.model.config.is_encoder_decoder:
            encoded = self._call.model_kwargs["encoder_outputs"]
            fields |= {f"encoder_{name}": encoded.get(name) for name in self._layers}
        return fields

    def _fields_of(self, name: str) -> list[str]:
        if not self._call.model.config.is_encoder_decoder:
            return [name]
        return [f"decoder_{name}"] + ["cross_attentions"] * (name == "attentions")
