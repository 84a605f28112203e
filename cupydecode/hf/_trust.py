"""Whether a model may replay from a graph, and the stand-in that is captured.

A replay runs no Python, and a capture that succeeds is no proof that none was needed. So only
code that is known to keep no state of its own is captured.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import _attention

# Only these mask by their window. In any other, a sliding cache alone decides what is seen.
SLIDING_TYPES = {
    *("mistral", "ministral", "mixtral", "smollm3", "phi3", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
_ENCODER_TYPES = {"t5", "mt5", "bart", "mbart", "marian", "whisper"}
_OTHER_TYPES = {"llama", "olmo2", "granite", "phi", "gemma", "gpt2", "gpt_neox"}
MODEL_TYPES = SLIDING_TYPES | _ENCODER_TYPES | _OTHER_TYPES
_PACKAGES = ("torch.nn.", "transformers.", "peft.")
_DECORATORS = ("torch.utils._contextlib", "kernels.")  # that those put on a forward
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# transformers and PEFT leave these behind. They change no value, so the understudy goes without.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")


class Untrusted(Exception):
    """Its message completes "because"."""


def check(model: Any, device: Any) -> None:
    """Raises `Untrusted`, or the model's forward pass is a function of its tensors alone."""
    config, text = model.config, model.config.get_text_config(decoder=True)
    if config.model_type not in MODEL_TYPES:
        raise Untrusted(f"the model type {config.model_type} is not known to replay right")
    has_cross = config.model_type in _ENCODER_TYPES or getattr(text, "add_cross_attention", False)
    if has_cross and not config.is_encoder_decoder:
        raise Untrusted("it is a decoder without its encoder")
    if getattr(config, "quantization_config", None):
        raise Untrusted("its weights are quantised")
    # The understudy replaces these two.
    attention = ALL_ATTENTION_FUNCTIONS.get(text._attn_implementation)
    if attention and not _is_known(attention):
        raise Untrusted(f"its attention, {text._attn_implementation}, is of unknown origin")
    if text._experts_implementation not in (None, "auto", "eager", "batched_mm", "grouped_mm"):
        raise Untrusted(f"its experts run on {text._experts_implementation}")
    rope = str(getattr(text, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope:
        raise Untrusted("its rotary embedding changes with the length")
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False):
        raise Untrusted("its attention is not causal")
    if model.training and getattr(text, "decoder_layerdrop", 0):
        raise Untrusted("it drops layers at random in training mode")
    prepare = getattr(model.prepare_inputs_for_generation, "__func__", None)
    if not getattr(prepare, "__module__", "").startswith("transformers."):
        raise Untrusted("prepare_inputs_for_generation is replaced")
    if any(getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS):
        raise Untrusted("a global forward hook is set")
    for name, module in model.named_modules():
        _check_module(module, name or "the model", device)


def _check_module(module: Any, name: str, device: Any) -> None:
    forward = module.forward
    is_own = getattr(forward, "__self__", None) == module
    if not (is_own and _is_known(forward) and type(module).__module__.startswith(_PACKAGES)):
        raise Untrusted(f"{name}, a {type(module).__name__}, has a forward of unknown origin")
    hooks = [hook for kind in _HOOKS for hook in vars(module)[kind].values()]
    if not all(_is_known(hook) and hook.__name__ in _IDLE_HOOKS for hook in hooks):
        raise Untrusted(f"{name} has a forward hook")
    if module.training and getattr(module, "gradient_checkpointing", False):
        raise Untrusted("gradient checkpointing is on in training mode")
    for tensor in module.parameters(recurse=False):
        if type(tensor) is not torch.nn.Parameter:
            raise Untrusted(f"{name} holds a {type(tensor).__name__}")
        if tensor.device != device:
            raise Untrusted(f"{name} is on {tensor.device}, and the logits are on {device}")


def _is_known(function: Any) -> bool:
    # functools.wraps copies __module__, but not the globals.
    origin = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(origin.startswith(_PACKAGES + _DECORATORS))


def understudy(model: Any) -> Any:
    """The model's modules again, on the same weights, with attention that suits a `FixedCache`.

    Changing the model's own config would show in other threads.
    """
    configs: dict[int, Any] = {}

    def config_like(config: Any) -> Any:
        if id(config) not in configs:
            twin = configs[id(config)] = copy.deepcopy(config)
            twin._attn_implementation = _attention.implementation(config._attn_implementation)
            # Outside bfloat16, the grouped product reads its offsets on the host.
            if model.dtype != torch.bfloat16 or twin._experts_implementation == "eager":
                twin._experts_implementation = "batched_mm"
        return configs[id(config)]

    def like(module: Any) -> Any:
        twin = object.__new__(type(module))
        # A function that is bound to the module would run it, and keep it alive.
        for name, value in vars(module).items():
            if getattr(value, "__self__", None) is not module and "_compiled_call" not in name:
                vars(twin)[name] = {} if name in _HOOKS else value
        twin._modules = {k: v if v is None else like(v) for k, v in module._modules.items()}
        if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
            twin.config = config_like(config)
        return twin

    return like(model)
