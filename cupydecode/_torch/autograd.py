"""`score` and its gradient as torch custom ops, for autograd and torch.compile."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments.checks import logit_array
from .._arguments.results import DTYPES, Arrays, Shapes, result_arrays
from .._runtime import View, view
from .._score.forward import forward
from .._score.gradient import gradient
from .._score.results import Score, result_shapes
from .._score.rows import ScoredRows

_ROWS = "Tensor logits, Tensor? tokens, Tensor? temperatures, Tensor? bitmask, float temperature"
_DIFFERENTIABLE = ("logprobs", "entropy")


def needs_gradient(logits: Any, temperature: Any, out: Score | None) -> bool:
    """Whether autograd needs a gradient of this call."""
    if not torch.is_grad_enabled():
        return False
    if isinstance(temperature, Tensor) and temperature.requires_grad:
        raise ValueError(
            "no gradient flows to temperature; detach it, or divide the logits by it yourself"
        )
    recorded = getattr(logits, "requires_grad", False)
    if recorded and out is not None:
        raise ValueError("no gradient flows through out=; leave it out, or detach the logits")
    return recorded


def op_arguments(rows: ScoredRows) -> tuple[Any, ...]:
    """Checked rows as the first arguments of an op."""
    views = rows.logits, rows.tokens, *map(rows.arrays.get, ("temperatures", "bitmask"))
    return *[each and _tensor(each) for each in views], rows.numbers["temperature"], rows.vocab_size


def _tensor(array: View) -> Tensor:
    if isinstance(array.array, Tensor):
        return array.array
    if array.place.on_gpu:
        return torch.from_dlpack(array.array)
    return torch.from_numpy(np.array(array.array))


def score(arguments: tuple[Any, ...], shapes: Shapes) -> Score:
    top = shapes["top_tokens"][-1] if "top_tokens" in shapes else 0
    *arrays, _ = _score_op(*arguments, "ranks" in shapes, "entropy" in shapes, top)
    return Score(**dict(zip(shapes, arrays, strict=True)))


def _read(
    logits: Tensor, tokens: Any, temperatures: Any, bitmask: Any, *numbers: Any
) -> ScoredRows:
    temperature, vocab_size, *shard = numbers
    temperature = temperature if temperatures is None else temperatures
    return ScoredRows(logit_array(logits), tokens, temperature, bitmask, vocab_size, *shard)


def _shapes(logits: Tensor, tokens: Tensor | None, *arguments: Any) -> Shapes:
    ids = None if tokens is None else tuple(tokens.shape)
    return result_shapes(tuple(logits.shape[:-1]), ids, *arguments[-3:])


def _score(*arguments: Any) -> list[Tensor]:
    rows, shapes = _read(*arguments[:-3]), _shapes(*arguments)
    arrays = arrays_with_softmax(rows, shapes)
    forward(rows, arrays)
    return list(arrays.values())


def arrays_with_softmax(rows: ScoredRows, shapes: Shapes) -> Arrays:
    """New arrays for the results, and last the three numbers a row that the gradient needs."""
    return result_arrays(Score, rows, shapes | {"softmax": (*rows.shape, 3)})


def _fake_score(logits: Tensor, *arguments: Any) -> list[Tensor]:
    softmax = logits.new_empty((*logits.shape[:-1], 3), dtype=torch.float32)
    return [*empty_results(logits, _shapes(logits, *arguments)), softmax]


def empty_results(logits: Tensor, shapes: Shapes) -> list[Tensor]:
    return [logits.new_empty(s, dtype=getattr(torch, DTYPES[name])) for name, s in shapes.items()]


def _gradient(softmax: Tensor, weights: Any, entropy_weights: Any, *arguments: Any) -> Any:
    given = [None if each is None else view(each, "weights") for each in (weights, entropy_weights)]
    return gradient(_read(*arguments), view(softmax, "softmax"), *given)


def save_for_backward(
    ctx: Any, arguments: tuple[Any, ...], shapes: Shapes, output: list[Tensor]
) -> None:
    """`arguments` are the gradient op's, from `logits` on. `output` ends with the softmax."""
    ctx.save_for_backward(output[-1], *arguments[:4])
    ctx.numbers, ctx.names = arguments[4:], [*shapes, "softmax"]
    named = zip(ctx.names, output, strict=True)
    ctx.mark_non_differentiable(*[each for name, each in named if name not in _DIFFERENTIABLE])
    ctx.set_materialize_grads(False)


def logit_gradient(ctx: Any, weights: Any) -> Tensor:
    softmax, *arrays = ctx.saved_tensors
    named = dict(zip(ctx.names, weights, strict=True))
    return _gradient_op(softmax, *map(named.get, _DIFFERENTIABLE), *arrays, *ctx.numbers)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    save_for_backward(ctx, (*inputs[:-3], 0, 1), _shapes(*inputs), output)


_score_op = torch.library.custom_op(
    "cupydecode::score",
    _score,
    mutates_args=(),
    schema=f"({_ROWS}, SymInt? vocab_size, bool ranks, bool entropy, int top) -> Tensor[]",
)
_score_op.register_fake(_fake_score)
_score_op.register_autograd(
    lambda ctx, weights: (logit_gradient(ctx, weights), *[None] * 8), setup_context=_setup_context
)

_gradient_op = torch.library.custom_op(
    "cupydecode::score_gradient",
    _gradient,
    mutates_args=(),
    schema=(
        f"(Tensor softmax, Tensor? weights, Tensor? entropy_weights, {_ROWS}, SymInt? vocab_size, "
        "int shard, int shards) -> Tensor"
    ),
)
_gradient_op.register_fake(lambda *arguments: arguments[3].new_empty(arguments[3].shape))
