"""Whether a model may replay from a graph.

A replay runs no Python, and a capture that succeeds is no proof that none was needed. So only
models that are known to keep no state there are captured. `Code` then looks for patches.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .obstacle import NO_REMEDY, Obstacle
from .reachable_code import inner_origin, is_from_peft, is_known, origin

# Only these mask by their window. In any other, a sliding cache alone decides what is seen.
SLIDING_TYPES = {
    *("mistral", "ministral", "mixtral", "smollm3", "phi3", "gemma2", "gemma3", "gemma3_text"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
}
_ENCODER_TYPES = {"t5", "mt5", "bart", "mbart", "marian", "whisper"}
_OTHER_TYPES = {"llama", "olmo2", "granite", "phi", "gemma", "gpt2", "gpt_neox"}
MODEL_TYPES = SLIDING_TYPES | _ENCODER_TYPES | _OTHER_TYPES
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# transformers and PEFT leave these behind. They change no value, so the understudy goes without.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grad", "make_inputs_require_grads")
_EVAL = "Call model.eval() before generate"
_ONE_DEVICE = 'Load it on one GPU, with device_map="cuda", to get the graph'


def check(model: Any, device: Any) -> None:
    """Raises `Obstacle`, unless the model's own code makes its logits from its tensors alone."""
    _check_config(model.config)
    _check_attention(model)
    if any(getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS):
        raise Obstacle("a global forward hook is set", "Remove the hook to get the graph")
    if inner_origin(model._update_model_kwargs_for_generation) != "transformers.generation.utils":
        raise Obstacle("the model has its own _update_model_kwargs_for_generation")
    for name, module in model.named_modules():
        _check_module(module, name or "the model", device)


def _check_config(config: Any) -> None:
    text = config.get_text_config(decoder=True)
    if config.model_type not in MODEL_TYPES:
        raise Obstacle(f"the model type {config.model_type} is not known to replay right")
    has_cross = config.model_type in _ENCODER_TYPES or getattr(text, "add_cross_attention", False)
    if has_cross and not config.is_encoder_decoder:
        raise Obstacle("it is a decoder without its encoder")
    if getattr(config, "quantization_config", None):
        raise Obstacle("its weights are quantised", "Load them unquantised to get the graph")
    if text._experts_implementation not in (None, "auto", "eager", "batched_mm", "grouped_mm"):
        raise Obstacle(
            f"its experts run on {text._experts_implementation}",
            "Leave experts_implementation at its default to get the graph",
        )
    rope = str(getattr(text, "rope_parameters", ""))
    if "dynamic" in rope or "longrope" in rope:
        raise Obstacle("its rotary embedding changes with the length")
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", False):
        raise Obstacle("its attention is not causal")


def _check_attention(model: Any) -> None:
    """The understudy has its own attention, which stands in only for transformers' own."""
    name = model.config.get_text_config(decoder=True)._attn_implementation
    home = origin(type(model.get_decoder()))
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    expected = "transformers.integrations." + "sdpa_attention" * (name == "sdpa")
    if name == "eager":
        function = function or getattr(sys.modules.get(home), "eager_attention_forward", None)
        expected = home
    for found, start in [
        (function, expected),
        (ALL_MASK_ATTENTION_FUNCTIONS.get(name), "transformers.masking_utils"),
    ]:
        if found and not inner_origin(found).startswith(start):
            raise Obstacle(
                f"its attention, {name}, runs code from {inner_origin(found)}",
                "Use transformers' own sdpa attention to get the graph",
            )


def _check_module(module: Any, name: str, device: Any) -> None:
    fields = vars(module)
    if "_hf_hook" in fields:
        raise Obstacle(f"accelerate moves the inputs or weights of {name}", _ONE_DEVICE)
    if not is_known(type(module)):
        raise Obstacle(
            f"{name} is a {type(module).__name__} from {origin(module)}, whose Python a graph "
            "would not run",
            "Use only modules of torch, transformers and PEFT to get the graph",
        )
    for hook in (hook for kind in HOOKS for hook in fields[kind].values()):
        if not (is_known(hook) and getattr(hook, "__name__", "") in _IDLE_HOOKS):
            remedy = NO_REMEDY if is_from_peft(hook) else "Remove the hook to get the graph"
            raise Obstacle(f"{name} has a forward hook", remedy)
    if module.training:
        if getattr(module, "gradient_checkpointing", False):
            raise Obstacle("gradient checkpointing is on in training mode", _EVAL)
        if _is_random(module):
            raise Obstacle(f"{name} has dropout or other noise in training mode", _EVAL)
    for tensor in filter(torch.is_tensor, fields["_parameters"].values()):
        if type(tensor) is not torch.nn.Parameter:
            kind = type(tensor).__name__
            raise Obstacle(f"{name} holds a {kind}", "Use plain parameters to get the graph")
        if tensor.device != device:
            cause = f"{name} is on {tensor.device}, and the logits are on {device}"
            raise Obstacle(cause, _ONE_DEVICE)


def _is_random(module: Any) -> bool:
    """A capture leaves torch's generator alone, so a graph can draw no random numbers."""
    rates = (
        rate
        for name, rate in vars(module).items()
        if name == "p" or name.endswith(("dropout", "layerdrop", "jitter_noise"))
    )
    return any(isinstance(rate, (int, float)) and rate > 0 for rate in rates)
