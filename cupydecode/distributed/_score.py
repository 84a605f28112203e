"""`score` over shards: the ranks exchange a summary of each row."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from .. import _shards
from .._runtime import untraced
from .._score.results import Arrays, Score, Shapes, result_arrays, result_shapes
from .._score.rows import Rows
from .._torch import autograd
from ._group import Shard, checking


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
    with no further exchange.

    Parameters
    ----------
    shard : float [..., V / ranks], or a DTensor that is sharded on its last axis
    group : torch.distributed.ProcessGroup, optional

    The others are as in `cupydecode.score`, and must be the same on every rank. Ids, `bitmask`
    and `vocab_size` are of the whole vocabulary.
    """
    with checking("score", shard, group) as (own, facts):
        size = own.vocabulary(vocab_size)
        rows = Rows.read(own.logits, tokens, temperature, bitmask, size, own.rank, own.ranks)
        ids = rows.tokens.shape if rows.tokens else None
        shapes = result_shapes(rows.shape, ids, ranks, entropy, top_logprobs)
        recorded = autograd.is_recorded(own.logits.array, temperature, out)
        arrays = {} if recorded else result_arrays(rows, shapes, out)
        facts |= {
            "vocab_size": size,
            "the shape of tokens": ids,
            "ranks": bool(ranks),
            "entropy": bool(entropy),
            "top_logprobs": int(top_logprobs),
        }
    if recorded:
        *results, _ = _Recorded.apply(own.logits.array, own, rows, shapes)
        return Score(**dict(zip(shapes, results, strict=True)))
    _fill(own, rows, arrays)
    return out or Score(*[array and array.array for array in arrays.values()])


def _fill(own: Shard, rows: Rows, arrays: Arrays) -> None:
    picked = _shards.merge(rows, own.gather(_shards.summarise(rows, arrays)), arrays)
    if picked and arrays["ranks"]:
        ahead = _shards.count_ahead(rows, picked)
        dist.all_reduce(ahead, group=own.group)
        ranks = torch.as_tensor(arrays["ranks"].array)
        ranks += ahead.reshape(ranks.shape)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, _: Any, own: Shard, rows: Rows, shapes: Shapes) -> tuple[Any, ...]:
        arrays = autograd.recorded_arrays(rows, shapes)
        _fill(own, rows, arrays)
        output = autograd.outputs(arrays, shapes)
        autograd.remember(ctx, (*autograd.tensors(rows), own.rank, own.ranks), shapes, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *weights: Any) -> tuple[Any, ...]:
        return autograd.logit_gradient(ctx, weights), None, None, None
