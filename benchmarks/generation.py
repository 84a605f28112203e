"""Times whole calls of transformers' generate, plain and after cupydecode.hf.enable.

Weights are random and in bfloat16. Each model is saved, and then loaded as users load theirs.
"""

import argparse
import copy
import functools
import random
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers as tf

from cupydecode import hf
from cupydecode.hf._replay.cache import FixedCache
from cupydecode.hf._replay.snapshot import DISPATCHER

from .rollouts import rollouts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def llama(width: int, inner: int, layers: int, **more: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    return tf.LlamaConfig(**sizes, max_position_embeddings=131072, **more)


def whisper_small() -> Any:
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    return tf.WhisperConfig(**sizes, d_model=768)


SHAPES: dict[str, Callable[[], Any]] = {
    "Llama 3.2 1B": lambda: llama(2048, 8192, 16, tie_word_embeddings=True),
    "GPT-2": tf.GPT2Config,
    "T5 small": tf.T5Config,
    "Whisper small": whisper_small,
    "Llama 3.1 8B": lambda: llama(4096, 14336, 32),
}
BATCHES = [(1, 1), (32, 1), (1, 4), (8, 4)]  # Each pair counts prompts, and beams a prompt.
PROMPT_LENGTH = 128
LONG_PROMPTS = [(32, 4096), (1, 32768)]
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


def build(shape: str) -> Any:
    config = SHAPES[shape]()
    config.update(IDS | {"decoder_start_token_id": 1})
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    if config.model_type == "whisper":
        auto = tf.AutoModelForSpeechSeq2Seq
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config = tf.GenerationConfig(**IDS, decoder_start_token_id=1)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return auto.from_pretrained(folder, device_map=DEVICE)


def prompts(model: Any, rows: int, length: int) -> dict[str, Any]:
    if model.config.model_type == "whisper":
        return {"input_features": torch.randn(rows, 80, 3000, device=DEVICE, dtype=model.dtype)}
    ids = torch.randint(3, model.config.vocab_size, (rows, length), device=DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def seconds(call: Callable[[], Any], repeats: int) -> float:
    def now() -> float:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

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
        model = build(shape)
        for rows, beams in BATCHES:
            inputs = prompts(model, rows, PROMPT_LENGTH)
            job = Job(model, run, **inputs, num_beams=beams)
            cells, whole = compared(job, rows * run.new_tokens)
            if DEVICE == "cuda":
                cells.append(f"{whole / model_alone(job, inputs, beams, run.new_tokens - 1):.2f}")
                cells.append(f"{reordering(job) / whole:.1%}" if beams > 1 else "")
            yield [shape, f"{rows} x {beams}", *cells]


def options(run: argparse.Namespace) -> Iterator[list[str]]:
    shape = next(iter(SHAPES))
    yield [f"{shape}, one prompt", *COMPARED]
    model = build(shape)
    inputs = prompts(model, 1, PROMPT_LENGTH)
    for name, more in OPTIONS.items():
        yield [name, *compared(Job(model, run, **inputs, **more), run.new_tokens)[0]]


def loops(run: argparse.Namespace) -> Iterator[list[str]]:
    shape = next(iter(SHAPES))
    yield [f"{shape}, one prompt", "Tokens a second", "Speed-up"]
    model = build(shape)
    inputs = prompts(model, 1, PROMPT_LENGTH)
    job, static = (
        Job(model, run, **inputs),
        Job(model, run, **inputs, cache_implementation="static"),
    )
    plain = job.plain()
    for name, measure in {
        "`generate`": lambda: plain,
        "`enable(graph=False)`": lambda: job.enabled(graph=False)[1],
        "`enable()`": lambda: job.enabled()[1],
        "`enable(compile=True)`": lambda: job.enabled(compile=True)[1],
        '`generate(cache_implementation="static")`, compiled': lambda: static.plain(None),
    }.items():
        taken = measure()
        yield [name, f"{run.new_tokens / taken:,.0f}", f"{plain / taken:.1f}"]


def long(run: argparse.Namespace) -> Iterator[list[str]]:
    shape = list(SHAPES)[-1]
    yield [shape, *COMPARED]
    model = build(shape)
    for rows, length in LONG_PROMPTS:
        job = Job(model, run, **prompts(model, rows, length))
        yield [f"{rows} x {length:,} prompt tokens", *compared(job, rows * run.new_tokens)[0]]


def short(run: argparse.Namespace) -> Iterator[list[str]]:
    """Times random calls whose answers end after a few tokens, where fixed costs count the most."""
    shape = next(iter(SHAPES))
    yield [f"{shape}, time over plain `generate`'s", "Median", "Worst", "Worst call"]
    model, rng, calls = build(shape), random.Random(0), {}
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


TABLES = {table.__name__: table for table in (shapes, options, loops, long, short, rollouts)}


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
