"""Finds out what a module's forward computes, by running it on random numbers on the CPU.

Equal results on one random input prove two functions equal only if both are smooth: a clamp may
lie in wait for a larger input. So a probe allows only smooth operations, and only on its own
tensors. Random stand-ins replace the weights, so training the real ones changes no verdict.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

# A stand-in's output depends on all of its input, but through so few numbers that it costs little.
_RANK = 8
MAX_ROWS = 64  # A larger batch is probed with this many of its rows, or fewer if they are long.
# That of float32 must tell GELU from its approximation, which differs by about 1e-4.
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}
ELEMENTWISE = frozenset({"add", "mul", "rmul", "dropout"})
_OTHERS = """radd sub rsub neg div truediv rdiv rtruediv pow square sqrt rsqrt reciprocal mean sum
    sigmoid tanh erf silu gelu rms_norm bmm matmul
    view reshape flatten unflatten transpose permute unsqueeze squeeze expand contiguous
    getitem chunk split split_with_sizes cat stack repeat_interleave clone
    to float type_as dtype shape size dim ndim requires_grad"""
SMOOTH = ELEMENTWISE | {*_OTHERS.split()}


class Unequal(Exception):
    """The module does something that the piece does not."""


class Opaque:
    """Stands for a value that the module may hand on, but that must not change what it does."""

    def _refuse(self, *_: Any) -> Any:
        raise Unequal("it reads a value that it should only hand on")

    __bool__ = __eq__ = __hash__ = __format__ = _refuse


class Probe(TorchFunctionMode):  # type: ignore[misc]
    """Makes tensors of `dtype`, and runs a forward that may use those and no others."""

    def __init__(self, dtype: Any, size: float, operations: frozenset[str]) -> None:
        """`size` is the standard deviation of the module's input."""
        super().__init__()
        self.dtype, self._size, self._operations = dtype, size, operations
        self._known: dict[int, Any] = {}
        self._random = np.random.default_rng(0)  # torch's own generator must not move.

    def random(self, *shape: int, size: float = 1.0) -> Any:
        values = torch.from_numpy(self._random.standard_normal(shape, np.float32) * size)
        return self.admit(values.to(self.dtype))

    def input(self, rows: int, *shape: int) -> Any:
        most = max(MAX_ROWS // math.prod(shape[:-1]), 3)
        return self.random(min(rows, most), *shape, size=self._size)

    def admit(self, tensor: Any) -> Any:
        self._known[id(tensor)] = tensor
        return tensor

    def stand_in(self, name: str, inputs: int, outputs: int) -> Callable[[Any], Any]:
        """Returns a random affine map of the last axis, which is the same for the same name."""
        down, up, shift = _random_map(name, inputs, outputs)

        def apply(x: Any) -> Any:
            with torch._C.DisableTorchFunction():
                return self.admit((x.float() @ down @ up + shift).to(x.dtype))

        return apply

    def copy(self, module: Any, **replaced: Any) -> Any:
        """Copies a module, with other values for some of its children, weights or attributes."""
        clone = object.__new__(type(module))
        vars(clone).update(vars(module), layer_idx=Opaque(), **replaced)
        return clone

    def run(self, clone: Any, arguments: Mapping[int | str, Any]) -> Any:
        with self:
            return call(functools.partial(type(clone).forward, clone), arguments)

    def require_equal(self, found: Any, expected: Any) -> None:
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise Unequal("its result has another shape or dtype")
        error = (found.float() - expected.float()).norm() / expected.float().norm()
        if not error < _TOLERANCES[self.dtype]:
            raise Unequal("its result has other values")

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = _tensors_in([args, kwargs])
        if any(id(each) not in self._known for each in tensors):
            raise Unequal("it reads another tensor")
        is_getter = function.__name__ == "__get__"
        name = (function.__self__ if is_getter else function).__name__.replace("__", "")
        on_indices = tensors and not any(each.is_floating_point() for each in tensors)
        if not (name in self._operations or (on_indices and self._operations is SMOOTH)):
            raise Unequal(f"it uses {name}")
        result = function(*args, **kwargs or {})
        for each in _tensors_in(result):
            self.admit(each)
        return result


def probes(dtype: Any, operations: frozenset[str]) -> Iterator[Probe]:
    """Small inputs show a norm's eps, middling ones an activation, and large ones a soft cap."""
    for size in (1.5, 1e-3, 1e4):
        yield Probe(torch.float32, size, operations)
    if dtype != torch.float32:  # This one shows any cast, and any code for the model's dtype.
        yield Probe(dtype, 1.5, operations)


def call(function: Any, arguments: Mapping[int | str, Any]) -> Any:
    """In `arguments`, a positional argument has its index for a name."""
    named = {name: value for name, value in arguments.items() if isinstance(name, str)}
    return function(*[value for name, value in arguments.items() if name not in named], **named)


def _tensors_in(value: Any) -> list[Any]:
    return [each for each in torch.utils._pytree.tree_leaves(value) if torch.is_tensor(each)]


@functools.lru_cache(maxsize=32)
def _random_map(name: str, inputs: int, outputs: int) -> list[Any]:
    random = np.random.default_rng(list(name.encode()))
    parts = [((inputs, _RANK), inputs**-0.5), ((_RANK, outputs), _RANK**-0.5), ((outputs,), 0.3)]
    return [torch.from_numpy(random.standard_normal(s, np.float32) * size) for s, size in parts]
