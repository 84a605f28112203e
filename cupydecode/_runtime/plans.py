"""The plan cache, which keeps the host's cost of a repeated call low.

A plan is a call's launches with their arguments already checked and packed. Calls share a plan if
they differ only in what the plan leaves open, such as addresses, which each call then fills in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .kernel import Grid, Kernel, Launch
from .row_axes import Numbering, row_batches
from .structs import ROW_AXES, Packed
from .views import Place, Shape, View

Plan = list[Launch]

PLANS: dict[Hashable, Plan] = {}
_MOST_PLANS = 1024


def planned(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """Turns a function that returns launches into one that queues them, and plans only once.

    The first argument is any hashable value, and the others are arrays or None. `make_plan` gets
    the arrays at address 0. Its launches must leave open the address of each, in the same order.
    """

    @functools.wraps(make_plan)
    def queue(constants: Hashable, *arrays: View | None) -> None:
        key: list[Hashable] = [make_plan, constants]
        addresses = []
        for array in arrays:
            key.append(array and (array.place, array.dtype, array.shape, array.strides))
            addresses.append(array.pointer if array else 0)
        plan = PLANS.get(tuple(key))
        if plan is None:
            plan = _keep(key, make_plan(constants, *[each and each.at_zero() for each in arrays]))
        for launch in plan:
            launch.queue(launch.grid, addresses)

    return queue


def launch_rows(
    kernel: Kernel,
    place: Place,
    instance: str,
    shape: Shape,
    grid_for: Callable[[int], Grid],
    varying: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> None:
    """Queues a kernel that works on rows. One plan serves every size of their first axis.

    Parameters
    ----------
    shape
        The axes that count the rows. Every array starts with them.
    grid_for
        Gives the grid for a number of rows.
    varying
        The fields that may change with every call: arrays, numbers, and the bytes of structs. An
        array that is None or left out is null in the kernel.
    constants
        The other fields. A new value of any of them makes a new plan.

    Fields are found by name, as `StructLayout.find` says. `shape` and `blocks` are filled in here.
    """
    if not (rows := math.prod(shape)):
        return
    axes = (shape[0] > 1, shape[1:]) if 0 < len(shape) <= ROW_AXES else shape
    key = [kernel, place, axes, *constants.values(), *varying]
    values = []
    for name, value in varying.items():
        if type(value) is View:
            key += name, value.dtype, value.strides
            values.append(value.pointer)
        elif value is None:
            key.append(name)
        else:
            values.append(value)
    plan = PLANS.get(tuple(key))
    if plan is None:
        plan = _keep(key, _plan_rows(kernel, place, instance, shape, varying, constants))
    grid = grid_for(rows // len(plan))
    values.append(grid.cluster)
    for launch in plan:
        launch.queue(grid, values)


def _plan_rows(
    kernel: Kernel,
    place: Place,
    instance: str,
    shape: Shape,
    varying: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> Plan:
    struct = kernel.arguments
    fields = {struct.find(name): value for name, value in constants.items()}
    open_paths = []
    for name, value in varying.items():
        if value is None:
            continue
        path = struct.find(name)
        c_type = struct.locate(path)[1]
        if c_type in ("Real", "Integer"):  # These hold either a value for each row, or one for all.
            fields[f"{path}.scalar"] = 0
            path += ".rows" if isinstance(value, View) else ".scalar"
        if isinstance(value, View):
            fields[path] = value.at_zero()
        else:
            fields[path] = Packed(c_type, value) if isinstance(value, bytes) else 0
        open_paths.append(path)
    fields |= dict.fromkeys(struct.paths("blocks"), 0)
    open_paths += struct.paths("blocks")

    arrays = {path: each for path, each in fields.items() if isinstance(each, (View, Numbering))}
    plan = []
    for _, row_shape, packed in row_batches(shape, list(arrays.values())):
        fields |= dict(zip(arrays, packed, strict=True)) | {struct.find("shape"): row_shape}
        plan.append(Launch(kernel, place, Grid(0, 0), instance, struct.nest(fields), open_paths))
    return plan


def _keep(key: list[Hashable], plan: Plan) -> Plan:
    if len(PLANS) >= _MOST_PLANS:
        PLANS.clear()  # Tracking which plans were used last would slow every call.
    PLANS[tuple(key)] = plan
    return plan
