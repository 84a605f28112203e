"""A rank's shard, its group, and the two exchanges: of row summaries, and of whole rows."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor

from .._arguments.checks import integer, logit_array
from .._runtime import View, untraced
from .._shards.row_buffer import RowBuffer
from ._compare import WIDTH, Facts, compare


class Shard(NamedTuple):
    logits: View
    group: Any
    rank: int
    ranks: int
    columns: int  # The width of all shards together, without any padding that was added here.

    def vocabulary(self, vocab_size: Any) -> int:
        given = self.columns if vocab_size is None else vocab_size
        return integer(given, "vocab_size", 1, self.columns)

    def gather(self, buffer: RowBuffer) -> RowBuffer:
        """Every rank's buffer, stacked along a new first axis."""
        mine = buffer.data
        gathered = mine.new_empty((self.ranks, *mine.shape))
        dist.all_gather_into_tensor(gathered.view(-1), mine.view(-1), self.group)
        return RowBuffer(gathered, buffer.dtype)

    def rows_per_rank(self, rows: int) -> int:
        """How many whole rows each rank takes. The last ranks may get fewer."""
        return -(-rows // self.ranks)

    def own_rows(self, logits: Tensor) -> tuple[Tensor, int]:
        most, width = self.rows_per_rank(len(logits)), logits.shape[-1]
        starts = [min(rank * most, len(logits)) for rank in range(self.ranks + 1)]
        sent = [starts[rank + 1] - starts[rank] for rank in range(self.ranks)]
        own = (sent[self.rank], *logits.shape[1:-1])
        pieces = logits.new_empty((self.ranks, *own, width))
        received = [own[0]] * self.ranks
        dist.all_to_all_single(
            pieces.flatten(0, 1), logits.detach().contiguous(), received, sent, self.group
        )
        rows = pieces.movedim(0, -2).reshape(*own, self.ranks * width)
        return rows[..., : self.columns], starts[self.rank]


@contextlib.contextmanager
def checked_together(call: str, shard: Any, group: Any) -> Iterator[tuple[Shard, Facts]]:
    """Surrounds a call's checks, so that either every rank goes on or every rank raises.

    It yields the shard and the facts that all ranks must agree on. The body adds to those whatever
    else decides which arrays the ranks exchange.
    """
    columns = None
    if isinstance(shard, dtensor.DTensor) and shard.ndim:
        if group is not None:
            raise ValueError("a DTensor names its own group; leave out group=")
        columns, (shard, group) = shard.shape[-1], _local(shard)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not a member of group")
    facts: Facts = {"the function": call}
    members, tensor = group or dist.group.WORLD, None
    try:
        if not isinstance(shard, Tensor):
            raise TypeError(f"shard must be a torch tensor, got {type(shard).__name__}")
        if shard.is_cuda and columns is None:  # A DTensor's shards are known to be equal.
            tensor = shard
        *rows, width = shard.shape or (0,)
        facts |= {WIDTH: width, "shard's leading axes": rows, "shard's dtype": str(shard.dtype)}
        if not width:
            raise ValueError(f"shard must have shape [..., V / ranks], got {list(shard.shape)}")
        yield Shard(logit_array(shard), group, rank, ranks, columns or width * ranks), facts
    except Exception as error:
        compare(members, facts, error, tensor)
        raise
    compare(members, facts, None, tensor)


def _local(shard: Any) -> tuple[Tensor, Any]:
    """A DTensor's own columns, padded to the first rank's width, and the group that splits them."""
    places = shard.placements
    split = dtensor.Shard(shard.ndim - 1), dtensor.Shard(-1)
    axes = [axis for axis, place in enumerate(places) if place in split]
    if len(axes) != 1 or any(place.is_partial() for place in places):
        raise ValueError(
            f"shard must be a DTensor that is sharded once on its last axis, got {list(places)}"
        )
    local, mesh = shard.to_local(), shard.device_mesh
    if short := -(-shard.shape[-1] // mesh.size(axes[0])) - local.shape[-1]:
        local = torch.nn.functional.pad(local, (0, short))
    return local, mesh.get_group(axes[0])


@untraced
def own_rows(shard: Any, *, group: Any = None) -> tuple[Any, int]:
    """Trade each rank's columns of every row for whole rows, in one all-to-all.

    Parameters
    ----------
    shard : float [B, ..., V / ranks], or a DTensor that is sharded on its last axis
    group : torch.distributed.ProcessGroup, optional

    Returns
    -------
    rows : float [n, ..., V]
        Each rank in turn takes ``ceil(B / ranks)`` rows, so the last ones may get fewer, or none.
    first : int
        The number of the first of them.
    """
    with checked_together("own_rows", shard, group) as (own, _):
        if len(own.logits.shape) < 2:
            raise ValueError(f"shard must have shape [B, ..., V / ranks], got {list(shard.shape)}")
    return own.own_rows(own.logits.array)
