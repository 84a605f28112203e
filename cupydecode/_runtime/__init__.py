"""Array views, kernel loading and launching, for CuPy, torch and NumPy alike."""

from .arrays import common_place, place_like, view
from .kernel import ClusterRefused, Gpu, Grid, Kernel, Launch
from .layout import ROW_AXES, WORDS, Packed, pack, pack_array, size_of
from .numpy_arrays import Host
from .plans import Plans, planned
from .references import arrays_in, names_in
from .row_launch import launch_rows
from .rows import Numbering, row_batches
from .tracing import dynamo_is_loaded, untraced
from .views import Place, Shape, View

__all__ = [
    "ROW_AXES",
    "WORDS",
    "ClusterRefused",
    "Gpu",
    "Grid",
    "Host",
    "Kernel",
    "Launch",
    "Numbering",
    "Packed",
    "Place",
    "Plans",
    "Shape",
    "View",
    "arrays_in",
    "common_place",
    "dynamo_is_loaded",
    "launch_rows",
    "names_in",
    "pack",
    "pack_array",
    "place_like",
    "planned",
    "row_batches",
    "size_of",
    "untraced",
    "view",
]
