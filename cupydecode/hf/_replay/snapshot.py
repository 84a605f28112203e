"""Tells whether a model has changed since its graphs were captured."""

import operator
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers

from . import CannotReplay, wrappers
from .reachable_code import CONTAINERS, GLOBAL_HOOKS, HOOKS, ReachableCode, needed_hooks
from .user_data import UserData

DISPATCHER = "_cupydecode"  # An enabled model keeps all of our state in this attribute.
ACTIVE_ADAPTERS = "_active_adapter"  # PEFT's layers list their adapters' names in this attribute.

# A forward pass does not read these attributes, which torch gives to every module.
_UNREAD = vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# Training, PEFT, Qwen-VL's prefill and the choice of kernels from the Hub make these attributes
# anew. Of them a graph needs only `forward` and the active adapters, which are compared by value.
_REMADE = {
    *("_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"),
    *("forward", "_original_forward", "_kernel_repo", "rope_deltas", ACTIVE_ADAPTERS),
}
_LEFT_OUT_OF_MODEL = _REMADE | {"generation_config", DISPATCHER}
_MAX_VALUES = 4096  # A larger CPU tensor is compared by its count of writes, not by its values.


class ModelSnapshot:
    """Records all that a graph takes as constant: code, modules, settings and tensors' addresses.

    A graph reads the values of the tensors on its device anew, so those are left out. The model is
    walked once, for its containers, and a check only compares what they hold by identity.
    """

    def __init__(
        self, model: Any, device: Any, trust: bool, on_free: Callable[[Any], None]
    ) -> None:
        """`on_free` is called when a tensor's memory is freed, as when the model leaves the GPU."""
        self.code = ReachableCode(model, trust)
        self._user_data = data = UserData(model, self.code.vouched)
        self._dicts: list[Any] = []
        self._sequences: list[Any] = []
        self._partly_remade: list[dict[str, Any]] = []  # These have some of the keys in `_REMADE`.
        self._hooks: list[dict[int, Any]] = [*GLOBAL_HOOKS]
        seen = {id(vars(model))}
        for each in _fields(model), self.code.containers, data.containers, data.values():
            self._walk(each, seen)

        values = self._values(model)
        # Holding an object keeps a new one from getting its id. A tensor is told by its address.
        self._held = [each for each in values if not torch.is_tensor(each) and each is not model]
        self._keys = [*chain(*self._dicts)]
        self._tensors = [i for i, each in enumerate(values) if torch.is_tensor(each)]
        if not all(has_storage(values[i]) for i in self._tensors):
            raise CannotReplay("it holds a sparse or uninitialised tensor")
        self._subclassed = [i for i in self._tensors if _is_subclassed(values[i])]
        self._on_host = [i for i in self._tensors if values[i].is_cpu and device.type != "cpu"]
        self._on_host += [i for i, each in enumerate(values) if isinstance(each, np.ndarray)]
        self._recorded = self._settings(model), self._identities(values), self._contents(values)
        self._storages = [
            weakref.ref(values[i].untyped_storage(), on_free)
            for i in self._tensors
            if values[i].device == device
        ]

    def matches(self, model: Any) -> bool:
        settings, identities, contents = self._recorded
        return (
            self._settings(model) == settings
            and self._identities(values := self._values(model)) == identities
            and all(map(operator.is_, chain(*self._dicts), self._keys))
            and self._contents(values) == contents
            and self.code.is_unchanged()
        )

    def storages(self) -> list[Any]:
        """Returns the model's memory that its graphs read. Hold this while they replay."""
        return [each() for each in self._storages]

    def _walk(self, thing: Any, seen: set[int], in_tensor: bool = False) -> None:
        """A subclass of tensor keeps its values and scales in attributes, at any depth."""
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        is_module = _is_modules_dict(thing)
        for key, each in items:
            if is_module and key in HOOKS:
                self._hooks.append(each)
            if is_module and (key in _UNREAD or key in _REMADE):
                continue
            is_part = isinstance(each, (torch.nn.Module, transformers.PreTrainedConfig))
            is_subclassed = _is_subclassed(each)
            is_read = in_tensor or key in self.code.names
            if is_part or is_subclassed or (is_read and _holds_settings(each)):
                each = vars(each)
            if isinstance(each, CONTAINERS) and id(each) not in seen:
                seen.add(id(each))
                if not isinstance(each, dict):
                    self._sequences.append(each)
                elif _is_modules_dict(each) and _REMADE & each.keys():
                    self._partly_remade.append(each)
                else:
                    self._dicts.append(each)
                self._walk(each, seen, is_subclassed or (in_tensor and not is_part))

    def _settings(self, model: Any) -> list[Any]:
        """Returns what is compared by value."""
        forward, casts = wrappers.unwrap(model.forward)
        is_own = wrappers.is_own_method(forward, model, "forward")
        adapters = [repr(each.get(ACTIVE_ADAPTERS)) for each in self._partly_remade]
        inner_forwards = [each.get("forward") for each in self._partly_remade]
        return [None if is_own else forward, casts, adapters, inner_forwards]

    def _values(self, model: Any) -> list[Any]:
        dicts = map(dict.values, [_fields(model), *self._dicts])
        values = [*chain(*dicts, *self._sequences), *self._user_data.values()]
        values += [v for each in self._partly_remade for k, v in each.items() if k not in _REMADE]
        for hooks in filter(None, self._hooks):
            if needed := needed_hooks(hooks):
                values += hooks, *needed.values()
        return values

    def _identities(self, values: list[Any]) -> list[Any]:
        return [*map(id, values), *map(type, values), *map(len, self._dicts + self._sequences)]

    def _contents(self, values: list[Any]) -> list[Any]:
        tensors = map(values.__getitem__, self._tensors)
        with torch._C.DisableTorchFunctionSubclass():  # A subclass's own Python would be slow.
            found = [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]
        # `to` gives a subclass other attributes, although it stays the same object.
        attributes = [id(vars(values[i])) for i in self._subclassed]
        return [found, attributes, [_host_values(values[i]) for i in self._on_host]]


def has_storage(tensor: Any) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided


def _fields(model: Any) -> dict[str, Any]:
    """Returns the model's attributes. A snapshot that stored them would keep the model alive."""
    return {k: v for k, v in vars(model).items() if k not in _LEFT_OUT_OF_MODEL}


def _is_modules_dict(thing: Any) -> bool:
    """Says whether `thing` holds a module's attributes. In other dictionaries, any key is data."""
    return isinstance(thing, dict) and "_modules" in thing


def _is_subclassed(thing: Any) -> bool:
    return torch.is_tensor(thing) and type(thing) not in (torch.Tensor, torch.nn.Parameter)


def _holds_settings(thing: Any) -> bool:
    """Says whether `thing` is a plain object, whose attributes may hold settings."""
    is_special = callable(thing) or isinstance(thing, (torch.Tensor, dict, type(torch)))
    return hasattr(thing, "__dict__") and not is_special


def _host_values(array: Any) -> Any:
    """Returns a host array's values, which a kernel takes as arguments and a graph freezes."""
    if isinstance(array, np.ndarray):
        return array.tobytes()
    if array.numel() <= _MAX_VALUES:
        return repr(array.tolist())  # As a number, NaN would not equal itself.
    return array.is_inference() or array._version
