"""Records torch's operations on the CPU and replays them, as a CUDA graph does with kernels.

A replay runs none of the function's Python, and the recording refuses what a capture would.
"""

import traceback
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cupydecode import layers

aten = torch.ops.aten
_READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.Tensor.__array__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_FACTORIES = {torch.arange, torch.linspace, torch.eye, torch.empty, torch.full}
_FACTORIES |= {torch.zeros, torch.ones, torch.tensor, torch.as_tensor, torch.asarray}
# Besides the pointwise operations, these take a number on the host as an argument of the kernel.
_TAKE_HOST_NUMBERS = {aten.fill_.Tensor, aten.masked_fill_.Tensor, aten.masked_fill.Tensor}


class NotCapturable(RuntimeError):
    """A CUDA graph could not hold this operation."""

    def __init__(self, cause):
        frames = [each for each in traceback.extract_stack() if "transformers" in each.filename]
        places = [f" at {Path(each.filename).name}:{each.lineno}" for each in frames]
        super().__init__(cause + "".join(places[-1:]))


class Tape:
    """Records a function of one tensor in the first `run`, and replays it in the later ones.

    Like a graph, a replay reads and writes the very memory that the recording did.
    """

    def __init__(self):
        self._steps = None

    def run(self, function, argument):
        assert not torch.is_inference_mode_enabled(), "copies would be taken for views"
        if self._steps is None:
            recorder, self._argument = _Recorder(), argument.clone()
            # transformers skips some of its reads on the host while a stream is capturing.
            capturing = mock.patch("torch.cuda.is_current_stream_capturing", lambda: True)
            kernels = {k: recorder.as_one(getattr(layers, k)) for k in layers.__all__}
            with (
                capturing,
                mock.patch.multiple(layers, **kernels),
                _HostWatcher(recorder),
                recorder,
            ):
                self._result = function(self._argument)
            self._steps = recorder.steps
        else:
            self._argument.copy_(argument)
            for operation, args, kwargs, targets in self._steps:
                results = _tensors(operation(*args, **kwargs))
                for index, target in targets:
                    target.copy_(results[index])
        return self._result.clone()


class _Recorder(TorchDispatchMode):
    """Lists each operation that writes to memory, with its arguments and its new results."""

    def __init__(self):
        super().__init__()
        self.steps = []
        self.on_host = {}  # On a GPU, these tensors would lie on the host. The key is their id.

    def as_one(self, function):
        """Returns a function that is recorded without a look at the operations inside it."""

        def recorded(*args, **kwargs):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self._add(function, args, kwargs, result := function(*args, **kwargs))
            return result

        return recorded

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs := kwargs or {}))
        inputs = _tensors([*args, *kwargs.values()])
        from_host = [each for each in inputs if id(each) in self.on_host]
        # Python's numbers and lists become tensors through lift_fresh.
        if operation is aten.lift_fresh.default or (inputs and len(from_host) == len(inputs)):
            self.on_host |= {id(each): each for each in _tensors(result)}
        elif not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            _check(operation, args, kwargs, from_host)
            self._add(operation, args, kwargs, result)
        return result

    def _add(self, operation, args, kwargs, result):
        old = {_address(each) for each in _tensors([*args, *kwargs.values()])}
        new = [(i, v.detach()) for i, v in enumerate(_tensors(result)) if _address(v) not in old]
        kwargs = {name: _frozen(value) for name, value in kwargs.items()}
        self.steps.append((operation, _frozen(args), kwargs, new))


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def _frozen(value):
    """Gives each tensor a view of its own, which keeps its shape if the original is reshaped."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_frozen, value))
    return value.detach() if isinstance(value, torch.Tensor) else value


class _HostWatcher(TorchFunctionMode):
    """Sees what the dispatcher cannot on the CPU: which tensors would go to or from a GPU."""

    def __init__(self, recorder):
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function, types, args=(), kwargs=None):
        recorder, kwargs = self._recorder, kwargs or {}
        starts_on_host = bool(args) and id(args[0]) in recorder.on_host
        if function in _READS and not starts_on_host:
            raise NotCapturable(f"{function.__name__} reads a tensor on the host")
        if function is torch.nn.functional.one_hot and _knows_width(*args, **kwargs):
            # Only on the CPU does this read its input, to check it.
            return recorder.as_one(function)(*args, **kwargs)
        result = function(*args, **kwargs)
        names_device = kwargs.get("device") is not None or function is torch.Tensor.new_tensor
        if function is torch.Tensor.to:
            names_device |= any(not isinstance(each, torch.dtype) for each in args[1:2])
        if names_device and (starts_on_host or function in _FROM_DATA):
            if id(result) in recorder.on_host:
                raise NotCapturable(f"{function.__name__} copies a new tensor from the host")
        elif function in _FACTORIES and not names_device and not _tensors(args):
            recorder.on_host[id(result)] = result
        return result


def _knows_width(tensor, num_classes=-1):
    return num_classes != -1


def _check(operation, args, kwargs, from_host):
    tags = operation.tags
    if torch.Tag.data_dependent_output in tags:
        raise NotCapturable(f"{operation} reads a tensor on the host")
    takes_numbers = torch.Tag.pointwise in tags or operation in _TAKE_HOST_NUMBERS
    has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and not kwargs.get("output_size")
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        indices = _tensors(args[1])
        has_dynamic_shape = any(each.dtype == torch.bool for each in indices)
        if has_dynamic_shape and len(indices) == 1 and len(from_host) == 1 and len(args) > 2:
            has_dynamic_shape, takes_numbers = False, True  # torch turns this into masked_fill_.
    if has_dynamic_shape:
        raise NotCapturable(f"the shape of {operation} depends on a tensor's values")
    if any(each.dim() or not takes_numbers for each in from_host):
        raise NotCapturable(f"{operation} copies a new tensor from the host")


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []
