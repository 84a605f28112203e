"""Array views, kernel loading and launching: the only code that knows CuPy or torch."""

from .kernel import Kernel
from .layout import WORDS, Packed, pack
from .places import Gpu, Host, Place, common_place, place_like, view
from .rows import row_batches
from .views import View

__all__ = [
    "WORDS",
    "Gpu",
    "Host",
    "Kernel",
    "Packed",
    "Place",
    "View",
    "common_place",
    "pack",
    "place_like",
    "row_batches",
    "view",
]
