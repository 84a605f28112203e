"""Array views, kernel loading and launching, for CuPy, torch and NumPy alike."""

from .arrays import common_place, place_like, view
from .kernel import ClusterRefused, Event, Gpu, Grid, Instance, Kernel, Launch
from .plans import PLANS, Plan, plan_rows, planned
from .references import Opaque, arrays_in, names_in
from .row_axes import Numbering, row_batches
from .structs import ROW_AXES, WORDS, Packed, Template, layout_of, pack, pack_array
from .tracing import compilable, untraced
from .views import Place, Shape, View

__all__ = [
    "PLANS",
    "ROW_AXES",
    "WORDS",
    "ClusterRefused",
    "Event",
    "Gpu",
    "Grid",
    "Instance",
    "Kernel",
    "Launch",
    "Numbering",
    "Opaque",
    "Packed",
    "Place",
    "Plan",
    "Shape",
    "Template",
    "View",
    "arrays_in",
    "common_place",
    "compilable",
    "layout_of",
    "names_in",
    "pack",
    "pack_array",
    "place_like",
    "plan_rows",
    "planned",
    "row_batches",
    "untraced",
    "view",
]
