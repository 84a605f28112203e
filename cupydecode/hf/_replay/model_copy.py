"""The copy of a model that is captured, and how its experts run."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers.integrations import moe

from . import attention as _attention
from .eligibility import HOOKS
from .memory import SPARE_BYTES
from .obstacle import Obstacle
from .snapshot import STATE


def understudy(model: Any, experts: str | None) -> Any:
    """The model's modules again, on the same weights, with attention that suits a `FixedCache`.

    Changing the model's own config would show in other threads.
    """
    configs: dict[int, Any] = {}

    def config_like(config: Any) -> Any:
        if id(config) not in configs:
            twin = configs[id(config)] = copy.deepcopy(config)
            twin._attn_implementation = _attention.implementation(config._attn_implementation)
            twin._experts_implementation = experts or config._experts_implementation
        return configs[id(config)]

    def like(module: Any) -> Any:
        twin = object.__new__(type(module))
        # A method that is bound to the module would run that one. Without it, the twin has its
        # class's own, which is torch's code where the module has a kernel from the Hub.
        for name, value in vars(module).items():
            is_bound = getattr(value, "__self__", None) is module
            if not (is_bound or name == STATE or "_compiled_call" in name):
                vars(twin)[name] = {} if name in HOOKS else value
        for name in {"_modules", "_kernel_funcs"} & vars(module).keys():
            members = vars(module)[name].items()
            vars(twin)[name] = {k: v if v is None else like(v) for k, v in members}
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            twin.config = config_like(config)
        return twin

    return like(model)


def experts_in(model: Any) -> Any:
    """One of the model's modules of experts, or None."""
    return next((each for each in model.modules() if "has_gate" in vars(each)), None)


def experts_for_graph(experts: Any, tokens: int, is_plain_step: bool) -> str:
    """An implementation that can be captured, and takes no more memory than plain's.

    `is_plain_step` says that the call has neither beams nor drafts.
    """
    weight, config = experts.down_proj, experts.config
    # Otherwise the grouped product reads its offsets on the host.
    on_cuda = weight.is_cuda and weight.dtype == torch.bfloat16
    if on_cuda and torch.cuda.get_device_capability(weight.device)[0] in (9, 10):
        return "grouped_mm"

    # The batched product copies the weights of each token's experts.
    usual, chosen = config._experts_implementation, config.num_experts_per_tok
    if usual == "auto":
        hidden, indices = weight.new_empty((tokens, 0)), weight.new_empty((0, chosen))
        usual = moe.get_best_experts_implementation(experts, hidden, indices)
    elif usual == "grouped_mm" and is_plain_step:
        switches = hasattr(transformers.GenerationMixin, "_optimize_model_for_decode")
        usual = "batched_mm" if switches else usual
    copied = tokens * chosen * sum(each.nbytes for each in experts.parameters()) // len(weight)
    if usual != "batched_mm" and copied > 2 * SPARE_BYTES:
        raise Obstacle(
            "a graph would copy the weights of each token's experts",
            "Experts replay at any batch size only in bfloat16, on a card such as the H100 or B200",
        )
    return "batched_mm"
