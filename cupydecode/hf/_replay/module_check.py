"""Checks that a graph can run each of a model's modules, with its hooks and its weights."""

from typing import Any

import torch

from . import NO_REMEDY, TRUST, CannotReplay, quantised
from .reachable_code import GLOBAL_HOOKS, HOOKS, is_from_peft, is_trusted, needed_hooks, origin
from .trust import is_vouched_for

_REMOVE = "Remove the hook to get the graph, or pass trust=True to enable if it keeps no state"
_EVAL = "Call model.eval() before generate"
_NO_DROPOUT = f"{_EVAL}, or set the rate to 0, as disable_dropout=True does in TRL"
_ONE_DEVICE = 'Load it on one GPU, with device_map="cuda", to get the graph'


def check_modules(model: Any, device: Any) -> None:
    quantised.check_quantizer(model)
    trust = is_vouched_for(model)
    if any(GLOBAL_HOOKS) and not trust:
        raise CannotReplay("a global forward hook is set", _REMOVE)
    for name, module in model.named_modules():
        _check_module(module, name or "the model", device)
        _check_code(module, name or "the model", trust)


def _check_code(module: Any, name: str, trust: bool) -> None:
    # Of bitsandbytes' modules, only those in 4 bits are known.
    is_other = origin(module).startswith("bitsandbytes.") and "quant_state" not in vars(module)
    if not trust and (is_other or not is_trusted(type(module))):
        raise CannotReplay(
            f"{name} is a {type(module).__name__} from {origin(module)}, whose Python a graph "
            "would not run",
            TRUST,
        )
    for hook in (hook for kind in HOOKS for hook in needed_hooks(vars(module)[kind]).values()):
        if is_from_peft(hook):  # PEFT's hooks do keep state: they hold one call's arguments.
            raise CannotReplay(f"{name} has a forward hook", NO_REMEDY)
        if not trust:
            raise CannotReplay(f"{name} has a forward hook", _REMOVE)


def _check_module(module: Any, name: str, device: Any) -> None:
    fields = vars(module)
    if "_hf_hook" in fields:
        raise CannotReplay(f"accelerate moves the inputs or weights of {name}", _ONE_DEVICE)
    if module.training:
        if getattr(module, "gradient_checkpointing", False):
            raise CannotReplay("gradient checkpointing is on in training mode", _EVAL)
        if _is_random(module):
            raise CannotReplay(f"{name} has dropout or other noise in training mode", _NO_DROPOUT)
    for tensor in filter(torch.is_tensor, fields["_parameters"].values()):
        quantised.check_weight(tensor, name)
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
