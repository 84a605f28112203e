"""The data that the user's own code can read, if they have vouched for that code.

A graph freezes that data's numbers and its tensors' addresses, as it does the model's. The data may
lie in any kind of object, so each check walks it anew.
"""

import types
from typing import Any

import torch

from .reachable_code import (
    ReachableCode,
    attributes_in,
    is_trusted,
    is_trusted_module,
    parts,
    variables,
)

_HOLD_NOTHING = {type(None), bool, int, float, str, bytes, torch.Tensor, torch.nn.Parameter}


class UserData:
    def __init__(self, model: Any, code: ReachableCode) -> None:
        self._modules = code.module_ids  # `ModelSnapshot` records what these hold.
        self._names: set[str] = set()  # The user's code reads attributes of these names.
        self._roots = code.vouched
        count = -1  # Names lead to more code, and code to more names.
        while self._roots and count < (count := len(self._names)):
            attached = [value for each in model.modules() for value in self._named(vars(each))]
            self._roots = code.vouched + [each for each in attached if not torch.is_tensor(each)]
            self.values()

    def values(self) -> list[Any]:
        """Lists what each object holds, in an order that stays the same while the data does."""
        found: list[Any] = []
        pending, seen = list(self._roots), set()
        while pending:
            if id(thing := pending.pop()) not in seen and id(thing) not in self._modules:
                seen.add(id(thing))
                held, read = self._contents(thing)
                found += (*held, *read, None)
                pending += [each for each in read if type(each) not in _HOLD_NOTHING]
        return found

    def _contents(self, thing: Any) -> tuple[list[Any], list[Any]]:
        """Returns the values to compare, and those to look into as well."""
        if isinstance(thing, types.FunctionType):
            if is_trusted(thing):
                return [], parts(thing)
            self._names |= attributes_in(thing.__code__)
            return [thing.__code__], [*variables(thing).values()]
        if isinstance(thing, types.ModuleType):
            return [], [] if is_trusted_module(thing.__name__) else self._named(vars(thing))
        if isinstance(thing, type):
            own = (vars(base) for base in thing.__mro__ if not is_trusted(base))
            return [], [value for fields in own for value in self._named(fields)]
        fields = {**getattr(thing, "__dict__", {}), **_slots(thing)}
        # Torch's own code reads a module's weights, and the values inside a subclass of tensor.
        reads_all = isinstance(thing, (torch.nn.Module, torch.Tensor))
        read = [*fields.values()] if reads_all else self._named(fields)
        keys = thing if isinstance(thing, dict) else ()
        return [*keys, *fields.values()], [type(thing), *parts(thing), *read]

    def _named(self, fields: Any) -> list[Any]:
        return [value for name, value in fields.items() if name in self._names]


def _slots(thing: Any) -> dict[str, Any]:
    classes = (vars(base) for base in type(thing).__mro__ if "__slots__" in vars(base))
    return {
        name: getattr(thing, name, None)
        for fields in classes
        for name, value in fields.items()
        if isinstance(value, types.MemberDescriptorType)
    }
