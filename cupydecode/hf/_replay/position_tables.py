"""Tables of sinusoids that grow with the text, as M2M100's and XGLM's do.

Such a module compares the cache's length with its table on the host, which a capture forbids. So a
graph runs only while the table is long enough, and its copy of the module is told that it is.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


class _WithinTable(torch.Tensor):  # type: ignore[misc]
    def __gt__(self, table_length: Any) -> bool:
        return False


def is_growing_table(module: Any) -> bool:
    has_table = "weights" in module._buffers and "padding_idx" in vars(module)
    return has_table and hasattr(type(module), "make_weights")


def max_length(model: Any) -> float:
    """Returns how many positions the model's tables hold now. Their first rows are reserved."""
    tables = filter(is_growing_table, model.modules())
    lengths = (len(each.weights) - max((each.padding_idx or 0) + 1, 2) for each in tables)
    return min(lengths, default=math.inf)


def without_growth(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a table's `forward`, whose only tensor without axes is the cache's length."""

    def marked(value: Any) -> Any:
        is_length = torch.is_tensor(value) and not value.dim()
        return value.as_subclass(_WithinTable) if is_length else value

    def look_up(*args: Any, **kwargs: Any) -> Any:
        found = forward(*map(marked, args), **{k: marked(v) for k, v in kwargs.items()})
        return found.as_subclass(torch.Tensor)

    return look_up
