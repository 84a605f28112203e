"""Summarise a shard's rows, and merge the summaries of all shards into a Score."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._constants import SHORT_LIST
from .._runtime import Grid, Kernel, View, view
from .._score import forward
from .._score.results import Arrays
from .._score.rows import Rows
from ..reference import scoring, shards
from .records import Fields, Records

_MERGE = Kernel("shards/merge.cu", "merge_scores")


def summary_fields(top: int) -> Fields:
    """Those that every summary has."""
    lists = {"top_tokens": ("int32", (top,)), "top_logprobs": ("float32", (top,))}
    return {"status": ("int32", ()), "width": ("int32", ()), **lists}


def summarise(rows: Rows, arrays: Arrays) -> Records:
    """What the other ranks need from this shard to fill `arrays`."""
    fields: Fields = {"softmax": ("float32", (3,)), "logprobs": ("float32", (rows.count,))}
    fields |= summary_fields(forward.top_count(arrays))
    if arrays["entropy"]:
        fields["entropy"] = "float32", ()
    records = Records.empty(rows.logits.place, rows.shape, fields)
    fill_summaries(rows, records.views())
    return records


def fill_summaries(rows: Rows, fields: Arrays) -> None:
    if rows.logits.place.on_gpu:
        forward.launch(rows, fields, partial=True)
        return
    width, top = rows.logits.shape[-1], forward.top_count(fields)
    for row in rows.on_host():
        found = shards.summarise(row.scores, rows.first, width, row.temperature, row.ids, top)
        forward.write_row(fields, row.at, found)


def summaries_struct(gathered: Records) -> tuple[dict[str, Any], dict[str, int]]:
    """The arrays and the numbers of a kernel's `Summaries summaries`."""
    first, whole = gathered.at(0).views(), view(gathered.buffer, "records")
    numbers = {
        "summaries.first.top_count": forward.top_count(first),
        "summaries.gap": whole.strides[0],
        "summaries.count": whole.shape[0],
    }
    return forward.by_path(first, "summaries.first") | {"summaries.width": first["width"]}, numbers


def merge(rows: Rows, gathered: Records, arrays: Arrays) -> View | None:
    """Fill `arrays` from records `[shards, ...]`. With ranks, return what `count_ahead` needs."""
    place, ranks, top = rows.logits.place, arrays["ranks"], forward.top_count(arrays)
    picked = ranks and place.result(ranks.shape, "float32", "picked")
    if place.on_gpu:
        fields, numbers = summaries_struct(gathered)
        fields |= forward.by_path(arrays, "out") | {"picked": picked}
        numbers["out.top_count"] = top
        rows.launch(_MERGE, lambda count: Grid(count, SHORT_LIST), fields, numbers)
        return picked
    summaries = np.moveaxis(gathered.numpy(), 0, -1)
    for row in rows.on_host():
        found = shards.score_row(summaries[row.at], row.temperature, row.ids, top)
        forward.write_row(arrays, row.at, found)
        if picked:
            scores = np.where(found.ranks, shards.picked(summaries[row.at], row.ids), np.nan)
            picked.numpy()[row.at] = scores.reshape(picked.shape[len(row.at) :])
    return picked


def count_ahead(rows: Rows, picked: View) -> Any:
    """For each id, how many of the shard's tokens come before it: what it adds to the rank."""
    ahead = rows.logits.place.result(picked.shape, "int32", "ranks")
    if rows.logits.place.on_gpu:
        forward.launch(rows, {"ranks": ahead, "picked": picked}, partial=True)
        return ahead.array
    for row in rows.on_host():
        scores = np.ravel(picked.numpy()[row.at])
        ranked = ~np.isnan(scores)
        scores = np.where(ranked, scores, -np.inf)
        counts = ranked * scoring.count_ahead(row.scores, row.ids - rows.first, scores)
        ahead.numpy()[row.at] = counts.reshape(picked.shape[len(row.at) :])
    return ahead.array
