"""Times one step of an enabled generate, beside the time that reading its memory would take.

A step's time is the median gap between the tokens that a streamer gets.
"""

import argparse
import gc
import itertools
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers as tf

from .models import DEVICE, FAMILIES, LAYER_SHAPES, SHAPES, build, now, prompts

CONFIGS = SHAPES | FAMILIES | LAYER_SHAPES
# Each pair counts the rows, and the prompt's tokens.
CASES = {
    "Llama 3.2 1B": [(1, 128), (32, 128)],
    "Qwen3 0.6B": [(1, 128)],
    "Llama 3.1 8B": [(1, 512), (1, 16384), (32, 2048)],
    "Gemma 2 2B": [(1, 128)],
    "Phi-3 mini": [(1, 128)],
    "Whisper small": [(32, 1)],
    "Qwen3.5 0.8B": [(1, 128)],
    "Qwen3 30B-A3B": [(1, 128)],
}
NO_BASELINE = "Qwen3.5 0.8B", "Qwen3 30B-A3B"  # An older checkout may have no graph for these.
NEW_TOKENS, PLAIN_TOKENS = 48, 16
EXAMPLE = Path(__file__).parents[1] / "examples" / "llama.py"


class Clock:
    """A streamer that notes when each token comes."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def step_micros(model: Any, rows: int, length: int, count: int = 0) -> float:
    counts = dict.fromkeys(("min_new_tokens", "max_new_tokens"), count or NEW_TOKENS)
    clock = Clock()
    # Whisper's own generate takes no streamer.
    tf.GenerationMixin.generate(model, **prompts(model, rows, length), **counts, streamer=clock)
    return statistics.median(b - a for a, b in itertools.pairwise(clock.times[5:])) * 1e6


def enabled_micros(model: Any, rows: int, length: int, **how: bool) -> float:
    from cupydecode import hf  # This may be the baseline's.

    micros = step_micros(hf.enable(model, **how), rows, length)
    hf.disable(model)
    return micros


def bytes_per_second() -> float:
    """Times a kernel that reads 2 GiB and writes as much."""
    source, target = torch.randn(2, 2**29 if DEVICE == "cuda" else 2**16, device=DEVICE)
    times = []
    for _ in range(3):
        start = now()
        for _ in range(10):
            torch.neg(source, out=target)
        times.append(now() - start)
    return 20 * source.nbytes / min(times)


def step_bytes(model: Any, rows: int, length: int) -> int:
    """Counts the weights that a step reads, and the cache as it is in the middle of the answer."""
    config, total = model.config, model.get_output_embeddings().weight.nbytes
    for module in model.get_decoder().modules():
        size = sum(each.nbytes for each in module.parameters(recurse=False))
        if "has_gate" in vars(module):
            size *= min(rows * config.num_experts_per_tok / len(module.down_proj), 1)
        total += 0 if isinstance(module, torch.nn.Embedding) else size
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    cache = tf.GenerationMixin.generate(model, **prompts(model, 1, 8), **options).past_key_values
    if config.is_encoder_decoder:
        # The encoder's keys and values are cached, so their projections are not read.
        total -= sum(p.nbytes for n, p in model.named_parameters() if _makes_cross_keys(n))
        total += rows * sum(2 * each.keys.nbytes for each in cache.cross_attention_cache.layers)
        cache = cache.self_attention_cache
    for layer in cache.layers:
        if (keys := getattr(layer, "keys", None)) is not None:
            live = min(length + NEW_TOKENS // 2, getattr(layer, "sliding_window", None) or 2**30)
            total += rows * live * 2 * keys[:, :, 0].nbytes
    return int(total)


def _makes_cross_keys(name: str) -> bool:
    return "encoder_attn.k_proj" in name or "encoder_attn.v_proj" in name


def each_case(names: list[str]) -> Iterator[tuple[str, Any, int, int]]:
    for name in names:
        model = build(CONFIGS[name]())
        for rows, length in CASES[name]:
            yield f"{name}, {rows} x {length:,}", model, rows, length
        del model
        gc.collect()


def example_micros() -> tuple[float, float]:
    """Times the step of examples/llama.py, and that of an enabled model with the same weights."""
    import cupy
    import ml_dtypes

    from cupydecode import SamplingParams

    example, model = runpy.run_path(str(EXAMPLE)), build(CONFIGS["SmolLM2 135M"]())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        llama = example["Llama"](Path(folder), 2048, cupy, ml_dtypes.bfloat16)
    generator, params = example["Generator"](llama), SamplingParams(temperature=0)
    tokens = generator.stream(list(range(128)), params)
    next(tokens)
    start = now()
    count = len(list(itertools.islice(tokens, 2 * NEW_TOKENS)))
    return (now() - start) / count * 1e6, enabled_micros(model, 1, 128)


def time_baseline(folder: str, names: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", __spec__.name, "--only-time", folder, "--shapes", *names]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(printed.splitlines()[-1])


def report(names: list[str], baseline: dict[str, float]) -> None:
    rate = bytes_per_second()
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    print(f"{machine}, {rate / 1e9:,.0f} GB/s, transformers {tf.__version__}. Microseconds.\n")
    print("| Shape, rows x prompt | `generate` | Baseline | `fuse=False` | Enabled | Limit |")
    print(f"{'|---' * 6}|")
    for name, *case in each_case(names):
        times = [
            step_micros(*case, PLAIN_TOKENS),
            baseline.get(name),
            enabled_micros(*case, fuse=False),
        ]
        times += [enabled_micros(*case), step_bytes(*case) / rate * 1e6]
        cells = [f"{each:,.0f}" if each else "" for each in times]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        del case
    if DEVICE == "cuda":
        example, enabled = example_micros()
        print(f"\nSmolLM2 135M: {example:,.0f} in examples/llama.py, and {enabled:,.0f} enabled.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--baseline", metavar="DIR", help="another checkout, to time first")
    parser.add_argument("--only-time", metavar="DIR", help=argparse.SUPPRESS)
    run = parser.parse_args()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each of plain generate's steps.
    if run.only_time:
        sys.path.insert(0, run.only_time)
        print(json.dumps({name: enabled_micros(*case) for name, *case in each_case(run.shapes)}))
    else:
        older = [name for name in run.shapes if name not in NO_BASELINE]
        report(run.shapes, time_baseline(run.baseline, older) if run.baseline and older else {})


if __name__ == "__main__":
    main()
