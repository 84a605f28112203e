"""Times whole calls of transformers' generate, plain and after cupydecode.hf.enable.

Weights are random and in bfloat16. Each model is saved, and then loaded as users load theirs.
"""

import argparse
import copy
import functools
import random
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers as tf

from cupydecode import hf
from cupydecode.hf._replay.cache import FixedCache
from cupydecode.hf._replay.snapshot import DISPATCHER

from .models import DEVICE, FAMILIES, SHAPES, build, now, prompts
from .rollouts import rollouts

BATCHES = [(1, 1), (32, 1), (1, 4), (8, 4)]  # Each pair counts prompts, and beams a prompt.
PROMPT_LENGTH = 128
LONG_PROMPTS = [(32, 4096), (1, 32768)]
CHANGING_CALLS = 40
SHORT_ROWS = (1, 4, 32, 256)
# Each setting has the arguments of `enable`, and whether the model gets a hook.
SHORT_SETTINGS: dict[str, tuple[dict[str, Any], bool]] = {
    "by default": ({}, False),
    "`max_memory=0`": ({"max_memory": 0}, False),
    "a model that cannot replay": ({}, True),
}


class Streamer:
    def put(self, ids: Any) -> None:
        ids.tolist()

    def end(self) -> None:
        pass


SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
LOOKUP = {"prompt_lookup_num_tokens": 4}
OPTIONS: dict[str, dict[str, Any]] = {
    "sampling with a penalty": SAMPLING | {"repetition_penalty": 1.2},
    "a streamer": {"streamer": Streamer()},
    "a processor of your own": {"logits_processor": [lambda ids, scores: scores * 2]},
    "`output_scores`": {"output_scores": True, "return_dict_in_generate": True},
    "lookup, every draft right": LOOKUP | {"sequence_bias": [[[5], 1e3]]},
    "lookup, every draft wrong": LOOKUP | {"no_repeat_ngram_size": 2},
}


