"""`score` over shards: the ranks exchange a summary of each row."""

from typing import Any

import torch
import torch.distributed as dist

from .._arguments.results import Arrays, Shapes, result_arrays
from .._runtime import untraced, view
from .._score.results import Score, result_shapes
from .._score.rows import ScoredRows
from .._shards.score import count_ahead, merge, summarise
from .._torch import autograd
from ._group import Shard, checked_together


@untraced
def score(
    shard: Any,
    tokens: Any = None,
    *,
    group: Any = None,
    temperature: Any = 1.0,
    bitmask: Any = None,
    vocab_size: int | None = None,
    ranks: bool = False,
    entropy: bool = False,
    top_logprobs: int = 0,
    out: Score | None = None,
) -> Score:
    """What `cupydecode.score` gives for the whole rows, on every rank.

    If every rank takes the same loss from the result, each gets its own columns of the gradient,
    with no further exchange. The other arguments are those of `cupydecode.score`, and must be the
    same on every rank. Ids, `bitmask` and `vocab_size` refer to the whole vocabulary.

    Parameters
    ----------
    shard : float [..., V / ranks], or a DTensor that is sharded on its last axis
    group : torch.distributed.ProcessGroup, optional
    """
    with checked_together("score", shard, group) as (own, facts):
        size = own.vocabulary(vocab_size)
        rows = ScoredRows(own.logits, tokens, temperature, bitmask, size, own.rank, own.ranks)
        rows.aligned()  # A bad shape must be found before the ranks exchange anything.
        ids = rows.tokens.shape if rows.tokens else None
        shapes = result_shapes(rows.shape, ids, ranks, entropy, top_logprobs)
        with_gradient = autograd.needs_gradient(own.logits.array, temperature, out)
        arrays = {} if with_gradient else result_arrays(Score, rows, shapes, out)
        facts |= {
            "vocab_size": size,
            "the shape of tokens": ids,
            "ranks": bool(ranks),
            "entropy": bool(entropy),
            "top_logprobs": int(top_logprobs),
        }
    if with_gradient:
        *results, _ = _ScoreWithGradient.apply(own.logits.array, own, rows, shapes)
        return Score(**dict(zip(shapes, results, strict=True)))
    _fill(own, rows, arrays)
    return out or Score(**arrays)


def _fill(own: Shard, rows: ScoredRows, arrays: Arrays) -> None:
    token_logits = merge(rows, own.gather(summarise(rows, arrays)), arrays)
    if token_logits:
        ahead = count_ahead(rows, token_logits)
        dist.all_reduce(ahead, group=own.group)
        ranks = torch.as_tensor(view(arrays["ranks"], "ranks").array)
        ranks += ahead.reshape(ranks.shape)


class _ScoreWithGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, _: Any, own: Shard, rows: ScoredRows, shapes: Shapes) -> tuple[Any, ...]:
        arrays = autograd.arrays_with_softmax(rows, shapes)
        _fill(own, rows, arrays)
        output = list(arrays.values())
        autograd.save_for_backward(
            ctx, (*autograd.op_arguments(rows), own.rank, own.ranks), shapes, output
        )
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *weights: Any) -> tuple[Any, ...]:
        return autograd.logit_gradient(ctx, weights), None, None, None
