"""torch tensors, on the CPU and on CUDA devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from .numpy_arrays import Host
from .references import arrays_in
from .views import Place, Shape, View


class Tensors(Place):
    """What torch's places on the CPU and on GPUs have in common."""

    _torch_device: Any

    def empty(self, shape: Shape, dtype: str) -> Any:
        # This takes two thirds of the time of `torch.empty`, which parses its arguments slowly.
        new_empty = _new_empty(self, dtype)
        return new_empty(*shape) if shape else new_empty(())

    address = staticmethod(torch.Tensor.data_ptr)

    def mark_modified(self, arrays: Sequence[Any]) -> None:
        # This makes autograd raise if it has saved one of them for the backward pass.
        torch.autograd.graph.increment_version(arrays)

    def mark_static(self, arrays: Sequence[Any]) -> None:
        # Otherwise torch.compile makes no CUDA graph that writes them. This is all that
        # `torch._dynamo.mark_static_address` does, and importing that takes seconds.
        for array in arrays:
            array._dynamo_static_input_type = "unguarded"


@functools.cache
def _new_empty(place: Tensors, dtype: str) -> Any:
    # The first caller may be making fake or functional tensors, which later ones must not get.
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return torch.empty(0, dtype=getattr(torch, dtype), device=place._torch_device).new_empty


class TorchHost(Tensors, Host):
    _torch_device = torch.device("cpu")

    def upload(self, values: NDArray[Any]) -> Any:
        return torch.from_numpy(values)

    def download(self, array: Any) -> NDArray[Any]:
        array = array.detach()
        if array.dtype == torch.bfloat16:
            array = array.view(torch.uint16)
        elif array.is_floating_point() and array.itemsize == 1:  # NumPy has no float8 either.
            array = array.view(torch.uint8)
        return np.asarray(array.numpy())


_CPU = TorchHost()
_NOT_CUPY = "capture records CuPy's work, and not torch's; for CUDA tensors, use torch.cuda.graph"


class NoCudaTensors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._refuse([args, kwargs])
        self._refuse(result := function(*args, **kwargs or {}))
        return result

    def _refuse(self, values: Any) -> None:
        if any(torch.is_tensor(each) and each.is_cuda for each in arrays_in(values)):
            raise RuntimeError(_NOT_CUPY)  # An operator would swallow a TypeError.


def _cuda_place(device: Any) -> Place:
    from .cuda import CudaGpu  # It imports CuPy, which CPU tensors do not need.

    class TorchGpu(Tensors, CudaGpu):
        _torch_device = device

        def stream(self) -> int:
            # torch.cuda.current_stream builds an object, which takes as long as the launch.
            return int(torch._C._cuda_getCurrentRawStream(self.index))

        def capture(self, work: Callable[[], Any]) -> NoReturn:
            raise TypeError(_NOT_CUPY)

        def _upload_through_pinned(self, values: NDArray[Any]) -> Any:
            pinned = self.in_context(torch.from_numpy(values.copy()).pin_memory)
            return pinned.to(device, non_blocking=True)

        def download(self, array: Any) -> NDArray[Any]:
            self.refuse_capture("reading an array waits for the GPU")
            return _CPU.download(array.cpu())

    return TorchGpu(device.index)


@functools.cache
def _describe(device: Any, dtype: Any) -> tuple[Place | None, str, int]:
    return _place(device), str(dtype).removeprefix("torch."), dtype.itemsize


@functools.cache
def _place(device: Any) -> Place | None:
    if device.type == "cuda":
        return _cuda_place(device)
    return _CPU if device.type == "cpu" else None


@functools.lru_cache(maxsize=4096)
def _in_bytes(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple([stride * itemsize for stride in strides])


def view_torch(tensor: Any, name: str) -> View:
    place, dtype, itemsize = _describe(tensor.device, tensor.dtype)
    if place is None:
        raise TypeError(f"{name} is on {tensor.device}; expected a CPU or CUDA tensor")
    if tensor.is_neg() or ("complex" in dtype and tensor.is_conj()):
        raise TypeError(f"{name} is a conjugated or negated view; expected a plain dense tensor")
    try:
        pointer, shape = tensor.data_ptr(), tuple(tensor.shape)
        strides = _in_bytes(tensor.stride(), itemsize)
    except (RuntimeError, TypeError) as error:
        raise _without_memory(tensor, name) from error
    if pointer == tensor.storage_offset() * itemsize and 0 not in shape:  # Its storage is at 0.
        raise _without_memory(tensor, name)
    return View(name, tensor, place, pointer, dtype, itemsize, shape, strides)


def _without_memory(tensor: Any, name: str) -> TypeError:
    if tensor.layout is not torch.strided:
        return TypeError(f"{name} is sparse or nested; expected a plain dense tensor")
    kind = type(tensor).__name__
    advice = _ADVICE.get(
        kind, "pass a plain dense tensor, outside torch.func transforms and torch.export"
    )
    return TypeError(f"{name} ({kind}) has no memory of its own that a kernel can use; {advice}")


_ADVICE = {
    "DTensor": "call its full_tensor(), or use cupydecode.distributed for a sharded vocabulary",
    "AsyncCollectiveTensor": "call its wait()",
}
