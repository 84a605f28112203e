"""The distribution that `sample` draws from."""

from typing import Any

from .._arguments.checks import logit_array
from .._arguments.launch import launch
from .._arguments.rows import Rows
from .._runtime import Kernel, compilable
from .._runtime.scan import LOGIT_TYPES
from ..reference.sampling import probabilities_row
from .draw import add_normalised_filters, filters_of

_KERNEL = Kernel("sampling/probabilities.cu", "probabilities", LOGIT_TYPES)


@compilable
def probabilities(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    bitmask: Any = None,
    vocab_size: int | None = None,
) -> Any:
    """The distribution that `sample` draws from with the same arguments. Never waits for the GPU.

    Returns
    -------
    float32, shaped like `logits`
        Zero for every token that is masked or filtered out, for the columns from `vocab_size` on,
        and throughout a row to which `sample` would give a bad status.

    Examples
    --------
    >>> import numpy as np
    >>> probabilities(np.log([0.6, 0.2, 0.1, 0.1]), top_k=2).round(2)
    array([0.75, 0.25, 0.  , 0.  ], dtype=float32)
    """
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    rows = Rows(source := logit_array(logits), filters, bitmask, vocab_size)
    out = source.place.new_array(source.shape, "float32", "out")
    if source.place.on_gpu:
        add_normalised_filters(rows)
        launch(_KERNEL, rows, {"out": out}, {"columns": source.shape[-1]})
    else:
        values = out.numpy()
        values[..., rows.size :] = 0
        for row in rows.on_host():
            values[row.at][: rows.size] = probabilities_row(row.scores, filters_of(row.parameters))
    return out.array
