"""Starts compiling the kernels that a model's first call will need, so that it waits less."""

import functools
from typing import Any

import torch

from .._beam_search.gpu import search_kernels
from .._decoder.gpu import sampling_kernels
from .._runtime import Gpu, view
from ..layers import _attend, _linear, _rms_norm, _rotate_and_store
from ..layers._operands import DTYPES

_LAYER_KERNELS = [each.KERNEL for each in (_attend, _linear, _rms_norm, _rotate_and_store)]
_LAYER_KERNELS += [_attend.MERGE_KERNEL]


@functools.cache
def start(device: Any, weights_dtype: Any, fuses: bool, has_beams: bool) -> None:
    dtype = str(weights_dtype).removeprefix("torch.")
    if device.type != "cuda" or dtype not in DTYPES:
        return
    # Those that take the longest come first.
    kernels = search_kernels(dtype) if has_beams else sampling_kernels(dtype)
    if fuses:
        for kernel in _LAYER_KERNELS:  # A step uses none of the unaligned ones.
            usual = (each for each in kernel.entries if "false" not in each)
            kernels += [(kernel, each) for each in usual if each.partition(",")[0] == dtype]
    gpu = view(torch.empty(0, device=device), "model").place
    assert isinstance(gpu, Gpu)
    gpu.precompile(kernels)
