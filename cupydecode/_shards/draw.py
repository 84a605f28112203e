"""Draw with a small top-k from a list of each shard's best tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._constants import SHORT_LIST
from .._params.filters import Filters
from .._runtime import Grid, Kernel, View, launch_rows
from .._sample.batch import FILTERS, Batch
from .._sample.fill import is_greedy
from .._score.results import Arrays
from .._score.rows import Rows
from ..reference import shards
from ..reference.noise import Noise
from .records import Records
from .score import fill_summaries, summaries_struct, summary_fields

_KERNEL = Kernel("shards/draw.cu", "draw_from_shards")


def listed_top_k(batch: Batch) -> int:
    """How many tokens of each shard the draws need, or 0 if they need whole rows."""
    if is_greedy(batch.parameters):
        return 1
    top_k = batch.parameters["top_k"]
    short = not isinstance(top_k, View) and top_k <= min(SHORT_LIST, batch.vocab_size - 1)
    return int(top_k) if short else 0


def summarise_for_draw(shard: View, index: int, batch: Batch, with_seed: bool) -> Records:
    """Of the shard with this index. `with_seed` leaves room for a seed, for the caller to fill."""
    fields = {"seed": ("int64", ())} if with_seed else {}
    records = Records.empty(
        shard.place, batch.shape, {**fields, **summary_fields(listed_top_k(batch))}
    )
    first = min(index * shard.shape[-1], batch.vocab_size)
    rows = Rows(shard, None, 1.0, batch.bitmask, batch.vocab_size, first)
    fill_summaries(rows, records.views() | {"seed": None})
    return records


def draw(batch: Batch, gathered: Records, results: Arrays, invalid_token: int) -> None:
    """Fill `results` from records `[shards, ...]`. If they hold seeds, shard 0's is the seed."""
    parameters = dict(batch.parameters)
    if "seed" in (gathered.dtype.names or ()):
        parameters["seed"] = gathered.at(0).views()["seed"]
    if not batch.logits.place.on_gpu:
        _compute(batch, parameters["seed"], gathered, results, invalid_token)
        return
    arrays, numbers = summaries_struct(gathered)
    arrays |= {"stream": batch.streams(), "tokens": results["tokens"], "status": results["status"]}
    numbers |= {"vocab_size": batch.vocab_size, "invalid_token": invalid_token}
    for name in ("temperature", "top_p", "min_p", "seed", "step"):
        per_row = isinstance(value := parameters[name], View)
        arrays[f"{name}.rows"], numbers[f"{name}.scalar"] = (value, 0) if per_row else (None, value)
    place = batch.logits.place
    launch_rows(_KERNEL, "", place, batch.shape, lambda rows: Grid(rows, 512), arrays, numbers)


def _compute(batch: Batch, seed: Any, gathered: Records, results: Arrays, invalid: int) -> None:
    seeds = seed.values() if isinstance(seed, View) else np.array(seed, np.uint64)
    seeds, steps = np.broadcast_to(seeds, batch.shape), batch.values("step")
    filters, strides = [batch.values(name) for name in FILTERS], batch.streams().strides
    summaries = np.moveaxis(gathered.numpy(), 0, -1)
    for at in np.ndindex(batch.shape):
        noise = Noise(int(seeds[at]) % 2**64, steps[at], sum(map(int.__mul__, at, strides)))
        own = Filters(*(values[at] for values in filters))
        row = shards.sample_row(summaries[at], own, noise, batch.vocab_size)
        for name, value in ("tokens", invalid if row.status else row.token), ("status", row.status):
            if array := results[name]:
                array.numpy()[at] = value
