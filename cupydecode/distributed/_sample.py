"""`sample` over shards: from short lists where they suffice, and otherwise from whole rows."""

from __future__ import annotations

from typing import Any

import torch

from .. import _shards
from .._arguments.results import DTYPES
from .._runtime import View, untraced, view
from .._sample.batch import Batch
from .._sample.fill import fill, is_greedy, read_draw, refuse_repeats
from .._sample.results import Report, Sample, read_report, result_arrays
from ._group import Shard, checking


@untraced
def sample(
    shard: Any,
    *,
    group: Any = None,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    seed: Any = None,
    step: Any = 0,
    bitmask: Any = None,
    vocab_size: int | None = None,
    logprobs: str | None = None,
    top_logprobs: int = 0,
    invalid_token: int = -1,
    out: Sample | None = None,
) -> Sample:
    """What `cupydecode.sample` gives for the whole rows, on every rank.

    Parameters
    ----------
    shard : float [..., V / ranks], or a DTensor that is sharded on its last axis
    group : torch.distributed.ProcessGroup, optional

    The others are as in `cupydecode.sample`, and must be the same on every rank. Ids, `bitmask`
    and `vocab_size` are of the whole vocabulary.
    """
    with checking("sample", shard, group) as (own, facts):
        logits = own.logits
        arguments = read_draw(logits, bitmask, (temperature, top_k, top_p, min_p), seed, step)
        report = read_report(logprobs, top_logprobs, invalid_token)
        results = result_arrays(arguments, report, out)
        whole = logits.restrided((*logits.shape[:-1], own.columns), logits.strides)  # never read
        batch = Batch(arguments | {"logits": whole}, vocab_size)
        refuse_repeats(arguments)
        listed = 0 if logprobs else _shards.listed_top_k(batch)
        agree = bool(listed) and seed is None and not is_greedy(arguments)
        facts |= {
            "vocab_size": batch.vocab_size,
            "logprobs": logprobs,
            "top_logprobs": report[1],
            "top_k (1 if greedy, and 0 if whole rows are exchanged)": listed,
            "whether seed is None": agree,
            "the fields of out": [name for name, array in results.items() if array],
        }

    if listed:
        records = _shards.summarise_for_draw(logits, own.rank, batch, agree)
        if agree:
            records.bytes_of("seed").view(torch.int64).fill_(arguments["seed"] - 2**63)
        _shards.draw(batch, own.gather(records), results, report[-1])
    else:
        _sample_own_rows(own, batch, arguments, report, results)
    return out or Sample(*[array and array.array for array in results.values()])


def _sample_own_rows(
    own: Shard, batch: Batch, arguments: dict[str, Any], report: Report, results: dict[str, Any]
) -> None:
    """One rank draws each row, so the ranks need no common seed."""
    shape = batch.shape or (1,)
    rows, first = own.own_rows(own.logits.array.reshape(*shape, own.logits.shape[-1]))
    mine = {
        name: _cut(value, first, len(rows), int(name == "bitmask"))
        for name, value in arguments.items()
        if name != "logits"
    }
    wanted = {name: array for name, array in results.items() if array}
    fields = {name: (DTYPES[name], each.shape[len(batch.shape) :]) for name, each in wanted.items()}
    records = _shards.Records.empty(own.logits.place, (own.share(shape[0]), *shape[1:]), fields)
    arrays = dict.fromkeys(results) | records.at(slice(len(rows))).views()
    first_stream = first * sum(batch.streams().strides[:1]) % 2**32
    fill({"logits": view(rows, "logits")} | mine | arrays, batch.vocab_size, report, first_stream)

    gathered = own.gather(records)
    for name, array in wanted.items():
        values = gathered.bytes_of(name).flatten(0, 1)[: shape[0]].view(getattr(torch, array.dtype))
        target = torch.as_tensor(array.array)
        target.copy_(values.reshape(target.shape))


def _cut(value: Any, first: int, count: int, own_axes: int) -> Any:
    """An argument for some of the rows."""
    if not isinstance(value, View) or len(value.shape) == own_axes or value.shape[0] == 1:
        return value
    return view(value.array[first : first + count], value.name)
