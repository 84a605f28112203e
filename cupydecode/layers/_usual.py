"""Lists the kernels that a model's step launches, for compiling them ahead of it."""

from .._runtime import Instance
from . import _attend, _linear, _rms_norm, _rotate_and_store
from ._variants import ATTEND, LINEAR, instance


def step_kernels(dtype: str) -> list[Instance]:
    """A model's rows are aligned, so the other variants are left out."""
    return [
        *((_attend.KERNEL, instance(dtype, *each)) for each in ATTEND if each.aligned),
        *((_linear.KERNEL, instance(dtype, *each)) for each in LINEAR if each.aligned),
        (_rms_norm.KERNEL, instance(dtype, True)),
        (_rotate_and_store.KERNEL, dtype),
        (_attend.MERGE_KERNEL, dtype),
    ]
