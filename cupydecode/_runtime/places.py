"""A `BeamHypotheses` that release 0.1.0 stored names this module."""

from .numpy_arrays import Host as Host
