"""Whether a call can replay, and what it must share with another to use the same graphs."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._rules import Rules
from . import eligibility as _trust
from . import graphs as _graphs
from .attention import PIECE
from .cache import Layout, position_bytes
from .cache_transfer import filled_layers, halves, is_usual
from .call import Call
from .memory import SPARE_BYTES, capacity_for, rounded_up
from .obstacle import Obstacle
from .runner import Runner
from .versions import CACHE

MOST_DRAFTS = 64
_LEAVE_OUT = "Leave that out to get the graph"


class Shape(NamedTuple):
    """Calls that agree in this can share graphs."""

    rows: int
    width: int
    drafts: int
    own: tuple[Layout, ...]
    cross: tuple[Layout, ...]
    encoded: int  # room for the encoder's output
    constants: tuple[tuple[str, Any], ...]  # arguments of the forward pass
    positions: str  # the argument that takes them, if one does
    logits: Any  # their dtype
    settings: tuple[Any, ...]


def settings(device: Any) -> tuple[Any, ...]:
    """What a capture fixes of torch's state."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        _graphs.lane(device),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        (cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        cuda.flash_sdp_enabled(),
        _modes(),
    )


def _modes() -> tuple[str, ...]:
    """Those that run Python for each operation. A default device is one, but keeps no state."""
    modes = torch.overrides._get_current_function_mode_stack()
    modes += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return tuple(name for mode in modes if (name := type(mode).__name__) != "DeviceContext")


def drafts_asked(call: Call) -> int:
    return min(int(call.config.prompt_lookup_num_tokens or 0), MOST_DRAFTS)


def drafts_for(call: Call, eager: Runner, rules: Rules) -> int:
    """Drafts never change the output, so a call that cannot use them goes without."""
    config, count = call.model.config, drafts_asked(call)
    by_step = rules.needs_scores or call.wants("logits") or call.stops.others
    # An encoder-decoder takes positions from the cache, and a caller expects a rectangular one.
    in_step = config.is_encoder_decoder or eager.cache_is_seen
    if by_step or call.width > 1 or rules.masked_step > 0 or (in_step and len(call.ids) > 1):
        return 0
    if count and not hasattr(config.get_text_config(decoder=True), "rope_parameters"):
        reach = halves(eager.cache)[0].get_seq_length() + rules.max_new_tokens + count
        return count if reach <= eager.positions else 0  # the end of the table of positions
    return count


def check_call(call: Call, cache: Any) -> None:
    if call.synced_gpus:
        raise Obstacle("synced_gpus is on", "A sharded model needs it; any other can turn it off")
    for name in ("attentions", "hidden_states"):
        if getattr(call.config, f"output_{name}"):
            raise Obstacle(f"output_{name} is on", _LEAVE_OUT)
    if not call.config.use_cache or cache is None:
        raise Obstacle("use_cache is off", "Pass use_cache=True to get the graph")
    if modes := _modes():
        raise Obstacle(f"{modes[0]} sees each of torch's operations", "Call generate outside it")
    own = halves(cache)[0]
    if not is_usual(cache):
        kind = "offloaded cache" if getattr(own, "offloading", False) else type(own).__name__
        raise Obstacle(
            f"the call uses a {kind} that is not the default one",
            "Leave cache_implementation out, and pass no cache but a DynamicCache",
        )
    _check_windows(call.model.config, own)


def _check_windows(config: Any, cache: Any) -> None:
    """A ring holds more than its window, so the model's mask must hide what the cache drops."""
    text = config.get_text_config(decoder=True)
    masked = text.sliding_window if config.model_type in _trust.SLIDING_TYPES else 0
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(cache.layers)
    for layer, kind in zip(cache.layers, kinds, strict=False):
        if not layer.is_sliding:
            continue
        # With a window of 1, transformers' cache drops nothing.
        if not (kind == "sliding_attention" and layer.sliding_window == masked > 1):
            raise Obstacle(
                f"its cache has a sliding window of {layer.sliding_window}, and its mask does not "
                "hide the same positions",
                "Check sliding_window and attention_chunk_size in the model's config",
            )


def step_inputs(call: Call, eager: Runner) -> dict[str, Any]:
    """What the eager runner would pass next, less the tokens and the cache."""
    dropped = (CACHE, "input_ids", "decoder_input_ids", "input_features")
    return {k: v for k, v in eager.next_inputs().items() if v is not None and k not in dropped}


def shape_of(call: Call, eager: Runner, drafts: int) -> Shape:
    own, *cross = halves(eager.cache)
    inputs, config = step_inputs(call, eager), call.model.config
    tensors = {"attention_mask", "position_ids"}
    if config.is_encoder_decoder:
        tensors = {"attention_mask", "decoder_attention_mask", "encoder_outputs"}
        tensors.add("decoder_position_ids")
    for name, value in inputs.items():
        if name not in tensors and not isinstance(value, (int, float, str)):
            raise Obstacle(f"each step takes {name}", _LEAVE_OUT)
        if name.endswith(("mask", "ids")) and value.dim() != 2:
            raise Obstacle(f"{name} has {value.dim()} axes", "Pass it as [batch, length]")

    rows, crossed, encoded = len(call.ids), _layouts(cross[0], 0) if cross else (), 0
    if cross:
        encoded = cross[0].get_seq_length()
        if config.model_type != "whisper":  # it cannot mask, and its length never changes
            room, size = _room(encoded, 64), position_bytes(crossed, rows)
            is_small = (room - encoded) * size <= SPARE_BYTES
            encoded = room if is_small else min(room, capacity_for(encoded, size))
    return Shape(
        rows=rows,
        width=call.width,
        drafts=drafts,
        own=_layouts(own, drafts),
        cross=crossed,
        encoded=encoded,
        constants=tuple((k, v) for k, v in inputs.items() if k not in tensors),
        positions=next((name for name in inputs if name.endswith("position_ids")), ""),
        logits=eager.logits.dtype,
        settings=settings(eager.logits.device),
    )


def _layouts(cache: Any, drafts: int) -> tuple[Layout, ...]:
    # A ring also has room for drafts, and for the step that the host is ahead.
    return tuple(
        Layout(tensor.shape[1], tensor.shape[3], tensor.dtype, ring)
        for layer in filled_layers(cache)
        for ring in [_room(layer.sliding_window + drafts + 1, 16) if layer.is_sliding else 0]
        for tensor in (layer.keys, layer.values)
    )


def _room(count: int, step: int) -> int:
    """For keys that will not grow in number: whole steps, or whole pieces of attention."""
    return rounded_up(count, step if count <= PIECE else PIECE)
