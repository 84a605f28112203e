"""Queue a kernel that takes a `Batch`, checking and packing once for each form of its arguments.

A form leaves out addresses, numbers and the batch size, all of which a server changes often.
"""

from __future__ import annotations

import math
from typing import Any

from .._arguments.checks import integer
from .._arguments.masks import as_words
from .._params.filters import pack_filters
from .._runtime import ROW_AXES, Kernel, Launch, Plans, View
from .._runtime.scan import scan_grid
from .batch import FILTERS, Batch

_plans: Plans[tuple[int, list[Launch]]] = Plans()


def launch(kernel: Kernel, arguments: dict[str, Any], vocab_size: Any, **constants: Any) -> None:
    """`arguments` are those of `read_batch`, then other parameters and the arrays to fill."""
    logits, mask = arguments["logits"], arguments["bitmask"]
    if vocab_size is not None:
        vocab_size = integer(vocab_size, "vocab_size", 1, 2**63 - 1)
    if mask and mask.dtype == "bool":
        mask = as_words(mask, logits.place, Batch(arguments, vocab_size).vocab_size)
        arguments = arguments | {"bitmask": mask}
    leading = logits.shape[:-1]
    # One launch covers the rows, so that its fields suit any size of the first axis.
    resizable = leading[:1] if 0 < len(leading) <= ROW_AXES and leading[0] > 1 else None
    key = [kernel, logits.place, vocab_size, mask and mask.shape[-1:], *arguments]
    key += constants.values()
    values: list[Any] = []
    for value in arguments.values():
        if type(value) is View:
            shape = value.shape
            key += value.dtype, value.strides, shape[1:] if shape[:1] == resizable else shape
            values.append(value.pointer)
        else:
            key.append(value is None)
            if value is not None:
                values.append(value)
    form = tuple(key)
    vocab_size, launches = _plans.get(form) or _plans.keep(
        form, plan(kernel, arguments, vocab_size, constants)
    )

    filters = tuple([arguments[name] for name in FILTERS])
    values.append(pack_filters(() if View in map(type, filters) else filters, vocab_size).data)
    for each in launches:
        grid = scan_grid(logits.place, math.prod(leading), vocab_size) if resizable else each.grid
        each.on(grid, [*values, grid.cluster - each.grid.cluster])


def plan(
    kernel: Kernel, arguments: dict[str, Any], vocab_size: int | None, constants: dict[str, Any]
) -> tuple[int, list[Launch]]:
    """The vocabulary's size and the launches, in which every address and parameter is 0.

    They vary in each argument that is not None, then in the packed filters and the blocks a row.
    """
    zeroed = {
        name: value.at_zero() if isinstance(value, View) else None if value is None else 0
        for name, value in arguments.items()
    }
    batch = Batch(zeroed, vocab_size)
    paths = [batch.path(name) for name, value in arguments.items() if value is not None]
    outputs: dict[str, Any] = {name: zeroed[name] for name in arguments if batch.path(name) == name}
    varying, logits = [*paths, "batch.filters", "batch.blocks"], batch.logits
    return batch.vocab_size, [
        Launch(kernel, logits.place, grid, logits.dtype, fields | constants, varying)
        for grid, fields in batch.launches(outputs)
    ]
