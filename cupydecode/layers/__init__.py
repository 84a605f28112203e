"""The layers of a transformer's decode step, as kernels that a CUDA graph can capture."""

from ._attend import attend
from ._linear import linear
from ._rms_norm import rms_norm
from ._rotate_and_store import rotate_and_store

__all__ = ["attend", "linear", "rms_norm", "rotate_and_store"]
