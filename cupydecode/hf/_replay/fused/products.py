"""Linear layers and RMS norms: each on its own, and a norm folded into the product after it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .... import layers
from .. import kernel_limits
from ..reachable_code import origin
from .piece import Arguments, Piece, input_name, piece_of
from .probe import Probe


class Linear(Piece):
    """Needs no probe, since it replaces only torch's own code."""

    @staticmethod
    def may_replace(module: Any) -> bool:
        forward = type(module).forward
        is_torchs = origin(forward) == "torch.nn.modules.linear"
        return (
            is_torchs
            and forward.__qualname__ == "Linear.forward"
            and "weight" in module._parameters
        )

    def guesses(self) -> Iterable[Any]:
        return [True]

    def check(self, probe: Probe, arguments: Arguments, guess: Any) -> Any:
        return guess

    def takes(self, arguments: Arguments) -> bool:
        return len(arguments) == 1 and suits(arguments[input_name(arguments)], self.module)

    def run(self, variant: Any, arguments: Arguments) -> Any:
        return multiply(*arguments.values(), self.module.weight, self.module.bias)


class NormVariant(NamedTuple):
    eps: float
    offset: float


class RmsNorm(Piece):
    @staticmethod
    def may_replace(module: Any) -> bool:
        weights = {name: each for name, each in module._parameters.items() if each is not None}
        return weights.keys() == {"weight"} and weights["weight"].dim() == 1

    def guesses(self) -> Iterable[NormVariant]:
        fields = vars(self.module).items()
        found = [value for name, value in fields if "eps" in name and isinstance(value, float)]
        return itertools.starmap(NormVariant, itertools.product(found, (0.0, 1.0)))

    def check(self, probe: Probe, arguments: Arguments, guess: NormVariant) -> NormVariant:
        name, weight = input_name(arguments), probe.random(len(self.module.weight))
        x = probe.input(*arguments[name].shape)
        own = probe.run(self.probe_copy(probe, weight=weight), {name: x})
        probe.require_equal(layers.rms_norm(x, weight, **guess._asdict()), own)
        return guess

    def takes(self, arguments: Arguments) -> bool:
        x, weight = arguments[input_name(arguments)], self.module.weight
        is_alone = len(arguments) == 1
        return is_alone and kernel_limits.are_alike(x, weight) and x.shape[-1:] == weight.shape

    def run(self, variant: NormVariant, arguments: Arguments) -> Any:
        (x,) = arguments.values()
        return layers.rms_norm(x, self.module.weight, **variant._asdict())


def multiply(*args: Any, **kwargs: Any) -> Any:
    """A step never writes to the model's weights."""
    return layers.linear(*args, **kwargs, constant_weights=True)


def suits(x: Any, linear: Any) -> bool:
    """Says whether the kernel takes the product of `x` and a linear layer's own weights."""
    weight, bias = linear.weight, linear.bias
    return (
        kernel_limits.can_multiply(x, weight)
        and (bias is None or kernel_limits.are_alike(x, bias))
        and x.shape[:-1].numel() <= kernel_limits.MAX_TOKENS
    )


def claim_linears(x: Any, linears: Sequence[Any]) -> bool:
    """If the kernel can read the weights of all these modules, notes that it will, and says so."""
    pieces = [piece for each in linears if (piece := piece_of(each, Linear)) and suits(x, each)]
    if len(pieces) < len(linears):
        return False
    for piece in pieces:
        piece.note_use()
    return True


def claim_norm(norm: Any, x: Any) -> NormVariant | None:
    """If a kernel can do the module's work on `x`, notes that it will, and returns how."""
    piece = piece_of(norm, RmsNorm)
    if piece and (variant := piece.variant({0: x})):
        piece.note_use()
        return variant  # type: ignore[no-any-return]
    return None


def fold_norm(x: Any, norm: Any) -> dict[str, Any]:
    """Returns the arguments with which `layers.linear` multiplies `norm(x)`, or else `x`."""
    if variant := claim_norm(norm, x):
        return {"x": x, "norm": norm.weight, "eps": variant.eps, "norm_offset": variant.offset}
    assert norm is None, "the caller applies a norm that the kernel cannot"
    return {"x": x}


def project(x: Any, linears: Sequence[Any], norm: Any = None) -> Sequence[Any]:
    """Returns the output of each of up to three modules for `norm(x)`, in one launch if it can."""
    if not claim_linears(x, linears):
        x = x if norm is None else norm(x)
        return [each(x) for each in linears]
    weights, biases = zip(*((each.weight, each.bias) for each in linears), strict=True)
    joined = multiply(**fold_norm(x, norm), weight=weights, bias=biases)
    return joined.split([len(each) for each in weights], -1)  # type: ignore[no-any-return]


def project_and_add(x: Any, linear: Any, residual: Any) -> Any:
    """Returns `linear(x)`, plus `residual` unless that is None."""
    if residual is None:
        return linear(x)
    if kernel_limits.are_alike(x, residual) and claim_linears(x, [linear]):
        return multiply(x, linear.weight, linear.bias, residual=residual)
    return residual + linear(x)


def linear_stand_ins(probe: Probe, module: Any, names: Iterable[str]) -> dict[str, Any]:
    """PEFT's layers and quantised ones have the sizes of a linear layer too."""
    children = {name: module._modules[name] for name in names}
    return {k: probe.stand_in(k, v.in_features, v.out_features) for k, v in children.items()}
