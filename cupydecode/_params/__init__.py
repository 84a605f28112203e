"""The parameters of a request: their classes, defaults and bounds."""

from .classes import BeamParams, SamplingParams

__all__ = ["BeamParams", "SamplingParams"]
