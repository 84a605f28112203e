"""Checks that a graph can run each of a model's modules, with its hooks and its weights."""

from typing import Any

import torch

from . import NO_REMEDY, CannotReplay
from .reachable_code import is_from_peft, is_trusted, origin

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# transformers and PEFT leave these hooks behind. They change no value, so a graph goes without.
_HARMLESS_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
_EVAL = "Call model.eval() before generate"
_ONE_DEVICE = 'Load it on one GPU, with device_map="cuda", to get the graph'


def check_modules(model: Any, device: Any) -> None:
    if getattr(model.config, "quantization_config", None):
        raise CannotReplay("its weights are quantised", "Load them unquantised to get the graph")
    if any(getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS):
        raise CannotReplay("a global forward hook is set", "Remove the hook to get the graph")
    for name, module in model.named_modules():
        _check_module(module, name or "the model", device)


def _check_module(module: Any, name: str, device: Any) -> None:
    fields = vars(module)
    if "_hf_hook" in fields:
        raise CannotReplay(f"accelerate moves the inputs or weights of {name}", _ONE_DEVICE)
    if not is_trusted(type(module)):
        raise CannotReplay(
            f"{name} is a {type(module).__name__} from {origin(module)}, whose Python a graph "
            "would not run",
            "Use only modules of torch, transformers and PEFT to get the graph",
        )
    for hook in (hook for kind in HOOKS for hook in fields[kind].values()):
        if not (is_trusted(hook) and getattr(hook, "__name__", "") in _HARMLESS_HOOKS):
            remedy = NO_REMEDY if is_from_peft(hook) else "Remove the hook to get the graph"
            raise CannotReplay(f"{name} has a forward hook", remedy)
    if module.training:
        if getattr(module, "gradient_checkpointing", False):
            raise CannotReplay("gradient checkpointing is on in training mode", _EVAL)
        if _is_random(module):
            raise CannotReplay(f"{name} has dropout or other noise in training mode", _EVAL)
    for tensor in filter(torch.is_tensor, fields["_parameters"].values()):
        if type(tensor) is not torch.nn.Parameter:
            kind = type(tensor).__name__
            raise CannotReplay(f"{name} holds a {kind}", "Use plain parameters to get the graph")
        if tensor.device != device:
            cause = f"{name} is on {tensor.device}, and the logits are on {device}"
            raise CannotReplay(cause, _ONE_DEVICE)


def _is_random(module: Any) -> bool:
    """Says whether the module draws random numbers. Our graphs cannot use torch's generator."""
    rates = (
        rate
        for name, rate in vars(module).items()
        if name == "p" or name.endswith(("dropout", "layerdrop", "jitter_noise"))
    )
    return any(isinstance(rate, (int, float)) and rate > 0 for rate in rates)
