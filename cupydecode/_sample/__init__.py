"""`sample` and `probabilities`. Stored results name this module."""

from .sample import Sample

__all__ = ["Sample"]
