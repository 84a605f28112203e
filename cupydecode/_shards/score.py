"""Summarise a shard's rows, and merge the summaries of all shards into a Score."""

from typing import Any

import numpy as np

from .._arguments.results import Arrays, row_writer
from .._constants import SHORT_LIST
from .._runtime import Grid, Kernel, View, view
from .._score.forward import launch_forward, top_count
from .._score.rows import ScoredRows, present
from ..reference import scoring, shards
from .row_buffer import Fields, RowBuffer

_MERGE = Kernel("shards/merge.cu", "merge_scores")


def summary_fields(top: int) -> Fields:
    """The fields that every summary has, with lists of the shard's `top` best tokens."""
    lists = {"top_tokens": ("int32", (top,)), "top_logprobs": ("float32", (top,))}
    return {"status": ("int32", ()), "width": ("int32", ()), **lists}


def summarise(rows: ScoredRows, arrays: Arrays) -> RowBuffer:
    """What the other ranks need from this shard to fill `arrays`."""
    fields: Fields = {"softmax": ("float32", (3,)), "logprobs": ("float32", (rows.ids_per_row,))}
    fields |= summary_fields(top_count(arrays))
    if "entropy" in arrays:
        fields["entropy"] = "float32", ()
    summaries = RowBuffer.empty(rows.logits.place, rows.shape, fields)
    fill_summaries(rows, summaries.views())
    return summaries


def fill_summaries(rows: ScoredRows, fields: Arrays) -> None:
    if rows.logits.place.on_gpu:
        launch_forward(rows, fields, partial=True)
        return
    width, top, write = rows.logits.shape[-1], top_count(fields), row_writer(fields)
    for row, temperature, ids in rows.with_ids_on_host():
        found = shards.summarise(row.scores, rows.first, width, temperature, ids, top)
        write(row.at, found)


def summaries_struct(gathered: RowBuffer) -> tuple[Arrays, dict[str, int]]:
    """The arrays and the constants of a kernel's argument `ShardSummaries summaries`, by path."""
    first, whole = gathered.at(0).views(), view(gathered.data, "summaries")
    first.pop("seed", None)
    arrays = {"summaries.width": first.pop("width")}
    arrays |= {f"summaries.first.{name}": array for name, array in first.items()}
    return arrays, {
        "summaries.shard_stride": whole.strides[0],
        "summaries.count": whole.shape[0],
        "summaries.first.top_count": top_count(first),
    }


def merge(rows: ScoredRows, gathered: RowBuffer, arrays: Arrays) -> View | None:
    """Fills `arrays` from summaries `[shards, ...]`.

    If ranks are wanted, it returns the logit of each scored id, which `count_ahead` needs.
    """
    place, ranks, top = rows.logits.place, arrays.get("ranks"), top_count(arrays)
    token_logits = (
        None if ranks is None else place.new_array(tuple(ranks.shape), "float32", "token_logits")
    )
    if place.on_gpu:
        others, constants = summaries_struct(gathered)
        others |= arrays | present(token_logits=token_logits)
        rows.launch(
            _MERGE, others, constants | {"top_count": top}, lambda count: Grid(count, SHORT_LIST)
        )
        return token_logits
    summaries, write = np.moveaxis(gathered.numpy(), 0, -1), row_writer(arrays)
    for (at, *_), temperature, ids in rows.with_ids_on_host():
        found = shards.score_row(summaries[at], temperature, ids, top)
        write(at, found)
        if token_logits:
            scores = np.where(found.ranks, shards.picked(summaries[at], ids), np.nan)
            token_logits.numpy()[at] = scores.reshape(token_logits.shape[len(at) :])
    return token_logits


def count_ahead(rows: ScoredRows, token_logits: View) -> Any:
    """For each id, how many of this shard's tokens are better. Their sum gives the id's rank."""
    ahead = rows.logits.place.new_array(token_logits.shape, "int32", "ranks")
    if rows.logits.place.on_gpu:
        launch_forward(rows, {"ranks": ahead, "token_logits": token_logits}, partial=True)
        return ahead.array
    for row, _, ids in rows.with_ids_on_host():
        scores = np.ravel(token_logits.numpy()[row.at])
        ranked = ~np.isnan(scores)
        scores = np.where(ranked, scores, -np.inf)
        counts = ranked * scoring.count_ahead(row.scores, ids - rows.first, scores)
        ahead.numpy()[row.at] = counts.reshape(token_logits.shape[len(row.at) :])
    return ahead.array
