"""The Python that a model's forward pass can reach, found from the names that its code uses.

A replay runs none of it. So all of it must come from packages that keep no state there, and each
name must go on meaning what it meant at the capture. The user may vouch for other code, but only
for a module's: elsewhere a graph may run its own code in place of a patch.
"""

import collections
import dis
import functools
import inspect
import itertools
import os
import sys
import types
from typing import Any

import torch
import transformers
from transformers import cache_utils
from transformers.utils.generic import GeneralInterface

from ..._runtime import names_in
from . import NO_REMEDY, TRUST, wrappers
from .cache_layers import LAYER_KINDS

CONTAINERS = dict, list, tuple, set, collections.deque
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]
# transformers and PEFT leave these hooks behind. They change no value, so a graph goes without.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
_TRUSTED_PACKAGES = {
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "kernels",
    "numpy",
    "packaging",
}
_STANDARD = sys.stdlib_module_names - {"unittest"}  # A mock can run any code.
# The search follows the names in these modules' functions. Other trusted code only supports them.
_MODEL_CODE = (
    *("transformers.models.", "transformers.activations", "transformers.modeling_layers"),
    *("transformers.masking_utils", "transformers.modeling_rope_utils", "transformers.cache_utils"),
    *("transformers.pytorch_utils", "transformers.integrations.sdpa", "peft.tuners."),
    *("transformers.integrations.moe", "torch.nn.modules.", "torch.nn.functional"),
    "bitsandbytes.nn.modules",
)
# A plain step calls these methods of the model, and a graph does not.
_GENERATION_METHODS = {
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_reorder_cache")
}
# A plain step calls these methods, some of them on the classes that a `FixedCache` replaces.
_ENTRY_POINTS = {"forward", "__call__", "_call_impl", "update", "get_mask_sizes", "reorder_cache"}
_ENTRY_POINTS |= _GENERATION_METHODS
_OTHER_CLASSES = {torch.Tensor, cache_utils.DynamicCache, cache_utils.EncoderDecoderCache}
_OTHER_CLASSES |= LAYER_KINDS
# In a forward pass these names belong to tensors, as `to` does, and not to modules.
_MODULE_METHODS = vars(torch.nn.Module).keys() - _ENTRY_POINTS


def origin(thing: Any) -> str:
    """Names the module that defines a function, a class or an object's class."""
    thing = getattr(thing, "__func__", thing) if isinstance(thing, types.MethodType) else thing
    if isinstance(thing, types.FunctionType):
        # functools.wraps copies `__module__`, and exec can borrow a module's globals.
        name, file = thing.__globals__.get("__name__", ""), thing.__code__.co_filename
        own = thing.__globals__.get("__file__") or file
        is_own = os.path.basename(file) == os.path.basename(own) or file.startswith("<frozen")
        return str(name if is_own else file)
    kind = type(thing).__module__
    if isinstance(thing, (type, types.BuiltinFunctionType)) or kind.startswith("_cython"):
        return str(thing.__module__ or "builtins")
    return kind


def inner_origin(function: Any) -> str:
    """Returns the `origin` of the function inside any decorators of the trusted packages."""
    return origin(inspect.unwrap(function, stop=lambda each: not is_trusted(each)))


def is_from_generation_mixin(method: Any) -> bool:
    return inner_origin(method) == "transformers.generation.utils"


def is_trusted(thing: Any) -> bool:
    return is_trusted_module(origin(thing))


def is_trusted_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package in _TRUSTED_PACKAGES or package in _STANDARD


def is_from_peft(function: Any) -> bool:
    """Says whether PEFT has set this hook or patch, in which case the user cannot remove it."""
    return origin(getattr(function, "func", function)).startswith("peft.")


def is_hub_kernel(module: Any) -> bool:
    """Says whether transformers has replaced the module's `forward` by a kernel from the Hub."""
    repository, forward = vars(module).get("_kernel_repo"), vars(module).get("forward")
    name = f"{getattr(repository, 'layer_name', '')}.forward"
    return "kernels-community/" in str(repository) and getattr(forward, "__qualname__", "") == name


def needed_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    """Leaves out those of a module's hooks that change no value."""
    return {
        key: hook
        for key, hook in hooks.items()
        if not (getattr(hook, "__name__", "") in _HARMLESS_HOOKS and is_trusted(hook))
    }


