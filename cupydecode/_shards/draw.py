"""Draw with a small top-k from a list of each shard's best tokens."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from .._arguments.results import Arrays, write_row
from .._arguments.rows import Rows
from .._constants import SHORT_LIST
from .._runtime import Grid, Kernel, View, launch_rows
from .._sample.draw import filters_of, is_greedy, noise_of
from .._score.rows import ScoredRows
from ..reference import shards
from .row_buffer import RowBuffer
from .score import fill_summaries, summaries_struct, summary_fields

_KERNEL = Kernel("shards/draw.cu", "draw_from_shards")


def tokens_to_list(rows: Rows) -> int:
    """How many of each shard's best tokens the draws need, or 0 if they need whole rows."""
    if is_greedy(rows):
        return 1
    top_k = rows.parameters["top_k"]
    is_short = not isinstance(top_k, View) and top_k <= min(SHORT_LIST, rows.vocab_size - 1)
    return int(top_k) if is_short else 0


def list_best_tokens(rows: Rows, with_seed: bool) -> RowBuffer:
    """Summarises this shard's rows. `with_seed` leaves room for a seed, for the caller to fill."""
    fields = summary_fields(tokens_to_list(rows))
    seed_field = {"seed": ("int64", ())} if with_seed else {}
    summaries = RowBuffer.empty(rows.logits.place, rows.shape, {**seed_field, **fields})
    mask = rows.bitmask and rows.bitmask.array
    scored = ScoredRows(rows.logits, None, 1.0, mask, rows.vocab_size, rows.shard, rows.shards)
    views = summaries.views()
    fill_summaries(scored, {name: views[name] for name in fields})
    return summaries


def draw_from_lists(rows: Rows, gathered: RowBuffer, arrays: Arrays, invalid_token: int) -> None:
    """Fills `arrays` from summaries `[shards, ...]`. If they hold seeds, all use shard 0's."""
    if "seed" in (gathered.dtype.names or ()):
        rows.parameters["seed"] = gathered.at(0).views()["seed"]
    place = rows.logits.place
    if place.on_gpu:
        varying = summaries_struct(gathered) | rows.parameters | arrays
        del varying["top_k"]  # The length of the lists stands for it.
        constants = {
            "vocab_size": rows.vocab_size,
            "invalid_token": invalid_token,
            "stream": rows.streams,
        }
        launch_rows(_KERNEL, place, "", rows.shape, lambda n: Grid(n, 512), varying, constants)
        return
    summaries = np.moveaxis(gathered.numpy(), 0, -1)
    for at, parameters in rows.host_parameters():
        noise = noise_of(parameters, rows.streams.of(at))
        row = shards.sample_row(summaries[at], filters_of(parameters), noise, rows.vocab_size)
        token = invalid_token if row.status else row.token
        write_row(arrays, at, SimpleNamespace(tokens=token, status=row.status))
