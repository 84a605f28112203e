"""The plan cache, which keeps the host's cost of a repeated call low.

A plan is a call's launches with their arguments already checked and packed. Calls share a plan if
they differ only in what the plan leaves open, such as addresses, which each call then fills in.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from .kernel import Grid, Kernel, Launch
from .row_axes import Numbering, row_batches
from .structs import Packed
from .views import Place, Shape, View

Plan = list[Launch]


class PlanCache(dict[Hashable, Plan]):
    """Use it as `PLANS.get(key) or PLANS.keep(key, make_plan())`."""

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        if len(self) >= 1024:
            self.clear()  # Tracking which plans were used last would slow every call.
        self[key] = plan
        return plan


PLANS = PlanCache()


def planned(make_plan: Callable[..., Plan]) -> Callable[..., None]:
    """Turns a function that returns launches into one that queues them, and plans only once.

    The first argument is any hashable value, and the others are arrays or None. `make_plan` gets
    the arrays at address 0. Its launches must leave open the address of each, in the same order.
    """

    @functools.wraps(make_plan)
    def queue(constants: Hashable, *arrays: View | None) -> None:
        forms, addresses = [], []
        for array in arrays:
            forms.append(array and (array.place, array.dtype, array.shape, array.strides))
            addresses.append(array.pointer if array else 0)
        key = make_plan, constants, *forms
        plan = PLANS.get(key) or PLANS.keep(
            key, make_plan(constants, *[each and each.at_zero() for each in arrays])
        )
        for launch in plan:
            launch.queue(launch.grid, addresses)

    return queue


def plan_rows(
    kernel: Kernel,
    place: Place,
    instance: str,
    shape: Shape,
    varying: list[tuple[str, Any]],
    constants: Mapping[str, Any],
    grid_for: Callable[[int], Grid] = lambda rows: Grid(0, 0),
) -> Plan:
    """Plans a kernel that works on rows. Fields are found by name, as `StructLayout.find` says.

    Parameters
    ----------
    shape
        The axes that count the rows. Every array starts with them. If there are at most ROW_AXES,
        and the first has more than one row, the plan suits any such size of the first.
    varying
        The fields to leave open, with an example of each: an array, a number or a struct's bytes.
        An array that is not listed is null, and an entry with an empty name is ignored. The last
        value that a launch takes, after these, is the size of its cluster.
    grid_for
        Gives the grid for a number of rows. Without it, the caller must pass `queue` a grid.
    """
    struct = kernel.arguments
    fields = {struct.find(name): value for name, value in constants.items()}
    open_paths = []
    for name, value in [*varying, ("blocks" if struct.paths("blocks") else "", 0)]:
        if path := name and struct.find(name):
            c_type = struct.locate(path)[1]
            # These two hold a value for each row, and one for all rows.
            if c_type in ("FloatParam", "IntParam"):
                path += ".rows" if isinstance(value, View) else ".scalar"
            if isinstance(value, View):
                fields[path] = value.at_zero()
            else:
                fields[path] = Packed(c_type, value) if isinstance(value, bytes) else 0
        open_paths.append(path)
    arrays = {path: each for path, each in fields.items() if isinstance(each, (View, Numbering))}
    plan = []
    for rows, row_shape, packed in row_batches(shape, list(arrays.values())):
        fields |= dict(zip(arrays, packed, strict=True)) | {struct.find("shape"): row_shape}
        grid = grid_for(rows)
        plan.append(Launch(kernel, place, grid, instance, struct.nest(fields), open_paths))
    return plan
