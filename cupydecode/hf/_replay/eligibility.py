"""Checks whether a model and a call may replay from a graph, and raises `CannotReplay` if not.

A replay runs no Python, and a capture that succeeds is no proof that none was needed. So only
models that are known to keep no state there are captured. `ReachableCode` looks for patches.
"""

import sys
from typing import Any

import torch
import transformers
from transformers.integrations import moe
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._runtime import arrays_in
from . import LEAVE_OUT, TRUST, CannotReplay, memory, quantised, trust
from .cache_layers import cache_length, is_supported, layers_with_keys, split_cache, states_of
from .call import RELEASE, GenerateCall
from .module_check import check_modules
from .reachable_code import inner_origin, is_from_generation_mixin, origin


def check_model(model: Any, device: Any) -> None:
    """Checks that the model's own code makes its logits from its tensors alone."""
    _check_config(model)
    _check_attention(model)
    if not is_from_generation_mixin(model._update_model_kwargs_for_generation):
        raise CannotReplay("the model has its own _update_model_kwargs_for_generation")
    check_modules(model, device)


def _check_config(model: Any) -> None:
    config = model.config
    text = config.get_text_config(decoder=True)
    if not trust.support(model):
        cause = f"the model type {config.model_type} is not known to replay right"
        raise CannotReplay(cause, TRUST)
    if getattr(text, "add_cross_attention", False) and not config.is_encoder_decoder:
        raise CannotReplay("it is a decoder without its encoder")
    if text._experts_implementation not in (None, "auto", "eager", "batched_mm", "grouped_mm"):
        raise CannotReplay(
            f"its experts run on {text._experts_implementation}",
            "Leave experts_implementation at its default to get the graph",
        )
    rope = str(getattr(text, "rope_parameters", ""))
    if "dynamic" in rope:
        raise CannotReplay("its rotary embedding changes with the length")
    if "longrope" in rope and RELEASE < (5, 23):
        cause = "this release of transformers keeps longrope's state in Python"
        raise CannotReplay(cause, "Upgrade to transformers 5.23 or later to get the graph")
    # Gemma 4's "vision" is for the images in the prompt, and leaves the new tokens causal.
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if is_bidirectional or not getattr(text, "is_causal", True):
        raise CannotReplay("its attention is not causal")


def _check_attention(model: Any) -> None:
    """A graph runs our attention, which is known to equal only transformers' own."""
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
            raise CannotReplay(
                f"its attention, {name}, runs code from {inner_origin(found)}",
                "Use transformers' own sdpa attention to get the graph",
            )


def check_call(call: GenerateCall, cache: Any) -> None:
    if call.synced_gpus:
        remedy = "A sharded model needs it; any other can turn it off"
        raise CannotReplay("synced_gpus is on", remedy)
    for name in ("attentions", "hidden_states"):
        if getattr(call.config, f"output_{name}"):
            raise CannotReplay(f"output_{name} is on", LEAVE_OUT)
    if not call.config.use_cache or cache is None:
        raise CannotReplay("use_cache is off", "Pass use_cache=True to get the graph")
    if modes := python_modes():
        cause = f"{modes[0]} sees each of torch's operations"
        raise CannotReplay(cause, "Call generate outside it")
    own = split_cache(cache)[0]
    if not is_supported(cache):
        kind = "offloaded cache" if getattr(own, "offloading", False) else type(own).__name__
        raise CannotReplay(
            f"the call uses a {kind} that is not the default one",
            "Leave cache_implementation out, and pass no cache but a DynamicCache",
        )
    _check_windows(call.model, own)


