"""A gated MLP, and a mixture of such experts."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch

from .. import kernel_limits
from .piece import Arguments, Piece, input_name
from .probe import MAX_ROWS, Probe
from .products import claim_linears, fold_norm, linear_stand_ins, multiply, project, project_and_add

_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "gelu": torch.nn.functional.gelu,
}


def _first_names(module: Any) -> list[str]:
    """Names the projections to the gate and up, which Phi-3 has in one matrix."""
    return ["gate_up_proj"] if "gate_up_proj" in module._modules else ["gate_proj", "up_proj"]


class GatedMlp(Piece):
    @staticmethod
    def may_replace(module: Any) -> bool:
        return {*_first_names(module), "down_proj"} <= {*module._modules}

    def guesses(self) -> Iterable[str]:
        return _ACTIVATIONS

    def check(self, probe: Probe, arguments: Arguments, guess: str) -> str:
        names, name = [*_first_names(self.module), "down_proj"], input_name(arguments)
        clone = self.probe_copy(probe, **linear_stand_ins(probe, self.module, names))
        x = probe.input(*arguments[name].shape)
        probe.require_equal(_gated_mlp(clone, guess, x), probe.run(clone, arguments | {name: x}))
        return guess

    def run(
        self, variant: str, arguments: Arguments, norm: Any = None, residual: Any = None
    ) -> Any:
        return _gated_mlp(self.module, variant, arguments[input_name(arguments)], norm, residual)


def _gated_mlp(mlp: Any, activation: str, x: Any, norm: Any = None, residual: Any = None) -> Any:
    first = [getattr(mlp, name) for name in _first_names(mlp)]
    # The kernel has no bias for the gate.
    if getattr(first[0], "bias", None) is None and claim_linears(x, first):
        gate, up = _as_pair([each.weight for each in first], 0)
        inner = multiply(
            **fold_norm(x, norm), weight=up, bias=first[-1].bias, gate=gate, activation=activation
        )
    else:
        gate, up = _as_pair(project(x, first, norm), -1)
        inner = _ACTIVATIONS[activation](gate) * up
    return project_and_add(inner, mlp.down_proj, residual)


def _as_pair(tensors: Any, axis: int) -> Any:
    return tensors if len(tensors) == 2 else tensors[0].chunk(2, axis)


class Experts(Piece):
    """Takes the tokens, each token's experts, and their weights in its result."""

    @staticmethod
    def may_replace(module: Any) -> bool:
        return "has_gate" in vars(module) and {*module._parameters} == {"gate_up_proj", "down_proj"}

    def guesses(self) -> Iterable[str]:
        return _ACTIVATIONS

    def check(self, probe: Probe, arguments: Arguments, guess: str) -> str:
        count, chosen = len(self.module.down_proj), arguments[1].shape[1]
        config = copy.deepcopy(self.module.config)
        config._experts_implementation = "batched_mm"  # The others read their indices.
        weights = {
            "gate_up_proj": probe.random(count, 12, 8),
            "down_proj": probe.random(count, 8, 6),
        }
        clone = self.probe_copy(probe, config=config, **weights)
        x = probe.input(MAX_ROWS, 8)
        indices = probe.admit(torch.arange(len(x) * chosen, device="cpu").view(-1, chosen) % count)
        indices[0, 0] = count - 1
        inputs = x, indices, probe.random(*indices.shape)
        probe.require_equal(
            _experts(clone, guess, *inputs), probe.run(clone, dict(enumerate(inputs)))
        )
        return guess

    def takes(self, arguments: Arguments) -> bool:
        experts = self.module
        if arguments.keys() != {0, 1, 2} or {each.dim() for each in arguments.values()} != {2}:
            return False
        # The kernel reads an expert again for each token, and the grouped product only once.
        is_few = len(arguments[0]) == 1 or 2 * arguments[1].numel() <= len(experts.down_proj)
        is_faster = is_few or experts.config._experts_implementation != "grouped_mm"
        return is_faster and kernel_limits.can_multiply(arguments[0], *experts.parameters(False))

    def run(self, variant: str, arguments: Arguments) -> Any:
        return _experts(self.module, variant, *arguments.values())


def _experts(module: Any, activation: str, x: Any, indices: Any, weights: Any) -> Any:
    gate, up = module.gate_up_proj.chunk(2, 1)
    inner = multiply(x[:, None], up, gate=gate, activation=activation, experts=indices)
    outputs = multiply(inner, module.down_proj, experts=indices)
    return (outputs * weights[..., None]).sum(1).to(x.dtype)
