"""The copy of a model that is captured. Only here do a graph's modules differ from the model's."""

import copy
from typing import Any

import transformers

from . import attention
from .module_check import HOOKS
from .snapshot import DISPATCHER


def copy_for_capture(model: Any, experts: str | None) -> Any:
    """Copies the modules but not the weights, and gives them attention that suits a `FixedCache`.

    `experts` replaces their implementation. Changing the model itself would show in other threads.
    """
    configs: dict[int, Any] = {}

    def copy_config(config: Any) -> Any:
        if id(config) not in configs:
            clone = configs[id(config)] = copy.deepcopy(config)
            clone._attn_implementation = attention.replacement_for(config._attn_implementation)
            clone._experts_implementation = experts or config._experts_implementation
        return configs[id(config)]

    def copy_module(module: Any) -> Any:
        clone = object.__new__(type(module))
        # A method that is bound to the module would run the original. Without it, the clone has
        # its class's method, which is torch's code where the module has a kernel from the Hub.
        for name, value in vars(module).items():
            is_bound = getattr(value, "__self__", None) is module
            if not (is_bound or name == DISPATCHER or "_compiled_call" in name):
                vars(clone)[name] = {} if name in HOOKS else value
        for name in {"_modules", "_kernel_funcs"} & vars(module).keys():
            members = vars(module)[name].items()
            vars(clone)[name] = {k: v if v is None else copy_module(v) for k, v in members}
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            clone.config = copy_config(config)
        return clone

    return copy_module(model)
