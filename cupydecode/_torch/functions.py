"""The traceable forms of `sample`, `probabilities` and `score`, and the first two's custom ops."""

from typing import Any

import torch
from torch import Tensor

from .._arguments.checks import logit_array
from .._arguments.results import result_arrays
from .._arguments.rows import Rows
from .._runtime import view
from .._sample.draw import draw
from .._sample.probabilities import probabilities as eager_probabilities
from .._sample.replay_seed import replay_seed
from .._sample.results import Sample, read_outputs
from .._score.results import Score, result_shapes
from .._score.rows import ScoredRows
from ..reference.filters import Filters
from . import autograd
from .arguments import copy_fields_to_out, integers, mask, tensor_or_number

_FILTERS = Filters._fields
_PARAMETERS = (*_FILTERS, "seed", "step")


def sample(
    logits: Tensor,
    *,
    seed: Any = None,
    logprobs: Any = None,
    top_logprobs: int = 0,
    invalid_token: int = -1,
    out: Sample | None = None,
    **given: Any,
) -> Any:
    if seed is None:
        # torch's generator makes the seed follow `torch.manual_seed`, and keeps the compiler from
        # merging two calls. But it can repeat a number in a CUDA graph's replay, so the op adds a
        # number that differs in each replay.
        seed = _replay_seed_op(torch.randint(2**63 - 1, (), device=logits.device))
    if isinstance(logprobs, bool):
        logprobs = "raw" if logprobs else None
    rows = _op_arguments(_PARAMETERS, logits, seed=seed, **given)
    return copy_fields_to_out(
        Sample(*_sample_op(logprobs, top_logprobs, invalid_token, *rows)), out
    )


def probabilities(logits: Tensor, **given: Any) -> Any:
    return _probabilities_op(*_op_arguments(_FILTERS, logits, **given))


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
    out: Score | None = None,
) -> Any:
    autograd.needs_gradient(logits, temperature, out)  # It raises if no gradient could flow.
    tokens, bitmask = integers(tokens, logits), mask(bitmask, logits)
    temperatures, scalar = tensor_or_number(temperature, ScoredRows.TABLE["temperature"], logits)
    ids = None if tokens is None else tuple(tokens.shape)
    shapes = result_shapes(tuple(logits.shape[:-1]), ids, ranks, entropy, top_logprobs)
    arguments = logits, tokens, temperatures, bitmask, scalar, vocab_size
    return copy_fields_to_out(autograd.score(arguments, shapes), out)


def _schema(names: tuple[str, ...]) -> str:
    """An op takes each parameter as a tensor and a number, which is used if the tensor is None."""
    types = {int: "SymInt", float: "float"}
    pairs = [f"Tensor? {n}_rows, {types[Rows.TABLE[n].reader.kind]} {n}" for n in names]
    return ", ".join(["Tensor logits, Tensor? bitmask, SymInt? vocab_size", *pairs])


def _op_arguments(
    names: tuple[str, ...],
    logits: Tensor,
    bitmask: Any = None,
    vocab_size: Any = None,
    **given: Any,
) -> list[Any]:
    """The values for `_schema(names)`."""
    arguments = [logits.detach(), mask(bitmask, logits), vocab_size]
    for name in names:
        arguments += tensor_or_number(given.pop(name, None), Rows.TABLE[name], logits)
    if given:
        raise TypeError(f"got unexpected keyword arguments {list(given)}")
    return arguments


def _by_name(names: tuple[str, ...], pairs: tuple[Any, ...]) -> dict[str, Any]:
    named = zip(names, pairs[::2], pairs[1::2], strict=True)
    return {name: number if array is None else array for name, array, number in named}


def _sample(logprobs: Any, top: int, invalid_token: int, *arguments: Any) -> list[Tensor]:
    # torch records its graph anew for other numbers, so a constant seed and step are no mistake.
    logits, bitmask, vocab_size = arguments[:3]
    rows = Rows(logit_array(logits), _by_name(_PARAMETERS, arguments[3:]), bitmask, vocab_size)
    outputs = read_outputs(logprobs, top, invalid_token)
    draw(rows, outputs, arrays := result_arrays(Sample, rows, outputs.shapes(rows.shape)))
    return list(arrays.values())


def _fake_sample(logprobs: Any, top: int, _: int, logits: Tensor, *rest: Any) -> list[Tensor]:
    shapes = read_outputs(logprobs, top, 0).shapes(tuple(logits.shape[:-1]))
    return autograd.empty_results(logits, shapes)


def _probabilities(logits: Tensor, bitmask: Any, vocab_size: int | None, *pairs: Any) -> Any:
    filters = _by_name(_FILTERS, pairs)
    return eager_probabilities(logits, bitmask=bitmask, vocab_size=vocab_size, **filters)


_sample_op = torch.library.custom_op(
    "cupydecode::sample",
    _sample,
    mutates_args=(),
    schema=(
        f"(str? logprobs, int top_logprobs, SymInt invalid_token, {_schema(_PARAMETERS)})"
        " -> Tensor[]"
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
    "cupydecode::probabilities",
    _probabilities,
    mutates_args=(),
    schema=f"({_schema(_FILTERS)}) -> Tensor",
)
_probabilities_op.register_fake(
    lambda logits, *_: logits.new_empty(logits.shape, dtype=torch.float32)
)
