"""The twins of `sample`, `probabilities` and `score`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._arguments.checks import logit_array
from .._runtime import view
from .._sample.fill import distribution, fill, read_draw, replay_seed
from .._sample.results import FIELDS, Sample, read_report, result_arrays, result_shapes
from .._score import results
from . import autograd
from .arguments import delivered_fields, integers, mask, real, signed, whole

# Each parameter is a tensor or, if that is None, a number.
_BATCH = (
    "Tensor logits, Tensor? bitmask, SymInt? vocab_size, Tensor? temperatures, float temperature, "
    "Tensor? top_ks, SymInt top_k, Tensor? top_ps, float top_p, Tensor? min_ps, float min_p"
)


def sample(
    logits: Tensor,
    *,
    seed: Any = None,
    step: Any = 0,
    logprobs: str | None = None,
    top_logprobs: int = 0,
    invalid_token: int = -1,
    out: Sample | None = None,
    **batch: Any,
) -> Any:
    if seed is None:
        # torch's generator makes the seed follow `torch.manual_seed`, and keeps the compiler from
        # merging two calls. But it can give a replay an earlier number again, so replays count too.
        seed = _replay_seed_op(torch.randint(2**63 - 1, (), device=logits.device))
    noise = *whole(signed(seed), logits), *whole(step, logits)
    arrays = _sample_op(*_batch(logits, **batch), *noise, logprobs, top_logprobs, invalid_token)
    return delivered_fields(Sample(*arrays), out, FIELDS, ("status", "ranks"))


def probabilities(logits: Tensor, **batch: Any) -> Any:
    return _probabilities_op(*_batch(logits, **batch))


def score(
    logits: Tensor,
    tokens: Any = None,
    *,
    temperature: Any = 1.0,
    bitmask: Any = None,
    vocab_size: int | None = None,
    ranks: bool = False,
    entropy: bool = False,
    top_logprobs: int = 0,
    out: results.Score | None = None,
) -> Any:
    autograd.is_recorded(logits, temperature, out)
    tokens, bitmask = integers(tokens, logits), mask(bitmask, logits)
    temperatures, temperature = real(temperature, logits)
    ids = None if tokens is None else tuple(tokens.shape)
    shapes = results.result_shapes(tuple(logits.shape[:-1]), ids, ranks, entropy, top_logprobs)
    arguments = logits, tokens, temperatures, bitmask, temperature, vocab_size
    return delivered_fields(autograd.score(arguments, shapes), out, results.FIELDS, ("status",))


def _batch(
    logits: Tensor,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    bitmask: Any = None,
    vocab_size: int | None = None,
) -> tuple[Any, ...]:
    return (
        *(logits.detach(), mask(bitmask, logits), vocab_size),
        *(*real(temperature, logits), *whole(top_k, logits)),
        *(*real(top_p, logits), *real(min_p, logits)),
    )


def _given(pairs: tuple[Any, ...]) -> list[Any]:
    return [n if each is None else each for each, n in zip(pairs[::2], pairs[1::2], strict=True)]


def _sample(logits: Tensor, bitmask: Any, vocab_size: int | None, *rest: Any) -> list[Tensor]:
    # A graph is recorded anew for other numbers, so a constant seed and step are no mistake here.
    *filters, seed, step = _given(rest[:-3])
    arguments = read_draw(logit_array(logits), bitmask, filters, seed, step)
    report = read_report(*rest[-3:])
    arrays = result_arrays(arguments, report, None)
    fill(arguments | arrays, vocab_size, report)
    return [each.array for each in arrays.values() if each]


def _fake_sample(logits: Tensor, *rest: Any) -> list[Tensor]:
    logprobs, top, _ = read_report(rest[-3], rest[-2], 0)
    return autograd.empty_results(logits, result_shapes(tuple(logits.shape), logprobs, top))


def _probabilities(logits: Tensor, bitmask: Any, vocab_size: int | None, *pairs: Any) -> Any:
    return distribution(logit_array(logits), bitmask, _given(pairs), vocab_size)


_sample_op = torch.library.custom_op(
    "cupydecode::sample",
    _sample,
    mutates_args=(),
    schema=(
        f"({_BATCH}, Tensor? seeds, SymInt seed, Tensor? steps, SymInt step, str? logprobs, "
        "int top_logprobs, SymInt invalid_token) -> Tensor[]"
    ),
)
_sample_op.register_fake(_fake_sample)

_replay_seed_op = torch.library.custom_op(
    "cupydecode::replay_seed",
    lambda seed: replay_seed(view(seed, "seed")),
    mutates_args=(),
    schema="(Tensor seed) -> Tensor",
)
_replay_seed_op.register_fake(torch.empty_like)

_probabilities_op = torch.library.custom_op(
    "cupydecode::probabilities", _probabilities, mutates_args=(), schema=f"({_BATCH}) -> Tensor"
)
_probabilities_op.register_fake(
    lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32)
)
