"""Draw with a small top-k from a list of each shard's best tokens."""

from types import SimpleNamespace

import numpy as np

from .._arguments.launch import launch
from .._arguments.results import Arrays, row_writer
from .._arguments.rows import Rows
from .._constants import SHORT_LIST
from .._runtime import Grid, Kernel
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
    top_k: int = rows.numbers["top_k"]
    return top_k if top_k <= min(SHORT_LIST, rows.vocab_size - 1) else 0


def list_best_tokens(rows: Rows, with_seed: bool) -> RowBuffer:
    """Summarises this shard's rows. `with_seed` leaves room for a seed, for the caller to fill."""
    fields = summary_fields(tokens_to_list(rows))
    seed_field = {"seed": ("int64", ())} if with_seed else {}
    summaries = RowBuffer.empty(rows.logits.place, rows.shape, {**seed_field, **fields})
    mask = rows.arrays.get("bitmask")
    scored = ScoredRows(rows.logits, None, 1.0, mask, rows.vocab_size, rows.shard, rows.shards)
    views = summaries.views()
    fill_summaries(scored, {name: views[name] for name in fields})
    return summaries


def draw_from_lists(rows: Rows, gathered: RowBuffer, arrays: Arrays, invalid_token: int) -> None:
    """Fills `arrays` from summaries `[shards, ...]`. If they hold seeds, all use shard 0's."""
    if "seed" in (gathered.dtype.names or ()):
        # All rows have the same seed, so the first row's serves as a seed for all.
        rows.arrays["seed"] = gathered.at(0).views()["seed"].restrided((), ())
    if rows.logits.place.on_gpu:
        # The lists already hold the mask's effect, and their length stands for top_k.
        rows.arrays = {k: each for k, each in rows.arrays.items() if k not in ("bitmask", "top_k")}
        del rows.numbers["top_k"]
        others, constants = summaries_struct(gathered)
        constants["invalid_token"] = invalid_token
        launch(_KERNEL, rows, others | arrays, constants, lambda count: Grid(count, 512))
        return
    streams, write = rows.streams(), row_writer(arrays)
    summaries = np.moveaxis(gathered.numpy(), 0, -1)
    for at, parameters in rows.host_parameters():
        noise = noise_of(parameters, streams.of(at))
        row = shards.sample_row(summaries[at], filters_of(parameters), noise, rows.vocab_size)
        token = invalid_token if row.status else row.token
        write(at, SimpleNamespace(tokens=token, status=row.status))
