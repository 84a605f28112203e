"""Find the arrays that a graph must keep alive, since it knows them only by address."""

import gc
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

# If a thread's current public call is being captured, this has the list of what the graph keeps.
CAPTURED: dict[int, list[Any]] = {}


class Opaque:
    """An object whose arrays `arrays_in` leaves out."""


_NOT_FOLLOWED = types.ModuleType, types.FrameType, Opaque
# These libraries' globals and classes hold none of the caller's arrays, but lead to many others.
_LIBRARIES = sys.stdlib_module_names | {"cupy", "cupyx", "cupydecode", "numpy", "torch"}


def keep_call(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """If a public call was captured, its graph keeps its object's state and its CuPy arrays.

    Tensors that are passed or returned are left to torch, which reuses those of a graph's pool.
    """
    if (kept := CAPTURED.pop(threading.get_ident(), None)) is None:
        return
    if args and hasattr(args[0], "_place"):
        kept += *arrays_in(args[0]), getattr(args[0], "_later_arrays", None)
        args = args[1:]
    kept += [each for each in arrays_in([args, kwargs, result]) if not hasattr(each, "data_ptr")]


def arrays_in(root: Any, through_code: bool = False) -> list[Any]:
    """The CuPy arrays and tensors that `root` refers to now, directly or not.

    `through_code` also follows the variables of functions, and of the methods of objects.
    """
    libraries = (sys.modules.get("cupy"), "ndarray"), (sys.modules.get("torch"), "Tensor")
    arrays = tuple(getattr(library, name) for library, name in libraries if library)
    found, seen, pending = [], set(), [root]
    while pending:
        kind = type(thing := pending.pop())
        if id(thing) in seen or issubclass(kind, _NOT_FOLLOWED):
            continue
        seen.add(id(thing))
        if issubclass(kind, arrays):
            found.append(thing)
        elif kind is types.FunctionType:
            pending += _named_by(thing) if through_code else ()
        elif issubclass(kind, type):
            is_own = through_code and not _is_library(thing.__module__)
            pending += [*vars(thing).values(), *thing.__bases__] if is_own else ()
        elif not (kind is dict and "__builtins__" in thing):  # Skip a module's globals.
            pending += gc.get_referents(thing)
    return found


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """A function's closure and defaults, and what its code names in its globals and in modules."""
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    names, spaces = set(names_in(function.__code__)), [function.__globals__]
    for space in spaces:
        for value in () if _is_library(space.get("__name__")) else map(space.get, names):
            yield value
            if isinstance(value, types.ModuleType) and id(vars(value)) not in map(id, spaces):
                spaces.append(vars(value))


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that the code names, and the strings it may give `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
