"""What all replacements of a module's forward share: when they are checked, and when they run."""

import abc
import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, TypeVar

import torch

from .. import kernel_limits
from ..attention import REPLACEMENT
from ..cache import FixedCache
from ..reachable_code import GLOBAL_HOOKS, HOOKS
from .probe import MAX_ROWS, SMOOTH, Probe, Unequal, probes

P = TypeVar("P", bound="Piece")
Arguments = dict[int | str, Any]  # A positional argument has its index for a name.
_PLAIN_CALLS = {torch.nn.Module.__call__, torch.nn.Module._call_impl}
VALUES = type(None), bool, int, float, str
# A probe hides the layer's index, so that layers which are otherwise alike can share a verdict.
_NOT_SETTINGS = {*vars(torch.nn.Module()), "layer_idx", "forward", REPLACEMENT} - {"training"}


class Fusion:
    """Records what has been found out about the modules of one model."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self.used: set[str] = set()  # These modules have run on our kernels.
        self.verdicts: dict[Hashable, Any] = {}  # Modules that are built alike share theirs.

    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self._names if name in self.used)


class Piece(abc.ABC):
    """Stands in for a module's forward, and leaves to it any call that it is not known to equal."""

    operations: ClassVar[frozenset[str]] = SMOOTH  # The module's forward may use only these.

    def __init__(self, module: Any, note_use: Callable[[], None], verdicts: dict[Any, Any]) -> None:
        self._module = weakref.ref(module)  # A cycle would delay freeing the weights.
        self.note_use, self._all_verdicts = note_use, verdicts

    @property
    def module(self) -> Any:
        return self._module()

    @staticmethod
    @abc.abstractmethod
    def may_replace(module: Any) -> bool:
        """Says whether the module has the children or weights of this kind of piece."""

    @abc.abstractmethod
    def guesses(self) -> Iterable[Any]:
        """Lists the variants that the module could be."""

    @abc.abstractmethod
    def check(self, probe: Probe, arguments: Arguments, guess: Any) -> Any:
        """Returns `guess`, with any settings that the probe shows. Raises if it is wrong."""

    @abc.abstractmethod
    def run(self, variant: Any, arguments: Arguments) -> Any:
        """Returns what the module's forward would."""

    def takes(self, arguments: Arguments) -> bool:
        """Says whether the kernels suit these arguments and the module's weights."""
        return True

    def variant(self, arguments: Arguments) -> Any:
        """Returns the variant that equals the module's forward on such arguments, or None."""
        x: Any = arguments.get(input_name(arguments))
        if not (kernel_limits.are_alike(x) and x.dim() > 1 and self.takes(arguments)):
            return None
        forms = {name: _form(value) for name, value in arguments.items()}
        if (key := (min(len(x), MAX_ROWS), x.shape[1:], *forms.items())) not in self._verdicts:
            self._verdicts[key] = self._find(x.dtype, arguments) if all(forms.values()) else None
        return self._verdicts[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = as_arguments(args, kwargs)
        if (variant := self.variant(arguments)) is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        self.note_use()
        return self.run(variant, arguments)

    def probe_copy(self, probe: Probe, **stand_ins: Any) -> Any:
        """Copies the module for a probe. `run` will call none of the children that it keeps."""
        for name, child in self.module.named_children():
            if name not in stand_ins and not all(map(is_bare, child.modules())):
                raise Unequal(f"{name} has a hook")
        return probe.copy(self.module, **stand_ins)

    @functools.cached_property
    def _verdicts(self) -> dict[Hashable, Any]:
        verdicts: dict[Hashable, Any] = self._all_verdicts.setdefault(_describe(self.module), {})
        return verdicts

    def _find(self, dtype: Any, arguments: Arguments) -> Any:
        for guess in self.guesses():
            # A forward that is not what it seemed can fail in any way.
            with contextlib.suppress(Exception), torch.autocast("cpu", enabled=False):
                each_probe = probes(dtype, self.operations)
                (variant,) = {self.check(probe, arguments, guess) for probe in each_probe}
                return variant
        return None


def as_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def input_name(arguments: Arguments) -> int | str:
    return 0 if 0 in arguments else "hidden_states"


def is_bare(module: Any) -> bool:
    """Says whether calling the module runs nothing but its class's forward, or a piece."""
    fields = vars(module)
    has_hooks = any(GLOBAL_HOOKS) or any(map(fields.get, HOOKS))
    has_forward = "forward" in fields and not isinstance(fields["forward"], Piece)
    has_call = not {type(module).__call__, type(module)._call_impl} <= _PLAIN_CALLS
    return not (has_hooks or has_forward or has_call)


def piece_of(module: Any, kind: type[P]) -> P | None:
    """Returns the module's piece, if it is of this kind and may run with no call of the module."""
    piece = vars(module).get("forward") if module is not None else None
    return piece if isinstance(piece, kind) and is_bare(module) else None


def _form(value: Any) -> Any:
    """Returns all that a probe can see of an argument, or None if it cannot follow its use."""
    if isinstance(value, VALUES):
        return type(value), value
    if type(value) is torch.Tensor:
        return value.dtype, value.dim()
    if type(value) is tuple and all(type(each) is torch.Tensor for each in value):
        return tuple, *((each.dtype, each.shape[1:]) for each in value)
    return type(value) if isinstance(value, (torch.Tensor, FixedCache)) else None


def _describe(thing: Any) -> Any:
    """Returns all that a probe can see of a module, or of one of its attributes."""
    if isinstance(thing, torch.nn.Module):
        settings = {k: v for k, v in vars(thing).items() if k not in _NOT_SETTINGS}
        tensors = [
            (k, v is None or v.shape) for k, v in (thing._parameters | thing._buffers).items()
        ]
        return type(thing), is_bare(thing), *tensors, _describe(settings | thing._modules)
    if isinstance(thing, dict):
        return tuple((name, _describe(each)) for name, each in thing.items())
    return (type(thing), thing) if isinstance(thing, VALUES) else id(thing)
