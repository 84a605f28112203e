"""Launch a kernel over rows, naming its fields by paths such as "rows.logits"."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .kernel import Grid, Kernel, Launch
from .layout import Layout, layout, pack
from .plans import Plans
from .rows import Numbering, row_batches
from .views import Place, Shape, View

Arrays = Mapping[str, View | Numbering | None]

_plans: Plans[list[Launch]] = Plans()


def launch_rows(
    kernel: Kernel,
    instance: str,
    place: Place,
    shape: Shape,
    grid: Callable[[int], Grid],
    arrays: Arrays,
    numbers: Mapping[str, float],
    depends_on: Any = None,
) -> None:
    """Queue `kernel` on `grid(a row count)`. Each array starts with the axes `shape`.

    Fields named `shape` and `blocks` are filled in here. A launch is packed once for each form of
    the arrays, so `depends_on` must hold whatever else the grid follows from.
    """
    forms = [each.form if type(each) is View else each for each in arrays.values()]
    key = kernel, instance, shape, depends_on, *forms
    views = {path: each for path, each in arrays.items() if type(each) is View}
    plan = _plans.get(key)
    if plan is None:
        plan, struct = [], kernel.arguments
        zeroed = {**arrays, **{path: each.at_zero() for path, each in views.items()}}
        for rows, row_shape, packed in row_batches(shape, list(zeroed.values())):
            fields = dict.fromkeys(numbers, 0) | dict(zip(arrays, packed, strict=True))
            fields |= dict.fromkeys(struct.paths("shape"), row_shape)
            fields |= dict.fromkeys(struct.paths("blocks"), grid(rows).cluster)
            nested = _nested(struct, fields)
            plan.append(Launch(kernel, place, grid(rows), instance, nested, [*numbers, *views]))
        _plans.keep(key, plan)
    for launch in plan:
        launch(*numbers.values(), *[each.pointer for each in views.values()])


def _nested(struct: Layout, paths: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    members: dict[str, dict[str, Any]] = {}
    for path, value in paths.items():
        name, _, rest = path.partition(".")
        if rest:
            members.setdefault(name, {})[rest] = value
        else:
            fields[name] = value
    for name, inner in members.items():
        c_type = struct.locate(name)[1]
        fields[name] = pack(c_type, **_nested(layout(c_type), inner))
    return fields
