"""Array views, kernel loading and launching: the only code that knows CuPy or torch."""

from .kernel import Grid, Kernel, Launch, planned
from .layout import WORDS, Packed, pack, size_of
from .places import Gpu, Host, Place, Shape, common_place, place_like, view
from .rows import row_batches
from .views import View

__all__ = [
    "WORDS",
    "Gpu",
    "Grid",
    "Host",
    "Kernel",
    "Launch",
    "Packed",
    "Place",
    "Shape",
    "View",
    "common_place",
    "pack",
    "place_like",
    "planned",
    "row_batches",
    "size_of",
    "view",
]
