"""Launch a kernel on `Rows`, with a plan that later calls of the same shapes reuse."""

import math
from collections.abc import Callable
from typing import Any

from .._runtime import PLANS, ROW_AXES, Grid, Kernel, Plan, View, plan_rows, view
from .._runtime.scan import count_mask_words, scan_grid
from ..reference.filters import Filters
from .masks import as_words
from .rows import Rows


def launch(
    kernel: Kernel,
    rows: Rows,
    others: dict[str, Any],
    constants: dict[str, Any],
    grid_for: Callable[[int], Grid] | None = None,
) -> None:
    """Queues the kernel. Each of its fields gets the argument that has its name.

    Parameters
    ----------
    others
        More arrays, which start with the axes of the rows. Each is a View, or a new array from
        `result_arrays`, whose shape follows from the other arguments.
    constants
        A new value of any of these makes a new plan. A kernel must always get the same names.
    grid_for
        Gives the grid for a number of rows. The default is that of a scan.
    """
    logits, shape, arrays = rows.logits, rows.shape, rows.arrays
    place, words = logits.place, None
    if mask := arrays.get("bitmask"):
        if mask.dtype == "bool":
            mask = arrays["bitmask"] = as_words(rows.aligned()["bitmask"], place, rows.vocab_size)
        words = mask.shape[-1:]

    # The key holds all that the plan depends on, and `values` all that it leaves open. A server's
    # batch size keeps changing, so the key leaves that axis out where the plan allows it.
    batch = shape[0] if 0 < len(shape) <= ROW_AXES and shape[0] > 1 else None
    axes = logits.shape[1:] if batch else logits.shape
    sizes = rows.vocab_size, rows.first, rows.shards, rows.first_stream, words
    key = kernel, place, logits.dtype, logits.strides, axes, sizes, *constants.values(), *others
    values, address = [*rows.numbers.values(), logits.pointer], place.address
    for each in (arrays | others if arrays else others).values():
        if type(each) is View:
            axes = each.shape[1:] if each.shape and each.shape[0] == batch else each.shape
            key += each.name, each.dtype, each.strides, axes
            values.append(each.pointer)
        else:
            values.append(address(each))

    if plan := PLANS.get(key) or PLANS.keep(key, _plan(kernel, rows, others, constants)):
        count = math.prod(shape) // len(plan)
        grid = grid_for(count) if grid_for else scan_grid(place, count, rows.size)
        values.append(grid.cluster)
        for each in plan:
            each.queue(grid, values)


def _plan(kernel: Kernel, rows: Rows, others: dict[str, Any], constants: dict[str, Any]) -> Plan:
    logits, arrays, has_field = rows.logits, rows.aligned(), kernel.arguments.paths
    varying = [*rows.numbers.items(), ("logits" if has_field("logits") else "", logits)]
    varying += [(name, view(each, name)) for name, each in (arrays | others).items()]
    # A kernel takes those of these that it has fields for.
    offered = {
        "vocab_size": rows.vocab_size,
        "mask_words": count_mask_words(arrays.get("bitmask")),
        "same_filters": arrays.keys().isdisjoint(Filters._fields),  # All rows share their filters.
        "stream": rows.streams(),
        "first_stream": rows.first_stream,
    }
    constants = {name: value for name, value in offered.items() if has_field(name)} | constants
    instance = "" if "" in kernel.entries else logits.dtype
    return plan_rows(kernel, logits.place, instance, rows.shape, varying, constants)
