"""Says which quantised weights a graph can read.

A capture that succeeds proves nothing here, since it misses a kernel that runs on another stream.
So the user's trust in a model's Python does not cover its quantizer.
"""

from typing import Any

import torch

from . import CannotReplay
from .reachable_code import origin

_USE_KNOWN = "Load it unquantised, with torchao, or with bitsandbytes in 4 bits to get the graph"
# Each of these names a subclass of tensor by its package and its name.
_FOUR_BITS, _EIGHT_BITS = ("bitsandbytes", "Params4bit"), ("bitsandbytes", "Int8Params")
_TORCHAO_INT8 = "torchao", "Int8Tensor"


def check_quantizer(model: Any) -> None:
    config = getattr(model.config, "quantization_config", None)
    quantizer = getattr(model, "hf_quantizer", None)
    if not config or getattr(quantizer, "is_compileable", False):
        return
    fields = config if isinstance(config, dict) else vars(config)
    method = getattr(fields.get("quant_method"), "value", fields.get("quant_method"))
    if method != "bitsandbytes":  # Its two kinds are told apart by their weights.
        cause = f"its weights are quantised with {method}, which is not known to replay right"
        raise CannotReplay(cause, _USE_KNOWN)


def check_weight(weight: Any, name: str) -> None:
    """`name` is the weight's module."""
    if type(weight) is torch.nn.Parameter:
        return
    kind = origin(weight).partition(".")[0], type(weight).__name__
    if kind == _EIGHT_BITS:
        cause = f"{name} is quantised with bitsandbytes in 8 bits, which reads outliers on the host"
        raise CannotReplay(cause, _USE_KNOWN)
    if kind == _TORCHAO_INT8 and getattr(weight, "act_quant_kwargs", None):
        raise CannotReplay(
            f"{name} has int8 activations, which torchao's product reads on the host",
            "Quantise only the weights, or use FP8, to get the graph",
        )
    if not (kind == _FOUR_BITS or origin(weight).startswith("torchao.quantization")):
        raise CannotReplay(f"{name} holds a {kind[1]}", "Use plain parameters to get the graph")


def is_quantised(module: Any) -> bool:
    """A subclass of tensor reports the dtype that it stands for, and not the one that it stores."""
    return any(
        type(each) is not torch.nn.Parameter or each.itemsize == 1 or not each.is_floating_point()
        for each in module.parameters()
    )


def choose_experts(plain: str, can_group: bool) -> str:
    """Keeps plain generate's implementation, since quantised experts may support no other.

    `can_group` says that their grouped product reads nothing on the host.
    """
    if not (plain == "batched_mm" or (plain == "grouped_mm" and can_group)):
        raise CannotReplay(
            f"its quantised experts run on {plain}, which reads their tokens' counts on the host",
            "They replay on grouped_mm, on a card such as the H100 or B200",
        )
    return plain
