"""Tells whether a model has changed since its graphs were captured."""

import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers

from .reachable_code import ReachableCode

DISPATCHER = "_cupydecode"  # An enabled model keeps all of our state in this attribute.

_GLOBAL = torch.nn.modules.module
# A forward pass does not read these attributes, which torch gives to every module.
_UNREAD = vars(torch.nn.Module()).keys() - {
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
}
_MAX_VALUES = 4096  # A larger CPU tensor is compared by its count of writes, not by its values.


class ModelSnapshot:
    """Records all that a graph takes as constant: code, modules, settings and tensors' addresses.

    A graph reads the values of the tensors on its device anew, so those are left out. The model is
    walked once, for its containers, and a check only compares what they hold by identity.
    """

    def __init__(self, model: Any, device: Any, on_free: Callable[[Any], None]) -> None:
        """`on_free` is called when a tensor's memory is freed, as when the model leaves the GPU."""
        self.code = ReachableCode(model)
        self._dicts: list[Any] = [_GLOBAL._global_forward_hooks, _GLOBAL._global_forward_pre_hooks]
        self._dicts += self.code.containers
        self._sequences: list[Any] = []
        self._walk(_fields(model), {id(vars(model))})

        values = self._values(model)
        # Holding an object keeps a new one from getting its id. A tensor is told by its address.
        self._held = [each for each in values if not torch.is_tensor(each) and each is not model]
        self._tensors = [
            i for i, each in enumerate(values) if type(each) in (torch.Tensor, torch.nn.Parameter)
        ]
        self._on_host = [i for i in self._tensors if values[i].is_cpu and device.type != "cpu"]
        self._on_host += [i for i, each in enumerate(values) if isinstance(each, np.ndarray)]
        self._recorded = self._identities(values), self._contents(values)
        self._storages = [
            weakref.ref(values[i].untyped_storage(), on_free)
            for i in self._tensors
            if values[i].device == device
        ]

    def matches(self, model: Any) -> bool:
        values, (identities, contents) = self._values(model), self._recorded
        return (
            self._identities(values) == identities
            and self._contents(values) == contents
            and self.code.is_unchanged()
        )

    def storages(self) -> list[Any]:
        """Returns the model's memory that its graphs read. Hold this while they replay."""
        return [each() for each in self._storages]

    def _walk(self, thing: Any, seen: set[int]) -> None:
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        for key, each in items:
            if key in _UNREAD:
                continue
            if isinstance(each, (torch.nn.Module, transformers.PreTrainedConfig)) or (
                key in self.code.names and _holds_settings(each)
            ):
                each = vars(each)
            if isinstance(each, (dict, list, tuple, set)) and id(each) not in seen:
                seen.add(id(each))
                (self._dicts if isinstance(each, dict) else self._sequences).append(each)
                self._walk(each, seen)

    def _values(self, model: Any) -> list[Any]:
        dicts = [_fields(model), *self._dicts]
        return [*chain(*map(dict.values, dicts), *self._sequences)]

    def _identities(self, values: list[Any]) -> list[Any]:
        return [*map(id, values), *map(type, values), *map(len, self._dicts + self._sequences)]

    def _contents(self, values: list[Any]) -> list[Any]:
        tensors = map(values.__getitem__, self._tensors)
        addresses = [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]
        return addresses + [_host_values(values[i]) for i in self._on_host]


def _fields(model: Any) -> dict[str, Any]:
    """Returns the model's attributes. A snapshot that stored them would keep the model alive."""
    return {k: v for k, v in vars(model).items() if k not in ("generation_config", DISPATCHER)}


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
