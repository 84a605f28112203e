"""The copy of a model that is captured. Only here do a graph's modules differ from the model's."""

import copy
import functools
import types
from typing import Any

import transformers

from . import CannotReplay, attention, position_tables, wrappers
from .reachable_code import HOOKS, is_hub_kernel, is_trusted, needed_hooks, variables
from .snapshot import ACTIVE_ADAPTERS, DISPATCHER

_FUNCTIONS = types.FunctionType, types.MethodType, functools.partial


def copy_for_capture(model: Any, experts: str | None) -> Any:
    """Copies the modules but not the weights, and gives them attention that suits a `FixedCache`.

    `experts` replaces their implementation. Changing the model itself would show in other threads.
    """
    configs: dict[int, Any] = {}
    copies: dict[int, tuple[Any, Any]] = {}  # Each module or function is paired with its copy.

    def copy_config(config: Any) -> Any:
        if id(config) not in configs:
            clone = configs[id(config)] = copy.deepcopy(config)
            clone._attn_implementation = attention.replacement_for(config._attn_implementation)
            clone._experts_implementation = experts or config._experts_implementation
        return configs[id(config)]

    def copy_module(module: Any) -> Any:
        if id(module) in copies:
            return copies[id(module)][1]
        clone = object.__new__(type(module))
        copies[id(module)] = module, clone
        for name, value in vars(module).items():
            if not (name == DISPATCHER or "_compiled_call" in name):
                vars(clone)[name] = copy.copy(value) if name == ACTIVE_ADAPTERS else value
        for name in {"_modules", "_kernel_funcs"} & vars(module).keys():
            members = vars(module)[name].items()
            vars(clone)[name] = {k: v if v is None else copy_module(v) for k, v in members}
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            clone.config = copy_config(config)
        return clone

    root = copy_module(model)
    for module, clone in list(copies.values()):
        _copy_code(module, vars(clone), copies)
        if position_tables.is_growing_table(module):
            clone.forward = position_tables.without_growth(clone.forward)
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and _has_unknown_forward(module):
            _require_use_of_copy(copies[id(module)][1])
    copies.clear()  # It lies in a cycle with `copy_module`, and would keep the weights alive.
    return root


def _copy_code(module: Any, fields: dict[str, Any], copies: dict[int, tuple[Any, Any]]) -> None:
    """Points the hooks and functions among a copy's `fields` at the copy of the model."""
    for name, value in fields.items():
        if name in HOOKS:
            fields[name] = {k: _redirect(hook, copies) for k, hook in needed_hooks(value).items()}
        elif isinstance(value, _FUNCTIONS):
            fields[name] = _redirect(value, copies)
    # The copy then has its class's method, which is torch's code in place of a kernel from the Hub.
    if is_hub_kernel(module) or wrappers.is_own_method(module.forward, module, "forward"):
        fields.pop("forward", None)


def _redirect(thing: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    """Returns a function that uses the copies wherever `thing` uses the model's own modules."""
    if id(thing) in copies:
        return copies[id(thing)][1]
    if not isinstance(thing, _FUNCTIONS):
        return thing
    copies[id(thing)] = thing, thing  # This ends the search in a function that calls itself.
    redirect = functools.partial(_redirect, copies=copies)
    inner, casts = wrappers.unwrap(thing)
    if inner is not thing:
        new = wrappers.wrap(redirect(inner), casts)
    elif isinstance(thing, types.MethodType):
        new = types.MethodType(redirect(thing.__func__), redirect(thing.__self__))
    elif isinstance(thing, functools.partial):
        keywords = {name: redirect(value) for name, value in thing.keywords.items()}
        new = functools.partial(redirect(thing.func), *map(redirect, thing.args), **keywords)
    else:
        old = wrappers.closure(thing) if is_trusted(thing) else variables(thing)
        changes = {k: value for k in old if (value := redirect(old[k])) is not old[k]}
        new = _with_variables(thing, changes) if changes else thing
    copies[id(thing)] = thing, new
    return new


def _with_variables(function: Any, changes: dict[str, Any]) -> Any:
    """Copies a function, with other values for some of the names that `variables` gives."""
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    new = types.FunctionType(
        code,
        scope | changes if changes.keys() & scope.keys() else scope,
        closure=tuple(types.CellType(changes[k]) if k in changes else cell for k, cell in cells),
    )
    defaults = enumerate(function.__defaults__ or ())
    new.__defaults__ = tuple(changes.get(f"={i}", value) for i, value in defaults)
    keywords = (function.__kwdefaults__ or {}).items()
    new.__kwdefaults__ = {name: changes.get(f"={name}", value) for name, value in keywords}
    return functools.update_wrapper(new, function)


def _has_unknown_forward(module: Any) -> bool:
    return not wrappers.is_own_method(wrappers.unwrap(module.forward).inner, module, "forward")


def _require_use_of_copy(clone: Any) -> None:
    """Refuses a `forward` that reaches the model itself, whose masks do not suit a `FixedCache`."""
    forward, was_used = clone.forward, False

    def checked_forward(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not was_used:
            raise CannotReplay(
                f"the forward of {type(clone).__name__} reaches its modules through another object",
                "Make it a method that reaches them through self to get the graph",
            )
        return output

    def note_use(*_: Any) -> None:
        nonlocal was_used
        was_used = True

    clone.forward = checked_forward
    for child in clone.children():
        child._forward_pre_hooks[-1] = note_use
