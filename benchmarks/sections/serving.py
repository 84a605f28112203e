"""The CPU time that it takes to start requests and to read their tokens."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cupydecode

from ..checks import require
from ..inputs import PROMPT_LENGTH, VOCAB, Source, zipf_ids
from ..measure import catch_errors, measure
from ..results import Cell, Outcome, Table
from ..timing import BURSTS, host_time

SLOTS = 256


def table() -> Table:
    return Table(
        "Serving",
        f"Host time with {SLOTS} slots. Each request has an array of {PROMPT_LENGTH} ids and its "
        "own filters, penalty and seed. At each `poll`, every slot has one new token. The "
        "yardstick is issuing `torch.argmax`.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    import cupy

    logits = Source(dtype=torch.float16).logits(SLOTS)[0]
    prompts = list(zipf_ids(SLOTS, PROMPT_LENGTH, VOCAB).cpu().numpy())
    for library, convert in {"CuPy": cupy.from_dlpack, "torch": torch.as_tensor}.items():
        argmax = measure(lambda n, few=logits[:8]: torch.argmax(few, 1), clock=host_time)
        for name, ours, target in _calls(convert(logits), prompts):
            yield Cell(name, library, ours, argmax, target)


def _calls(logits: Any, prompts: list[Any]) -> Iterator[tuple[str, Outcome, float | None]]:
    options = {"vocab_size": VOCAB, "max_length": 4096, "like": logits}
    decoder, params = cupydecode.Decoder(SLOTS, **options), _params()
    many = _median_time(lambda: decoder.start_many(range(SLOTS), prompts, params), count=SLOTS)
    yield "start_many, for each request", many, 2
    yield "start", measure(lambda n: decoder.start(n, prompts[n], params[n]), clock=host_time), 6
    yield "poll", _poll(decoder, logits), 30

    pieces = [b" %x" % token for token in range(VOCAB)]
    decoder = cupydecode.Decoder(SLOTS, token_bytes=pieces, **options)
    decoder.start_many(range(SLOTS), prompts, _params(stop_strings=["\n\n", "USER:"]))
    yield "poll, with text and stop strings", _poll(decoder, logits), None


def _params(**fields: Any) -> list[cupydecode.SamplingParams]:
    return [
        cupydecode.SamplingParams(
            temperature=0.5 + n / 512, top_p=0.9, repetition_penalty=1.1, seed=n, **fields
        )
        for n in range(SLOTS)
    ]


def _poll(decoder: cupydecode.Decoder, logits: Any) -> Outcome:
    decoder.step(logits)
    decoder.poll()
    return _median_time(
        lambda: require(len(decoder.poll()) == SLOTS, "a slot had no update"),
        lambda: decoder.step(logits),
    )


@catch_errors
def _median_time(
    call: Callable[[], Any], before: Callable[[], Any] = lambda: None, count: int = 1
) -> Outcome:
    """The median host time of `call`, divided by `count`. `before` runs untimed ahead of each."""
    times = []
    for _ in range(BURSTS):
        before()
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return Outcome(statistics.median(times) / count * 1e6)
