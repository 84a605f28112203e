"""`BeamSearch`. Stored results name this module."""

from .reorder import reorder_beams
from .search import BeamResults, BeamSearch, Hypothesis

__all__ = ["BeamResults", "BeamSearch", "Hypothesis", "reorder_beams"]
