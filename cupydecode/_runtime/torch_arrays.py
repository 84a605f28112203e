"""torch tensors, on the CPU and on CUDA devices."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .places import Host, Place, Shape
from .views import View


class TorchHost(Host):
    def empty(self, shape: Shape, dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")

    def upload(self, values: NDArray[Any]) -> Any:
        return torch.from_numpy(values)

    def download(self, array: Any) -> NDArray[Any]:
        array = array.detach()
        if array.dtype == torch.bfloat16:
            array = array.view(torch.uint16)
        elif array.is_floating_point() and array.itemsize == 1:  # nor has NumPy any float8
            array = array.view(torch.uint8)
        return np.asarray(array.numpy())


def _cuda_place(device: Any) -> Place:
    from .cuda import CudaGpu  # imports CuPy, which CPU tensors do not need

    class TorchGpu(CudaGpu):
        def stream(self) -> int:
            # torch.cuda.current_stream builds an object, which takes as long as the launch.
            return int(torch._C._cuda_getCurrentRawStream(self.index))

        def empty(self, shape: Shape, dtype: str) -> Any:
            # torch parses a shape more quickly by keyword.
            return torch.empty(size=shape, dtype=getattr(torch, dtype), device=device)

        def result(self, shape: Shape, dtype: str, name: str) -> View:
            tensor = self.empty(shape, dtype)
            # Asking a tensor for all this takes longer than making it.
            itemsize, strides = _dense(shape, dtype)
            return View(name, tensor, self, tensor.data_ptr(), dtype, itemsize, shape, strides)

        def upload(self, values: NDArray[Any]) -> Any:
            pinned = torch.from_numpy(np.array(values, order="C")).pin_memory()
            return pinned.to(device, non_blocking=True)

        def download(self, array: Any) -> NDArray[Any]:
            self.refuse_capture("reading an array waits for the GPU")
            return TorchHost().download(array.cpu())

    return TorchGpu(device.index)


@functools.lru_cache(maxsize=256)
def _dense(shape: Shape, dtype: str) -> tuple[int, tuple[int, ...]]:
    itemsize = np.dtype(dtype).itemsize
    return itemsize, tuple(itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))


@functools.cache
def _describe(device: Any, dtype: Any) -> tuple[Place | None, str, int]:
    return _place(device), str(dtype).removeprefix("torch."), dtype.itemsize


@functools.cache
def _place(device: Any) -> Place | None:
    if device.type == "cuda":
        return _cuda_place(device)
    return TorchHost() if device.type == "cpu" else None


def view_torch(tensor: Any, name: str) -> View:
    place, dtype, itemsize = _describe(tensor.device, tensor.dtype)
    if place is None:
        raise TypeError(f"{name} is on {tensor.device}; expected a CPU or CUDA tensor")
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise TypeError(
            f"{name} is a sparse, conjugated or negated view; expected a plain dense tensor"
        )
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    return View(
        name, tensor, place, tensor.data_ptr(), dtype, itemsize, tuple(tensor.shape), strides
    )
