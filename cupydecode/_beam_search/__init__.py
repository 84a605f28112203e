"""`BeamSearch`. Stored results name this module."""

from .reorder import reorder_beams
from .results import BeamResults, Hypothesis
from .search import BeamSearch

__all__ = ["BeamResults", "BeamSearch", "Hypothesis", "reorder_beams"]
