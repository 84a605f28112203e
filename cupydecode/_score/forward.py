"""Fill a Score's arrays: in one launch, or in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._runtime import Kernel
from .._runtime.scan import LOGIT_TYPES
from ..reference import scoring
from .results import FIELDS, Arrays
from .rows import Rows

_KERNEL = Kernel("scoring/score.cu", "score", LOGIT_TYPES)


def fill(rows: Rows, arrays: Arrays) -> None:
    """Besides a Score's, `arrays` may have `softmax`, float32 `[..., 3]`, for the gradient."""
    if rows.logits.place.on_gpu:
        launch(rows, arrays)
        return
    ranked, top = bool(arrays["ranks"]), top_count(arrays)
    for row in rows.on_host():
        write_row(
            arrays, row.at, scoring.score_row(row.scores, row.temperature, row.ids, ranked, top)
        )


def launch(rows: Rows, arrays: Arrays, partial: bool = False) -> None:
    """kernels/scoring/score.cu says what a partial launch leaves."""
    fields = by_path(arrays, "out") | {"width": arrays.get("width"), "picked": arrays.get("picked")}
    numbers = {"out.top_count": top_count(arrays), "partial": partial}
    rows.launch(_KERNEL, rows.scan_grid, fields, numbers | {"columns": rows.logits.shape[-1]})


def by_path(arrays: Arrays, struct: str) -> Arrays:
    """As the fields of a kernel's `ScoreArrays` of this name."""
    return {f"{struct}.{name}": arrays.get(name) for name in (*FIELDS, "softmax")}


def top_count(arrays: Arrays) -> int:
    return top.shape[-1] if (top := arrays.get("top_tokens")) else 0


def write_row(arrays: Arrays, at: tuple[int, ...], found: Any) -> None:
    """Copy each array's row from the attribute of its name."""
    for name, array in arrays.items():
        if array:
            whole: Any = array.numpy()
            cells = whole[(*at, ...)]
            cells[...] = np.reshape(getattr(found, name), cells.shape)
