"""Starts compiling the kernels that a model's first call will need, so that it waits less."""

import functools
from typing import Any

import torch

from .._beam_search.gpu import search_kernels
from .._decoder.gpu import sampling_kernels
from .._runtime import Gpu, view
from ..layers._operands import DTYPES
from ..layers._usual import step_kernels


@functools.cache
def start(device: Any, weights_dtype: Any, fuses: bool, has_beams: bool) -> None:
    dtype = str(weights_dtype).removeprefix("torch.")
    if device.type != "cuda" or dtype not in DTYPES:
        return
    # The sampler's kernels take the longest to compile, so they come first.
    kernels = search_kernels(dtype) if has_beams else sampling_kernels(dtype)
    if fuses:
        kernels += step_kernels(dtype)
    gpu = view(torch.empty(0, device=device), "model").place
    assert isinstance(gpu, Gpu)
    gpu.precompile(kernels)
