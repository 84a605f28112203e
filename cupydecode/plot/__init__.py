"""Pictures of a sampling distribution and of a beam search, drawn with matplotlib."""

try:
    from ._beams import beams
    from ._distribution import distribution
except ModuleNotFoundError as error:
    raise ImportError(
        f"cupydecode.plot needs {error.name}: install cupydecode's plot extra."
    ) from error

__all__ = ["beams", "distribution"]
