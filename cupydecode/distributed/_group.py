"""A rank's shard, its group, and the two exchanges: of records, and of rows."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import tensor as dtensor

from .._checks import integer, logit_array
from .._runtime import View, untraced, view
from .._shards import Records

_even_groups: weakref.WeakSet[Any] = weakref.WeakSet()  # whose shards were seen to have one width


class Shard(NamedTuple):
    logits: View
    group: Any
    rank: int
    ranks: int
    columns: int  # of all shards together, but for any padding that was added here

    @staticmethod
    def read(shard: Any, group: Any) -> Shard:
        if not isinstance(shard, Tensor):
            raise TypeError(f"shard must be a torch tensor, got {type(shard).__name__}")
        if not shard.ndim:
            raise ValueError("shard must have shape [..., V / ranks], got []")
        columns = None
        if isinstance(shard, dtensor.DTensor):
            if group is not None:
                raise ValueError("a DTensor names its own group; leave out group=")
            columns, (shard, group) = shard.shape[-1], _local(shard)
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise ValueError("this process is not a member of group")
        logits, width = logit_array(shard), shard.shape[-1]
        if columns is None and ranks > 1:
            _compare_widths(shard, group or dist.group.WORLD, ranks)
        if not width:
            raise ValueError(f"shard must have shape [..., V / ranks], got {list(shard.shape)}")
        return Shard(logits, group, rank, ranks, columns or width * ranks)

    def vocabulary(self, vocab_size: Any) -> int:
        given = self.columns if vocab_size is None else vocab_size
        return integer(given, "vocab_size", 1, self.columns)

    def gather(self, records: Records) -> Records:
        """Every rank's, along a new first axis."""
        mine = records.buffer
        gathered = mine.new_empty((self.ranks, *mine.shape))
        dist.all_gather_into_tensor(gathered.view(-1), mine.view(-1), self.group)
        return Records(gathered, records.dtype)

    def share(self, rows: int) -> int:
        """How many rows a rank owns, until they run out."""
        return -(-rows // self.ranks)

    def own_rows(self, logits: Tensor) -> tuple[Tensor, int]:
        share, width = self.share(len(logits)), logits.shape[-1]
        starts = [min(rank * share, len(logits)) for rank in range(self.ranks + 1)]
        sent = [starts[rank + 1] - starts[rank] for rank in range(self.ranks)]
        own = (sent[self.rank], *logits.shape[1:-1])
        pieces = logits.new_empty((self.ranks, *own, width))
        received = [own[0]] * self.ranks
        dist.all_to_all_single(
            pieces.flatten(0, 1), logits.detach().contiguous(), received, sent, self.group
        )
        rows = pieces.movedim(0, -2).reshape(*own, self.ranks * width)
        return rows[..., : self.columns], starts[self.rank]


def _compare_widths(shard: Tensor, group: Any, ranks: int) -> None:
    """No rank can tell alone that it is the odd one. This waits, so a group does it only once."""
    if group is None or group in _even_groups:
        return
    mine = shard.new_full((1,), shard.shape[-1], dtype=torch.int64)
    gathered = mine.new_empty(ranks)
    dist.all_gather_into_tensor(gathered, mine, group)
    widths = view(gathered, "widths").values().tolist()
    if len(set(widths)) > 1:
        raise ValueError(
            f"shard must have one width on every rank, got {widths}; pad the last ones and cut "
            "the padding with vocab_size, or pass a DTensor"
        )
    _even_groups.add(group)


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
    own = Shard.read(shard, group)
    if len(own.logits.shape) < 2:
        raise ValueError(f"shard must have shape [B, ..., V / ranks], got {list(shard.shape)}")
    return own.own_rows(own.logits.array)
