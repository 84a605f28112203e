"""View an array of any library. CuPy and torch are imported only for their own arrays."""

import sys
from collections.abc import Callable
from typing import Any

from .numpy_arrays import view_numpy
from .views import Place, View

Viewer = Callable[[Any, str], View]

VIEWERS: dict[type, Viewer] = {View: lambda value, _: value}  # A type is added when first seen.


def view(value: Any, name: str) -> View:
    """View an array of any supported library, or a list or number as a NumPy array."""
    kind = value.__class__
    return (VIEWERS.get(kind) or VIEWERS.setdefault(kind, _viewer(kind)))(value, name)


def _viewer(kind: type) -> Viewer:
    # Whoever holds a library's array has imported that library.
    if sys.modules.get("cupy") and issubclass(kind, sys.modules["cupy"].ndarray):
        from .cupy_arrays import view_cupy

        return view_cupy
    if sys.modules.get("torch") and issubclass(kind, sys.modules["torch"].Tensor):
        from .torch_arrays import view_torch

        return view_torch
    return view_numpy


def common_place(first: View, *others: View | None) -> Place:
    """The place of `first`, which gives a call its stream and its results' library."""
    for other in others:
        if other is not None and other.place.device != first.place.device:
            raise ValueError(
                f"{first.name} is on {first.place.device} but {other.name} is on "
                f"{other.place.device}; move them to one device"
            )
    return first.place


def place_like(like: Any) -> Place:
    """The place that a stateful object's `like=` asks for: by default, CuPy's current device."""
    if like is not None:
        if not isinstance(getattr(like, "shape", None), tuple):  # `cupy.shape` is a function.
            raise TypeError(f"like must be a CuPy, torch or NumPy array, got {type(like).__name__}")
        return view(like, "like").place
    try:
        from .cupy_arrays import current_place

        return current_place()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(f"{error} To run on the CPU, pass like=numpy.empty(0).") from error
