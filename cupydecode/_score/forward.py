"""Score some checked rows: in one launch on a GPU, or with the reference."""

from .._arguments.results import Arrays, row_writer
from .._runtime import Kernel
from .._runtime.scan import LOGIT_TYPES
from ..reference import scoring
from .rows import ScoredRows

_KERNEL = Kernel("scoring/score.cu", "score", LOGIT_TYPES)


def forward(rows: ScoredRows, arrays: Arrays) -> None:
    """Fills `arrays`: the fields of a Score, and `softmax`, `[..., 3]`, if a gradient needs it."""
    if rows.logits.place.on_gpu:
        launch_forward(rows, arrays)
        return
    ranked, top, write = "ranks" in arrays, top_count(arrays), row_writer(arrays)
    for row, temperature, ids in rows.with_ids_on_host():
        write(row.at, scoring.score_row(row.scores, temperature, ids, ranked, top))


def launch_forward(rows: ScoredRows, arrays: Arrays, partial: bool = False) -> None:
    """A partial launch summarises a shard. kernels/scoring/score.cu says what it writes."""
    constants = {
        "top_count": top_count(arrays),
        "partial": partial,
        "columns": rows.logits.shape[-1],
    }
    rows.launch(_KERNEL, arrays, constants)


def top_count(arrays: Arrays) -> int:
    return int(arrays["top_tokens"].shape[-1]) if "top_tokens" in arrays else 0
