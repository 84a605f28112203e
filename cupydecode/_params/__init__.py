"""The parameters of a request: their classes, defaults and bounds."""

from .table import BeamParams, Parameter, Params, SamplingParams

__all__ = ["BeamParams", "Parameter", "Params", "SamplingParams"]
