"""Records torch's operations on the CPU and replays them, as a CUDA graph does with kernels.

A replay runs none of the function's Python, and the recording refuses what a capture would.
"""

import contextlib
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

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


class _Slot(NamedTuple):
    """Stands for a tensor that each replay makes anew."""

    index: int


class Tape:
    """Records a function of one tensor in the first `run`, and replays it in the later ones."""

    def __init__(self):
        self._steps = None

    def run(self, function, argument):
        if self._steps is None:
            recorder = _Recorder(argument)
            # transformers skips some of its reads on the host while a stream is capturing.
            capturing = mock.patch("torch.cuda.is_current_stream_capturing", lambda: True)
            with capturing, _HostWatcher(recorder), recorder:
                result = function(argument)
            self._steps, self._result = recorder.steps, recorder.slots[id(result)]
            return result
        made = [argument]

        def filled(value):
            if type(value) is list:
                return [filled(each) for each in value]
            return made[value.index] if type(value) is _Slot else value

        for operation, args, kwargs in self._steps:
            result = operation(*filled(args), **{k: filled(v) for k, v in kwargs.items()})
            made += _tensors(result)
        return filled(self._result)


class _Recorder(TorchDispatchMode):
    """Lists the operations. It keeps each tensor that they did not make, as a graph would."""

    def __init__(self, argument):
        super().__init__()
        self.steps, self.slots = [], {id(argument): _Slot(0)}
        self.on_host = {}  # On a GPU, these tensors would lie on the host. The key is their id.
        self._made = [argument]  # This keeps the tensors alive, so that their ids stay unique.
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self):
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs := kwargs or {}))
        if self._is_paused:
            return result
        inputs = _tensors([*args, *kwargs.values()])
        from_host = [each for each in inputs if id(each) in self.on_host]
        # Python's numbers and lists become tensors through lift_fresh.
        if operation is aten.lift_fresh.default or (inputs and len(from_host) == len(inputs)):
            self.on_host |= {id(each): each for each in _tensors(result)}
        else:
            _check(operation, args, kwargs, from_host)
            self.add(operation, args, kwargs, result)
        return result

    def add(self, operation, args, kwargs, result):
        def slotted(value):
            if isinstance(value, (list, tuple)):
                return [slotted(each) for each in value]
            return self.slots.get(id(value), value)

        self.steps.append((operation, slotted(args), {k: slotted(v) for k, v in kwargs.items()}))
        for tensor in _tensors(result):
            self.slots[id(tensor)] = _Slot(len(self._made))
            self._made.append(tensor)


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
            with recorder.paused():  # Only on the CPU does this read its input, to check it.
                result = function(*args, **kwargs)
            recorder.add(function, args, kwargs, result)
            return result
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
