"""`sample` over shards: from short lists where they suffice, and otherwise from whole rows."""

from typing import Any

import torch

from .._arguments.results import DTYPES, Arrays, result_arrays
from .._arguments.rows import Rows
from .._runtime import View, untraced, view
from .._sample.draw import draw, is_greedy, refuse_repeated_draws
from .._sample.results import Outputs, Sample, read_outputs
from .._shards.draw import draw_from_lists, list_best_tokens, tokens_to_list
from .._shards.row_buffer import RowBuffer
from ..reference.filters import Filters
from ..reference.noise import new_seed
from ._group import Shard, checked_together


@untraced
def sample(
    shard: Any,
    *,
    group: Any = None,
    seed: Any = None,
    step: Any = 0,
    bitmask: Any = None,
    vocab_size: int | None = None,
    logprobs: str | bool | None = None,
    top_logprobs: int = 0,
    invalid_token: int = -1,
    out: Sample | None = None,
    **filters: Any,
) -> Sample:
    """What `cupydecode.sample` gives for the whole rows, on every rank.

    The arguments after `group` are those of `cupydecode.sample`, and must be the same on every
    rank. Ids, `bitmask` and `vocab_size` refer to the whole vocabulary.

    Parameters
    ----------
    shard : float [..., V / ranks], or a DTensor that is sharded on its last axis
    group : torch.distributed.ProcessGroup, optional
    **filters
        `temperature`, `top_k` and the other filters.
    """
    with checked_together("sample", shard, group) as (own, facts):
        parameters = {name: filters.pop(name, Rows.TABLE[name].default) for name in Filters._fields}
        if filters:
            raise TypeError(f"sample() got an unexpected keyword argument {next(iter(filters))!r}")
        parameters |= {"seed": new_seed() if seed is None else seed, "step": step}
        size = own.vocabulary(vocab_size)
        rows = Rows(own.logits, parameters, bitmask, size, own.rank, own.ranks)
        rows.aligned()  # A bad shape must be found before the ranks exchange anything.
        outputs = read_outputs(logprobs, top_logprobs, invalid_token)
        arrays = result_arrays(Sample, rows, outputs.shapes(rows.shape), out)
        refuse_repeated_draws(rows)
        listed = 0 if outputs.logprobs else tokens_to_list(rows)
        shares_seed = bool(listed) and seed is None and not is_greedy(rows)
        facts |= {
            "vocab_size": size,
            "logprobs": outputs.logprobs,
            "top_logprobs": outputs.top_logprobs,
            "top_k (1 if greedy, and 0 if whole rows are exchanged)": listed,
            "whether seed is None": shares_seed,
            "the fields of out": list(arrays),
        }

    if listed:
        lists = list_best_tokens(rows, shares_seed)
        if shares_seed:
            lists.bytes_of("seed").view(torch.int64).fill_(rows.numbers["seed"] - 2**63)
        draw_from_lists(rows, own.gather(lists), arrays, outputs.invalid_token)
    else:
        _draw_own_rows(own, rows, outputs, arrays)
    return out or Sample(**arrays)


def _draw_own_rows(own: Shard, rows: Rows, outputs: Outputs, arrays: Arrays) -> None:
    """Each rank draws some whole rows, so the ranks need no common seed."""
    shape = rows.shape or (1,)
    whole, first = own.own_rows(own.logits.array.reshape(*shape, own.logits.shape[-1]))
    fields = {
        name: (DTYPES[name], tuple(each.shape[len(rows.shape) :])) for name, each in arrays.items()
    }
    results = RowBuffer.empty(own.logits.place, (own.rows_per_rank(shape[0]), *shape[1:]), fields)
    if len(whole):
        mine = _some_rows(rows, view(whole if rows.shape else whole[0], "logits"), first)
        targets = results.at(slice(len(whole)) if rows.shape else 0).views()
        mine.first_stream = first * sum(rows.streams().strides[:1]) % 2**32
        draw(mine, outputs, targets)

    gathered = own.gather(results)
    for name, each in arrays.items():
        array = view(each, name)
        values = gathered.bytes_of(name).flatten(0, 1)[: shape[0]].view(getattr(torch, array.dtype))
        target = torch.as_tensor(array.array)
        target.copy_(values.reshape(target.shape))


def _some_rows(rows: Rows, logits: View, first: int) -> Rows:
    """The rows from `first` on, for which `logits` holds the whole vocabulary."""

    def cut(array: View) -> Any:
        is_shared = len(array.shape) == (array.name == "bitmask") or array.shape[0] == 1
        return array.array if is_shared else array.array[first : first + logits.shape[0]]

    arguments = rows.numbers | {name: cut(array) for name, array in rows.arrays.items()}
    return Rows(logits, arguments, arguments.pop("bitmask", None), rows.vocab_size)
