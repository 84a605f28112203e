"""Finds the data that the user's own code can read, if they have vouched for that code.

A graph freezes that data's numbers and its tensors' addresses, just as it does the model's.
"""

import functools
import types
from collections.abc import Mapping
from typing import Any

import torch

from .reachable_code import (
    CONTAINERS,
    attributes_in,
    is_trusted,
    is_trusted_module,
    parts,
    variables,
)

_HOLD_NOTHING = {type(None), bool, int, float, str, bytes, torch.Tensor, torch.nn.Parameter}
# Python calls the other special methods, such as `__getitem__`, from code that does not name them.
_NOT_IN_A_STEP = {"__init__", "__post_init__", "__new__", "__repr__", "__str__", "__setstate__"}


class UserData:
    """A snapshot must compare what `containers` hold, and what `values` returns."""

    def __init__(self, model: Any, vouched: list[Any]) -> None:
        self.containers: list[Any] = []
        self._functions: list[Any] = []
        self._namespaces: list[Mapping[str, Any]] = []  # These belong to classes and to files.
        self._slots: list[tuple[Any, str]] = []
        self._names = {"forward"}  # The user's code reads attributes of these names.
        count = 0
        while vouched and count < len(self._names):  # Names lead to more code, and code to names.
            count = len(self._names)
            self._search([model, *vouched])

    def values(self) -> list[Any]:
        found = [value for each in self._functions for value in variables(each).values()]
        found += [each.__code__ for each in self._functions]
        found += [value for each in self._namespaces for value in self._named(each)]
        return found + [getattr(owner, name, None) for owner, name in self._slots]

    def _search(self, pending: list[Any]) -> None:
        self.containers, self._functions, self._namespaces, self._slots = [], [], [], []
        seen = {}
        while pending:
            if type(thing := pending.pop()) not in _HOLD_NOTHING and id(thing) not in seen:
                seen[id(thing)] = thing
                pending += self._note(thing)

    def _note(self, thing: Any) -> list[Any]:
        """Notes where `thing` keeps data, and returns what the code can reach from there."""
        if type(thing) in CONTAINERS:
            self.containers.append(thing)
            return parts(thing)
        if isinstance(thing, types.FunctionType):
            if is_trusted(thing):  # It may be a decorator around one of the user's functions.
                return [each for each in parts(thing) if isinstance(each, types.FunctionType)]
            self._functions.append(thing)
            self._names |= attributes_in(thing.__code__)
            return [*variables(thing).values()]
        if isinstance(thing, (type, types.ModuleType)):
            self._namespaces += (own := _own_namespaces(thing))
            return [value for each in own for value in self._named(each)]
        if isinstance(thing, torch.nn.Module):  # The snapshot already compares its attributes.
            fields = {name: value for name, value in vars(thing).items() if name != "forward"}
            return [type(thing), *thing.children(), *self._named(fields)]
        return self._note_object(thing)

    def _note_object(self, thing: Any) -> list[Any]:
        fields, slots = getattr(thing, "__dict__", {}), _slot_names(type(thing))
        self._slots += [(thing, name) for name in slots]
        self.containers.append(fields)
        if isinstance(thing, functools.partial):
            self.containers += thing.args, thing.keywords
        elif isinstance(thing, CONTAINERS):
            self.containers.append(thing)
        fields = {**fields, **{name: getattr(thing, name, None) for name in slots}}
        # A library's mapping, such as a UserDict, reads its fields in code that is not searched.
        read = fields.values() if isinstance(thing, Mapping) else self._named(fields)
        return [type(thing), *parts(thing), *read]

    def _named(self, fields: Mapping[str, Any]) -> list[Any]:
        return [
            value
            for name, value in fields.items()
            if name in self._names or (_is_special(name) and isinstance(value, types.FunctionType))
        ]


def _is_special(name: str) -> bool:
    return str(name).startswith("__") and name not in _NOT_IN_A_STEP


def _own_namespaces(thing: Any) -> list[Mapping[str, Any]]:
    """Takes a class or a Python module, and leaves out what the trusted packages define."""
    if isinstance(thing, type):
        return [vars(base) for base in thing.__mro__ if not is_trusted(base)]
    return [] if is_trusted_module(thing.__name__) else [vars(thing)]


def _slot_names(kind: type) -> list[str]:
    namespaces = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for each in namespaces for member in each.items())
    return [name for name, value in members if isinstance(value, types.MemberDescriptorType)]
