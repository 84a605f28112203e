"""The calls that only move data, compared with torch's gather and a plain copy."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

import cupydecode

from ..checks import require
from ..inputs import DEVICE, VOCAB
from ..measure import measure
from ..results import Cell, Outcome, Table

_INPUTS = 4
_GATHERS = ((8, VOCAB, 1), (64, VOCAB, 50), (1024, 32_000, 1024), (4096, 1024, 4096))
_ELEMENTS = 2**27  # No cache holds these 256 MiB of bfloat16, so one input is enough.


def table() -> Table:
    return Table(
        "Building blocks",
        "All in bfloat16. The yardstick is `torch.gather` for unchecked `index_sample`, and a copy "
        "of the same 256 MiB for the others. In `reorder_beams`, every row moves.",
    )


def cells(peers: bool) -> Iterator[Cell]:
    for shape in _GATHERS:
        yield _index_sample(*shape)
    for columns in (512, 511):
        yield _padding_mask(columns)
    for width in (4, 512):
        yield _reorder_beams(width)


def _index_sample(batch: int, columns: int, picks: int) -> Cell:
    x = _random(_INPUTS, batch, columns).unbind()
    index = torch.randint(columns, (_INPUTS, batch, picks), device=DEVICE).unbind()

    def gather(number: int) -> Tensor:
        return x[number % _INPUTS].gather(1, index[number % _INPUTS])

    ours = measure(
        lambda n: cupydecode.index_sample(x[n % _INPUTS], index[n % _INPUTS], check=False),
        lambda out: _require_equal(out, gather(0)),
    )
    name = f"index_sample, {picks} of [{batch}, {columns}]"
    return Cell(name, "call", ours, measure(gather), target=1)


def _padding_mask(columns: int) -> Cell:
    sources, heads = 32, 16
    scores = _random(sources * heads, _ELEMENTS // (sources * heads * columns), columns)
    lengths = torch.randint(columns * 3 // 4, columns + 1, (sources, 1), device=DEVICE)
    pads = torch.arange(columns, device=DEVICE) >= lengths
    ids, out = (~pads).int(), torch.empty_like(scores)
    expected = scores.masked_fill(pads.repeat(heads, 1)[:, None], -1e4)
    ours = measure(
        lambda _: cupydecode.attention_padding_mask(
            scores, ids, pad_id=0, mask_value=-1e4, out=out
        ),
        lambda result: _require_equal(result[0], expected),
    )
    name = f"attention_padding_mask, S={columns}"
    return Cell(name, "call", ours, _time_copy(scores), target=1.15)


def _reorder_beams(width: int) -> Cell:
    rows = 512
    cache = _random(rows, _ELEMENTS // rows)
    parents = torch.arange(rows, device=DEVICE).view(-1, width).roll(1, dims=1).flatten()
    expected = cache[parents]
    ours = measure(
        lambda _: cupydecode.reorder_beams(cache, parents, width),
        lambda _: _require_equal(cache, expected),
    )
    return Cell(f"reorder_beams, width {width}", "call", ours, _time_copy(cache))


def _time_copy(array: Tensor) -> Outcome:
    out = torch.empty_like(array)
    return measure(lambda _: out.copy_(array))


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _require_equal(got: Tensor, expected: Tensor) -> None:
    require(torch.equal(got, expected), "the result differs from torch's")
