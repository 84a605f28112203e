"""Fill the results of `sample` or `probabilities`: in one launch, or in NumPy."""

from __future__ import annotations

import secrets
from typing import Any

import numpy as np

from .._constants import LOGPROB_MODES
from .._runtime import Kernel, Launch, View, view
from .._runtime.scan import LOGIT_TYPES
from ..reference.noise import Noise
from ..reference.sampling import probabilities_row, sample_row
from .batch import Batch, parameter, read_batch
from .launch import launch, plan
from .results import FIELDS, Report

_SAMPLE = Kernel("sampling/sample.cu", "sample", LOGIT_TYPES)
_PROBABILITIES = Kernel("sampling/probabilities.cu", "probabilities", LOGIT_TYPES)
_REPLAY_SEED = Kernel("sampling/replay_seed.cu", "replay_seed")


def new_seed() -> int:
    return secrets.randbits(64)


def replay_seed(seed: View) -> Any:
    """A copy of an int64 seed, to which each replay of a CUDA graph adds a number of its own."""
    place = seed.place
    out = place.result((), "int64", "seed")
    if place.on_gpu:  # also outside a capture, so that a warm-up loads the kernel
        _REPLAY_SEED.launch(place, 1, 32, seed=seed, out=out, captured=place.capturing())
    else:
        out.numpy()[...] = seed.numpy()
    return out.array


def read_draw(logits: View, bitmask: Any, filters: Any, seed: Any, step: Any) -> dict[str, Any]:
    arguments = read_batch(logits, bitmask, filters)
    arguments["seed"] = new_seed() if seed is None else parameter(logits, seed, "seed")
    arguments["step"] = parameter(logits, step, "step")
    return arguments


def is_greedy(arguments: dict[str, Any]) -> bool:
    """Whether a scalar filter makes every row so."""
    return bool(arguments["temperature"] == 0 or arguments["top_p"] == 0 or arguments["top_k"] == 1)


def refuse_repeats(arguments: dict[str, Any]) -> None:
    """Raise if a graph would draw at random by numbers that it holds as constants."""
    if type(arguments["seed"]) is View or type(arguments["step"]) is View or is_greedy(arguments):
        return
    if arguments["logits"].place.capturing():
        raise RuntimeError(
            "seed and step are both host values, so every replay of this CUDA graph capture would "
            "repeat one draw; pass seed or step as a GPU array, and change it between replays"
        )


def fill(
    arguments: dict[str, Any], vocab_size: int | None, report: Report, first_stream: int = 0
) -> None:
    """`arguments` are those of `read_draw`, then the arrays to fill."""
    logprobs, top, invalid = report
    if arguments["logits"].place.on_gpu:
        launch(_SAMPLE, arguments, vocab_size, **_constants(report, first_stream))
        return
    batch = Batch(arguments, vocab_size)
    strides = batch.streams().strides
    seeds, steps = batch.values("seed"), batch.values("step")
    arrays = {name: arguments[name].numpy() for name in FIELDS if arguments[name]}
    for index, raw, scores, filters in batch.rows():
        stream = first_stream + sum(map(int.__mul__, index, strides))
        noise = Noise(seeds[index] % 2**64, steps[index], stream)
        row = sample_row(raw, scores, filters, noise, logprobs, top)
        blanks = top - len(row.top_tokens)
        values = (
            invalid if row.status else row.token,
            row.status,
            row.logprob,
            row.rank,
            [*row.top_tokens, *[-1] * blanks],
            [*row.top_logprobs, *[-np.inf] * blanks],
        )
        for name, value in zip(FIELDS, values, strict=True):
            if name in arrays:
                arrays[name][index] = value


def plan_sample(
    arguments: dict[str, Any], vocab_size: int | None, report: Report
) -> tuple[int, list[Launch]]:
    """What `fill` would queue."""
    return plan(_SAMPLE, arguments, vocab_size, _constants(report, 0))


def _constants(report: Report, first_stream: int) -> dict[str, int]:
    logprobs, top, invalid = report
    return {
        "mode": LOGPROB_MODES[logprobs],
        "top_count": top,
        "invalid_token": invalid,
        "first_stream": first_stream,
    }


def distribution(logits: View, bitmask: Any, filters: Any, vocab_size: int | None) -> Any:
    """The array that `probabilities` returns."""
    arguments = read_batch(logits, bitmask, filters)
    out = view(logits.place.empty(logits.shape, "float32"), "out")
    if logits.place.on_gpu:
        launch(_PROBABILITIES, arguments | {"out": out}, vocab_size, columns=logits.shape[-1])
    else:
        batch, rows = Batch(arguments, vocab_size), out.numpy()
        rows[..., batch.vocab_size :] = 0
        for index, _, scores, row_filters in batch.rows():
            rows[index][: batch.vocab_size] = probabilities_row(scores, row_filters)
    return out.array
