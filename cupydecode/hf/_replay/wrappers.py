"""Recognises the wrappers that accelerate and TRL put around a model's `forward`.

Their effect follows from a few settings. So a graph can repeat it on a copy of the model, and a
wrapper that is made anew with the same settings needs no new graph.
"""

import importlib
import inspect
import types
from typing import Any, NamedTuple

import torch

# Each of these names a wrapper by its module, and by the function that makes it.
_TO_FLOAT32 = "accelerate.utils.operations", "convert_outputs_to_fp32"
_AUTOCAST = "torch.amp.autocast_mode", "autocast_decorator"
_FUSED_HEAD = "trl.trainer.utils", "add_fused_lm_head"


class Wrapped(NamedTuple):
    inner: Any  # This is what the wrappers call.
    casts: tuple[Any, ...]  # From the inside out, each is float32 or the arguments of an autocast.


def unwrap(forward: Any) -> Wrapped:
    """Takes off all known wrappers. Without any, `inner` is `forward` itself."""
    function = forward.__func__ if isinstance(forward, types.MethodType) else forward
    if not isinstance(function, types.FunctionType):
        return Wrapped(forward, ())
    maker = function.__globals__.get("__name__"), function.__code__.co_qualname.partition(".")[0]
    cells = closure(function)
    if maker == _FUSED_HEAD and "original_forward" in cells:
        return unwrap(cells["original_forward"])  # Only a trainer's loss asks for the fused head.
    if maker == _TO_FLOAT32 and hasattr(cells.get("model_forward"), "model_forward"):
        inner, cast = cells["model_forward"].model_forward, torch.float32
    elif maker == _AUTOCAST and type(cells.get("autocast_instance")) is torch.autocast:
        autocast = cells["autocast_instance"]
        inner, cast = cells["func"], (autocast.device, autocast.fast_dtype, autocast._enabled)
    else:
        return Wrapped(forward, ())
    inner, casts = unwrap(
        inner if function is forward else types.MethodType(inner, forward.__self__)
    )
    return Wrapped(inner, (*casts, cast))


def wrap(forward: Any, casts: tuple[Any, ...]) -> Any:
    """Undoes `unwrap`, but caches no cast of a weight, since a graph would go on reading it."""
    for cast in casts:
        if cast is torch.float32:
            forward = importlib.import_module(_TO_FLOAT32[0]).convert_outputs_to_fp32(forward)
        else:
            forward = _with_autocast(forward, cast)
    return forward


def is_own_method(method: Any, owner: Any, name: str) -> bool:
    """Says whether `method` is just what the owner's class defines under that name."""
    if not (isinstance(method, types.MethodType) and method.__self__ is owner):
        return False
    usual: Any = getattr(type(owner), name, None)
    # accelerate's unwrap_model leaves the class's method without its decorators.
    return method.__func__ is usual or method.__func__ is inspect.unwrap(usual)


def closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _with_autocast(forward: Any, settings: tuple[Any, ...]) -> Any:
    def cast_forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(*settings, cache_enabled=False):  # Threads cannot share one of these.
            return forward(*args, **kwargs)

    return cast_forward
