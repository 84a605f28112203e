"""`score` and its gradient. Stored results name this module."""

from .results import Score

__all__ = ["Score"]