def variables(function: Any) -> dict[str, Any]:
    """Returns a function's globals, its closure and, under names with "=", its defaults."""
    scope = function.__globals__
    found = {name: scope[name] for name in _globals_in(function.__code__) if name in scope}
    defaults = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    return found | wrappers.closure(function) | {f"={key}": value for key, value in defaults}


class ReachableCode:
    """Finds a model's code. `names` lists the attributes that this code uses."""

    def __init__(self, model: Any, trust: bool) -> None:
        self.names: set[str] = set(_ENTRY_POINTS)
        self.refusal: tuple[str, str] | None = None  # This says why the code cannot replay, if so.
        self.containers: list[dict[Any, Any]] = []  # The code reads these outside the model.
        self.vouched: list[Any] = []  # These are the user's functions, classes and objects.
        self._trust, self._modules = trust, {*map(id, model.modules())}
        self._bindings: dict[tuple[Any, str], Any] = {}
        self._seen: dict[tuple[int, bool], Any] = {}
        self._objects: list[tuple[str, Any]] = []
        self._classes = set(_OTHER_CLASSES)
        self._implementations = {
            getattr(config, f"_{kind}_implementation")
            for module in model.modules()
            if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig)
            for kind in ("attn", "experts")
        }

        self._bind(torch.nn.functional, "scaled_dot_product_attention")
        for name, module in model.named_modules():
            self._visit(module, name or "model")
        hooks = GLOBAL_HOOKS + [vars(each)[name] for each in model.modules() for name in HOOKS]
        for each in filter(None, hooks):
            self._visit(needed_hooks(each), "a forward hook", may_vouch=True)
        done = None  # Code leads to names, and names to more code, so repeat until none is new.
        while done != (size := (len(self.names), len(self._objects))):
            done = size
            self._visit_attributes()
        self._owners, self._attributes = zip(*self._bindings, strict=True)
        self._values = list(self._bindings.values())
        del self._seen, self._objects, self._bindings  # The first two refer to the model.

    def is_unchanged(self) -> bool:
        values = list(map(getattr, self._owners, self._attributes, itertools.repeat(None)))
        try:
            return values == self._values
        except (RuntimeError, ValueError):  # A value is now an array, which has no truth value.
            return False

    def _visit_attributes(self) -> None:
        """Looks up each name that the code uses, on every class and object found so far."""
        for kind in list(self._classes):
            is_module = issubclass(kind, torch.nn.Module)
            names = self.names - _MODULE_METHODS if is_module else self.names
            for base in kind.__mro__[:-1]:
                for name in names & vars(base).keys():
                    self._bindings[kind, name] = getattr(kind, name, None)
                    self._bindings[base, name] = getattr(base, name, None)
                    may_vouch = kind not in _OTHER_CLASSES and name not in _GENERATION_METHODS
                    self._visit(vars(base)[name], f"{base.__name__}.{name}", may_vouch)
        for label, thing in list(self._objects):
            for name in self.names & vars(thing).keys():
                value = vars(thing)[name]
                if name == "forward" and is_hub_kernel(thing):
                    self._check_hub_kernel(thing, label)
                elif callable(getattr(type(thing), name, None)):
                    self._check_override(thing, name, f"{label}.{name}")
                else:
                    self._visit(value, f"{label}.{name}", may_vouch=True)

    def _check_override(self, thing: Any, name: str, label: str) -> None:
        value = wrappers.unwrap(vars(thing)[name]).inner if name == "forward" else vars(thing)[name]
        if wrappers.is_own_method(value, thing, name):
            return
        function = getattr(value, "func", value)
        may_vouch = name not in _GENERATION_METHODS and not is_from_peft(function)
        if may_vouch and self._trust:
            self._visit(value, label, may_vouch)
        else:
            self._refuse(label, function, may_vouch)

    def _check_hub_kernel(self, module: Any, label: str) -> None:
        """The graph runs the class's own `forward`, which must be the one the kernel replaced."""
        kind: Any = next(each for each in type(module).__mro__ if "forward" in vars(each))
        name = getattr(inspect.unwrap(kind.forward), "__qualname__", "")
        if not (name == f"{kind.__qualname__}.forward" and hasattr(kind, "kernel_layer_name")):
            cause = f"{label} runs a kernel from the Hub in place of a forward that has changed"
            remedy = "Load it with use_kernels=False to get the graph"
            self.refusal = self.refusal or (cause, remedy)

    def _bind(self, module: Any, name: str) -> Any:
        value = self._bindings[module, name] = vars(module)[name]
        self._visit(value, f"{module.__name__}.{name}")
        return value

    def _visit(self, thing: Any, label: str, may_vouch: bool = False) -> None:
        """`may_vouch` says that a graph runs `thing` as it is, so the user may vouch for it."""
        is_part = isinstance(thing, (torch.nn.Module, transformers.PreTrainedConfig))
        may_vouch |= is_part
        if (id(thing), may_vouch) in self._seen or isinstance(
            thing, (types.ModuleType, torch.Tensor)
        ):
            return
        self._seen[id(thing), may_vouch] = thing
        is_known = is_trusted(thing)
        if not (is_known or (may_vouch and self._trust)):
            self._refuse(label, thing, may_vouch)
        elif isinstance(thing, GeneralInterface):
            self.containers += thing._local_mapping, thing._global_mapping
            for key in self._implementations & {*thing}:
                self._visit(thing[key], f"{key!r} in {type(thing).__name__}")
        elif is_part:
            if isinstance(thing, torch.nn.Module) and id(thing) not in self._modules:
                self.containers.append(vars(thing))
            if not is_known:
                self.vouched.append(type(thing))
            self._classes.add(type(thing))
            self._objects.append((label, thing))
        else:
            for part in parts(thing):
                self._visit(part, label, may_vouch)
            if not is_known:
                self._visit_vouched(thing, label)
            elif isinstance(thing, types.FunctionType):
                self._visit_function(thing)
            elif isinstance(thing, functools.partial) and not is_trusted(thing.func):
                self.vouched.append(thing)

    def _visit_vouched(self, thing: Any, label: str) -> None:
        """Finds the code and the modules that the user's code leads to."""
        self.vouched.append(thing)
        if isinstance(thing, types.FunctionType):
            self.names |= attributes_in(thing.__code__) | variables(thing).keys()
            self._visit(variables(thing), label, may_vouch=True)
        elif hasattr(thing, "__dict__") and not isinstance(thing, (type, types.MethodType)):
            self._classes.add(type(thing))
            self._objects.append((label, thing))

    def _visit_function(self, function: Any) -> None:
        self._bindings[function, "__code__"] = function.__code__
        home = origin(function)
        if not home.startswith(_MODEL_CODE) or home == "torch.nn.modules.module":
            return
        names = set(names_in(function.__code__))
        self.names |= attributes_in(function.__code__)
        # With the names `torch`, `nn` and `functional`, this reaches torch.nn.functional.
        modules = [sys.modules[home]]
        for module in modules:
            for name in names & vars(module).keys():
                value = self._bind(module, name)
                if isinstance(value, types.ModuleType) and value not in modules:
                    modules.append(value)

    def _refuse(self, label: str, thing: Any, may_vouch: bool) -> None:
        remedy = "A graph would not run that code, so undo the patch to get one"
        remedy = TRUST if may_vouch else remedy
        cause = f"{label} is replaced by code from {origin(thing)}"
        self.refusal = self.refusal or (cause, NO_REMEDY if is_from_peft(thing) else remedy)


@functools.cache
def attributes_in(code: types.CodeType) -> set[str]:
    """Lists the attributes that the code uses, and the strings that it may pass to `getattr`."""
    names = set()
    for each in dis.get_instructions(code):
        if isinstance(each.argval, types.CodeType):
            names |= attributes_in(each.argval)
        elif isinstance(each.argval, str) and each.opname.endswith(("ATTR", "METHOD", "CONST")):
            names.add(each.argval)
    return names


@functools.cache
def _globals_in(code: types.CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return names.union(*map(_globals_in, inner))


def parts(thing: Any) -> list[Any]:
    """Lists what a container holds, or what a wrapper calls."""
    if isinstance(thing, CONTAINERS):
        return list(thing.values() if isinstance(thing, dict) else thing)
    if isinstance(thing, functools.partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, (staticmethod, classmethod)):
        return [thing.__func__]
    if isinstance(thing, property):
        return [thing.fget]
    if isinstance(thing, types.FunctionType):
        cells = wrappers.closure(thing).values()
        return [each for each in cells if callable(each) or isinstance(each, GeneralInterface)]
    return [vars(thing).get("__wrapped__")] if hasattr(type(thing), "cache_info") else []
