"""Whether a model is still what its graphs took it for."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
import transformers

_GLOBAL = torch.nn.modules.module
# The part of a module's own bookkeeping that its forward pass does not read.
_UNREAD = vars(torch.nn.Module()).keys() - {
    *("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
}


class Snapshot:
    """All that a graph takes as constant: the modules, their settings and their tensors' addresses.

    A tensor's values are left out, since a graph reads those anew. Every call checks this, so the
    model is walked once, for its containers, and a check only compares what they hold by identity.
    """

    def __init__(self, model: Any) -> None:
        self._dicts: list[Any] = [_GLOBAL._global_forward_hooks, _GLOBAL._global_forward_pre_hooks]
        self._sequences: list[Any] = []
        self._walk(_fields(model), {id(model)})
        values = self._values(model)
        # What is freed could pass its identity to a successor. Tensors have their addresses.
        kinds = (int, float, str, torch.nn.Module, transformers.PreTrainedConfig)
        self._held = [each for each in values if isinstance(each, kinds) and each is not model]
        self._classes = {type(each) for each in model.modules()}
        self._tensors = [
            i for i, each in enumerate(values) if type(each) in (torch.Tensor, torch.nn.Parameter)
        ]
        self._marks = self._identities(values), self._addresses(values)

    def matches(self, model: Any) -> bool:
        values, (identities, addresses) = self._values(model), self._marks
        return self._identities(values) == identities and self._addresses(values) == addresses

    def _walk(self, thing: Any, seen: set[int]) -> None:
        if isinstance(thing, dict):
            thing = [value for key, value in thing.items() if key not in _UNREAD]
        for each in thing:
            if isinstance(each, (torch.nn.Module, transformers.PreTrainedConfig)):
                each = None if id(each) in seen else vars(each)
            if isinstance(each, (dict, list, tuple, set)) and id(each) not in seen:
                seen.add(id(each))
                (self._dicts if isinstance(each, dict) else self._sequences).append(each)
                self._walk(each, seen)

    def _values(self, model: Any) -> list[Any]:
        dicts = [_fields(model), *self._dicts]
        return [*chain(*map(dict.values, dicts), *self._sequences)]

    def _identities(self, values: list[Any]) -> list[Any]:
        sizes = map(len, self._dicts + self._sequences)
        forwards = [each.forward for each in self._classes]
        return [*map(id, values), *map(type, values), *sizes, *forwards]

    def _addresses(self, values: list[Any]) -> list[Any]:
        tensors = map(values.__getitem__, self._tensors)
        return [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]


def _fields(model: Any) -> dict[str, Any]:
    """Read anew each time, since one may refer to the model, which must be free to go."""
    return {name: value for name, value in vars(model).items() if name != "generation_config"}