def seconds(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = now()
        call()
        times.append(now() - start)
    return statistics.median(times)


class Job:
    """Makes one call of generate, in which no row ends early."""

    def __init__(self, model: Any, run: argparse.Namespace, **options: Any) -> None:
        self.model, self.options, self._run = model, options, run

    def __call__(self, count: int | None = None) -> None:
        count = count or self._run.new_tokens
        self.model.generate(**self.options, min_new_tokens=count, max_new_tokens=count)

    def plain(self, warm_up: int | None = 4) -> float:
        hf.disable(self.model)
        self(warm_up)
        return seconds(self, self._run.plain_repeats)

    def enabled(self, **how: bool) -> tuple[float, float]:
        """Times a first call, which has compiled kernels but no graph, and a later one."""
        hf.enable(self.model, **how)
        self(4)
        hf.enable(self.model, **how)  # This drops the graphs.
        return seconds(self, 1), seconds(self, self._run.repeats)


def model_alone(job: Job, inputs: dict[str, Any], beams: int, steps: int) -> float:
    """Times the prefill, and `steps` replays of the job's forward pass and no more."""
    model, workspace = job.model, vars(job.model)[DISPATCHER].pool.idle[-1]
    ids = torch.ones((workspace.key.rows, 1), dtype=torch.int64, device=DEVICE)

    def prefill() -> None:
        if model.config.is_encoder_decoder:
            encoded = model.get_encoder()(**inputs)[0].repeat_interleave(beams, 0)
            model(encoder_outputs=(encoded,), decoder_input_ids=ids)
        else:
            model(inputs["input_ids"].repeat_interleave(beams, 0), logits_to_keep=1)

    workspace.lengths -= 1  # The call may have filled the cache, and a step needs one position.
    replay = workspace.recorder.capture(lambda: workspace.forward(ids))
    return seconds(prefill, 3) + seconds(lambda: [replay() for _ in range(steps)], 3)


def reordering(job: Job) -> float:
    """Returns the seconds that the GPU spends on reordering the beams' caches."""
    events, reorder = [], FixedCache.reorder

    def timed(*args: Any) -> None:
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        reorder(*args)
        events[-1][1].record()

    with mock.patch.object(FixedCache, "reorder", timed):
        seconds(job, 1)
    return sum(start.elapsed_time(end) for start, end in events) / 1e3


def compared(job: Job, tokens: int) -> tuple[list[str], float]:
    plain, (first, later) = job.plain(), job.enabled()
    rates = [f"{tokens / each:,.0f}" for each in (plain, later)]
    return [*rates, f"{plain / later:.1f}", f"{plain / first:.1f}"], later


COMPARED = ["`generate`", "Enabled", "Speed-up", "First call"]


def shapes(run: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Shape", "Prompts x beams", *COMPARED, "Over the model alone", "Reordering"]
    for shape in list(SHAPES)[:-1]:
        model = build(SHAPES[shape]())
        for rows, beams in BATCHES:
            inputs = prompts(model, rows, PROMPT_LENGTH)
            job = Job(model, run, **inputs, num_beams=beams)
            cells, whole = compared(job, rows * run.new_tokens)
            if DEVICE == "cuda":
                cells.append(f"{whole / model_alone(job, inputs, beams, run.new_tokens - 1):.2f}")
                cells.append(f"{reordering(job) / whole:.1%}" if beams > 1 else "")
            yield [shape, f"{rows} x {beams}", *cells]


def families(run: argparse.Namespace) -> Iterator[list[str]]:
    yield ["Shape, one prompt", *COMPARED]
    for shape, config in FAMILIES.items():
        model = build(config())
        job = Job(model, run, **prompts(model, 1, PROMPT_LENGTH))
        yield [shape, *compared(job, run.new_tokens)[0]]
        del model, job


def changing(run: argparse.Namespace) -> Iterator[list[str]]:
    """Times calls that each have other sizes, with cuDNN's attention on, as torch has it."""
    shape = next(iter(SHAPES))
    yield [f"{shape}, {CHANGING_CALLS} calls", "Captures", "Seconds"]
    model, was_on = build(SHAPES[shape]()), torch.backends.cuda.cudnn_sdp_enabled()
    rng, count = random.Random(0), min(run.new_tokens, 32)

    def calls(sizes: Callable[[], tuple[int, int]]) -> None:
        for _ in range(CHANGING_CALLS):
            Job(model, run, **prompts(model, *sizes()))(count)

    torch.backends.cuda.enable_cudnn_sdp(True)
    Job(hf.enable(model), run, **prompts(model, 1, PROMPT_LENGTH))(4)  # This compiles the kernels.
    for name, sizes in {
        "the same sizes": lambda: (8, PROMPT_LENGTH),
        "1 to 16 rows": lambda: (rng.randint(1, 16), PROMPT_LENGTH),
        "a new length each time": lambda: (8, PROMPT_LENGTH + rng.randrange(PROMPT_LENGTH)),
    }.items():
        hf.enable(model)
        taken = seconds(functools.partial(calls, sizes), 1)
        yield [name, str(hf.info(model).captures), f"{taken:.2f}"]
    torch.backends.cuda.enable_cudnn_sdp(was_on)


def options(run: argparse.Namespace) -> Iterator[list[str]]:
    shape = next(iter(SHAPES))
    yield [f"{shape}, one prompt", *COMPARED]
    model = build(SHAPES[shape]())
    inputs = prompts(model, 1, PROMPT_LENGTH)
    for name, more in OPTIONS.items():
        yield [name, *compared(Job(model, run, **inputs, **more), run.new_tokens)[0]]


def loops(run: argparse.Namespace) -> Iterator[list[str]]:
    shape = next(iter(SHAPES))
    yield [f"{shape}, one prompt", "Tokens a second", "Speed-up"]
    model = build(SHAPES[shape]())
    inputs = prompts(model, 1, PROMPT_LENGTH)
    job, static = (
        Job(model, run, **inputs),
        Job(model, run, **inputs, cache_implementation="static"),
    )
    plain = job.plain()
    for name, measure in {
        "`generate`": lambda: plain,
        "`enable(graph=False)`": lambda: job.enabled(graph=False)[1],
        "`enable(fuse=False)`": lambda: job.enabled(fuse=False)[1],
        "`enable()`": lambda: job.enabled()[1],
        "`enable(compile=True)`": lambda: job.enabled(compile=True)[1],
        '`generate(cache_implementation="static")`, compiled': lambda: static.plain(None),
    }.items():
        taken = measure()
        yield [name, f"{run.new_tokens / taken:,.0f}", f"{plain / taken:.1f}"]


def long(run: argparse.Namespace) -> Iterator[list[str]]:
    shape = list(SHAPES)[-1]
    yield [shape, *COMPARED]
    model = build(SHAPES[shape]())
    for rows, length in LONG_PROMPTS:
        job = Job(model, run, **prompts(model, rows, length))
        yield [f"{rows} x {length:,} prompt tokens", *compared(job, rows * run.new_tokens)[0]]


def short(run: argparse.Namespace) -> Iterator[list[str]]:
    """Times random calls whose answers end after a few tokens, where fixed costs count the most."""
    shape = next(iter(SHAPES))
    yield [f"{shape}, time over plain `generate`'s", "Median", "Worst", "Worst call"]
    model, rng, calls = build(SHAPES[shape]()), random.Random(0), {}
    for _ in range(run.short_calls):
        rows, length, count = map(rng.choice, (SHORT_ROWS, (8, PROMPT_LENGTH), (1, 2, 3, 5, 9)))
        ends = {"sequence_bias": [[[2], 1e3]], "min_new_tokens": count - 1, "max_new_tokens": 512}
        more = rng.choice([{}, SAMPLING, {"return_dict_in_generate": True}])
        calls[f"{rows} x {length} + {count}"] = prompts(model, rows, length) | ends | more

    def ratio(ours: Any, options: dict[str, Any]) -> float:
        """The two take turns, since the host's speed drifts. The first rounds warm them up."""
        pair = [functools.partial(each.generate, **options) for each in (model, ours)]
        rounds = [[seconds(call, 1) for call in pair] for _ in range(2 * run.repeats + 3)]
        return statistics.median(enabled / plain for plain, enabled in rounds[2:])

    ours = copy.deepcopy(model)
    for name, (how, is_hooked) in SHORT_SETTINGS.items():
        hook = is_hooked and ours.register_forward_hook(lambda *_: None)
        with warnings.catch_warnings(action="ignore" if hook else None):
            ratios = {call: ratio(hf.enable(ours, **how), calls[call]) for call in calls}
        if hook:
            hook.remove()
        worst = max(ratios, key=ratios.__getitem__)
        yield [name, f"{statistics.median(ratios.values()):.2f}", f"{ratios[worst]:.2f}", worst]


TABLES = {
    table.__name__: table
    for table in (shapes, families, changing, options, loops, long, short, rollouts)
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plain-repeats", type=int, default=1, help="they take most of the time")
    parser.add_argument("--short-calls", type=int, default=12, help="in the table of those")
    parser.add_argument("--cudnn", action="store_true", help="leave cuDNN's attention on")
    run = parser.parse_args()
    if run.new_tokens < 4 or min(run.repeats, run.plain_repeats, run.short_calls) < 1:
        parser.error("--new-tokens must be at least 4, and the other counts at least 1")

    # cuDNN's attention plans anew for each length of cache, which slows plain generate.
    torch.backends.cuda.enable_cudnn_sdp(run.cudnn)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(
        f"{machine}, torch {torch.__version__}, "
        f"transformers {tf.__version__}. Tokens a second over a whole call, with "
        f"{run.new_tokens} new ones; median of {run.repeats}, plain of {run.plain_repeats}."
    )
    for name in run.tables:
        rows = TABLES[name](run)
        header = next(rows)
        print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for cells in rows:
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
