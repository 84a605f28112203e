"""Everything between a model's logits and its next input, as CuPy raw kernels."""

from ._constants import Status

__all__ = ["Status"]
