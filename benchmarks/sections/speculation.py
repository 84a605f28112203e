"""`Decoder.verify` and `lookup`, compared with plain steps on as many rows and with vLLM."""

from __future__ import annotations

import dataclasses
import importlib.util
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from cupydecode import Decoder, SamplingParams

from ..checks import require
from ..floor import time_floor
from ..inputs import PROMPT_LENGTH, VOCAB, Source, zipf_ids
from ..measure import catch_errors, measure
from ..results import Cell, Outcome, Table
from ..timing import REPLAYS, Call, timed_spacer

DRAFTS = 4
BATCHES = (1, 8, 64, 256)
ROUNDS = 16
LOOKUP_LENGTH = 8192
FULL = SamplingParams(top_k=50, top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)
SETTINGS = {
    "greedy": SamplingParams(temperature=0),
    "temperature 0.8": SamplingParams(temperature=0.8),
    "top-k 50, top-p 0.9, penalties": FULL,
}


def table() -> Table:
    return Table(
        "Speculation",
        f"`verify` with {DRAFTS} drafts that are all accepted; the yardstick is `Decoder.step` on "
        f"{DRAFTS + 1} x B rows. Where each draft is accepted 70% of the time, it is one read of "
        f"those rows. `lookup` searches {LOOKUP_LENGTH:,} ids for matches of 2 to 8.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    vllm = None
    if peers and importlib.util.find_spec("vllm"):
        from ..peers import vllm_speculation as vllm
    for name, params in SETTINGS.items():
        for batch in BATCHES:
            case, others = _Case(params, batch), {}
            ours, steps = case.time_verify(1.0), case.time_steps()
            if vllm:
                verify = vllm.verifier(params, case.prompts, case.drafts[0], VOCAB)
                others = {"vLLM": {"": measure(lambda n, f=verify, c=case: f(c.logits(n)))}}
            target = (1.35 if batch <= 8 else 1.2) if params is FULL else None
            yield Cell(name, f"B={batch}", ours, steps, target, others)

    case = _Case(FULL, 1024)
    floor = time_floor([case.logits(0).flatten(0, 1)])
    name = "top-k 50, top-p 0.9, penalties, 70% accepted"
    yield Cell(name, "B=1024", case.time_verify(0.7), floor, 1)

    for batch in BATCHES:
        prompts, others = zipf_ids(batch, LOOKUP_LENGTH, VOCAB), {}
        decoder = Decoder(batch, vocab_size=VOCAB, max_length=LOOKUP_LENGTH + 1, like=prompts)
        decoder.start_many(range(batch), prompts)
        if vllm:
            draft = vllm.drafter(prompts, DRAFTS, 2, 8)
            others = {"vLLM": {"": measure(lambda n, draft=draft: draft())}}
        ours = measure(lambda n, decoder=decoder: decoder.lookup(DRAFTS))
        yield Cell("lookup", f"B={batch}", ours, peers=others)


class _Case:
    """Drafts match only at the step that they were made for, so each replay restarts the slots."""

    def __init__(self, params: SamplingParams, batch: int) -> None:
        self.params, self.batch = params, batch
        self.prompts = zipf_ids(batch, PROMPT_LENGTH, VOCAB)
        rows = batch * (DRAFTS + 1)
        pool = torch.cat(Source().logits(rows))
        pool = pool.repeat(-(-rows // len(pool)), 1)
        self._logits = pool[: len(pool) // rows * rows].view(-1, batch, DRAFTS + 1, VOCAB)
        self.drafts = self.prompts.new_zeros(ROUNDS, batch, DRAFTS)

    def logits(self, number: int) -> Tensor:
        return self._logits[number % len(self._logits)]

    @catch_errors
    def time_verify(self, accepted: float) -> Outcome:
        decoder, restart = self._decoder(self.prompts)
        wrong = torch.rand(self.drafts.shape, device=self.drafts.device) >= accepted
        for n, drafts in enumerate(self.drafts):
            for j in range(DRAFTS):
                decoder.draft(self.logits(n)[:, j], drafts[:, :j], out=drafts[:, j])
            drafts.add_(wrong[n]).remainder_(VOCAB)
            decoder.verify(self.logits(n), drafts)
        outcome = _time(lambda n: decoder.verify(self.logits(n), self.drafts[n]), restart)
        expected = (1 + (~wrong).cumprod(dim=2).sum(dim=2)).sum(dim=0)
        require(bool((decoder.state.lengths == expected).all()), "other drafts were accepted")
        return outcome

    @catch_errors
    def time_steps(self) -> Outcome:
        decoder, restart = self._decoder(self.prompts.repeat_interleave(DRAFTS + 1, dim=0))
        decoder.step(self.logits(0).flatten(0, 1))
        return _time(lambda n: decoder.step(self.logits(n).flatten(0, 1)), restart)

    def _decoder(self, prompts: Tensor) -> tuple[Decoder, Callable[[], None]]:
        slots, ids = range(len(prompts)), prompts.cpu().numpy()
        params = [dataclasses.replace(self.params, seed=slot) for slot in slots]
        options = {"vocab_size": VOCAB, "max_length": 1024, "max_drafts": DRAFTS}
        decoder = Decoder(len(slots), like=prompts, **options)
        decoder.start_many(slots, ids, params)
        return decoder, lambda: decoder.start_many(slots, ids, params)


def _time(call: Call, restart: Callable[[], None]) -> Outcome:
    """As `device_time`, with a restart before each replay."""
    spacer, spacer_micros = timed_spacer()
    spaced = _replayed(lambda n: (spacer(n), call(n)), restart)
    return Outcome(spaced - spacer_micros, back_to_back=_replayed(call, restart))


def _replayed(call: Call, restart: Callable[[], None]) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    graph.capture_begin()
    for number in range(ROUNDS):
        call(number)
    graph.capture_end()
    for _ in range(REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        restart()
        torch.cuda._sleep(500_000)  # The GPU spins for these cycles while the replay is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / ROUNDS)
    return statistics.median(times)
