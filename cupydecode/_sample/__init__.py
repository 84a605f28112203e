"""`sample` and `probabilities`. Stored results name this module."""

from .results import Sample

__all__ = ["Sample"]