def check_filled_cache(call: GenerateCall, cache: Any) -> None:
    """Checks that the prefill has left each layer with a row of keys for each sequence, or none."""
    parts = split_cache(cache)
    if len(parts) > 1 and not call.model.config.is_encoder_decoder:
        raise CannotReplay("it is a decoder without its encoder")
    for part in parts:
        if not (layers := layers_with_keys(part)):
            raise CannotReplay("no layer of its cache holds keys")
        length = cache_length(part)
        for layer in layers:
            shapes = layer.keys.shape, layer.values.shape
            is_usual = all(len(shape) == 4 and shape[0] == len(call.ids) for shape in shapes)
            if not is_usual or layer.get_seq_length() != length:
                raise CannotReplay("its cache does not have one key for each token of each row")


def python_modes() -> tuple[str, ...]:
    """Names torch's modes that run Python for each operation, but for the stateless device mode."""
    modes = torch.overrides._get_current_function_mode_stack()
    modes += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return tuple(name for mode in modes if (name := type(mode).__name__) != "DeviceContext")


def _check_windows(model: Any, cache: Any) -> None:
    """A ring buffer holds more than its window, so the mask must hide what `cache` would drop."""
    text, support = model.config.get_text_config(decoder=True), trust.support(model)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(cache.layers)
    for layer, kind in zip(cache.layers, kinds, strict=False):
        if not getattr(layer, "is_sliding", False):
            continue
        setting = "attention_chunk_size" if kind == "chunked_attention" else "sliding_window"
        is_masked = support and support.windows and kind != "full_attention"
        # With a window of 1, transformers' cache drops nothing.
        if not (is_masked and 1 < layer.sliding_window == getattr(text, setting, None)):
            raise CannotReplay(
                f"its cache has a sliding window of {layer.sliding_window}, and its mask does not "
                "hide the same positions",
                "Check sliding_window and attention_chunk_size in the model's config",
            )


def check_cache_is_unreachable(cache: Any, user_code: list[Any]) -> None:
    reached = {*map(id, arrays_in(user_code, through_code=True))}
    own = split_cache(cache)[0]
    tensors = [layer.keys for layer in layers_with_keys(own)] + [*states_of(own).values()]
    if any(id(each) in reached for each in tensors):
        raise CannotReplay(
            "a logits processor or stopping criterion refers to the cache, which a graph leaves "
            "behind",
            "Give it no way to reach the cache to get the graph",
        )


def choose_experts(experts: Any, rows: int, beams: int, drafts: int) -> str | None:
    """Names an implementation that can be captured, and takes no more memory than plain's."""
    if not experts:
        return None
    weight, config, tokens = experts.down_proj, experts.config, rows * (drafts + 1)
    # In any other dtype or on any other card, the grouped product reads its offsets on the host.
    is_bfloat16 = weight.is_cuda and weight.dtype == torch.bfloat16
    can_group = is_bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    is_quantised = quantised.is_quantised(experts)
    if can_group and not is_quantised:
        return "grouped_mm"

    # The batched product copies each token's experts, which is fine if plain generate does so too.
    plain, chosen = config._experts_implementation, _experts_per_token(config)
    if plain == "auto":
        hidden, indices = weight.new_empty((tokens, 0)), weight.new_empty((0, chosen))
        plain = moe.get_best_experts_implementation(experts, hidden, indices)
    elif plain == "grouped_mm" and beams == 1 and not drafts:
        switches = hasattr(transformers.GenerationMixin, "_optimize_model_for_decode")
        plain = "batched_mm" if switches else plain
    if is_quantised:  # For weights of one byte, transformers has a grouped kernel of its own.
        return quantised.choose_experts(plain, can_group or weight.itemsize == 1)
    copied = tokens * chosen * sum(each.nbytes for each in experts.parameters()) // len(weight)
    if plain != "batched_mm" and copied > 2 * memory.SPARE_BYTES:
        raise CannotReplay(
            "a graph would copy the weights of each token's experts",
            "Experts replay at any batch size only in bfloat16, on a card such as the H100 or B200",
        )
    return "batched_mm"


def _experts_per_token(config: Any) -> int:
    for name in ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk"):
        if isinstance(count := getattr(config, name, None), int):
            return count
    raise CannotReplay("its config does not say how many experts a token takes")
