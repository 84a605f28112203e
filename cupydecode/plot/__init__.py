"""Pictures of a sampling distribution, a scored text and a beam search, drawn with matplotlib."""

try:
    from ._beams import beams
    from ._distribution import distribution
    from ._logprobs import logprobs
except ModuleNotFoundError as error:
    raise ImportError(
        f"cupydecode.plot needs {error.name}: install cupydecode's plot extra."
    ) from error

__all__ = ["beams", "distribution", "logprobs"]
