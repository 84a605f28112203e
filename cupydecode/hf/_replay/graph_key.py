"""What two calls must have in common to replay the same graphs."""

from typing import Any, NamedTuple

import torch

from . import eligibility, graphs, memory
from .cache_layers import LayerSpec, cache_length, layer_specs, position_bytes, split_cache
from .call import GenerateCall
from .runner import EagerRunner
from .step_inputs import constant_inputs, position_argument


class GraphKey(NamedTuple):
    rows: int  # This includes those that pad the batch.
    beams: int
    drafts: int
    self_attention: tuple[LayerSpec, ...]
    cross_attention: tuple[LayerSpec, ...]
    encoder_capacity: int  # The cross-attention cache has this many positions.
    encoder_width: int
    constants: tuple[tuple[str, Any], ...]  # These are from `constant_inputs`.
    position_argument: str  # This argument takes the position ids, if any does.
    position_axes: tuple[int, ...]  # These come before their rows, as for time, height and width.
    experts_implementation: str | None  # None stands for the model's own.
    logits_dtype: Any
    torch_settings: tuple[Any, ...]


def graph_key(
    call: GenerateCall, eager: EagerRunner, rows: int, drafts: int, experts_module: Any
) -> GraphKey:
    """Raises `CannotReplay` if a graph cannot take the step's inputs or the experts."""
    cache, *cross = split_cache(eager.cache)
    inputs, config = eager.next_inputs(), call.model.config
    cross_specs = layer_specs(cross[0], 0) if cross else ()
    capacity = cache_length(cross[0]) if cross else 0
    constants, positions = (
        constant_inputs(inputs, config, capacity),
        position_argument(inputs, config),
    )
    # Whisper's sounds have one length, as images do, and their decoders cannot mask padding.
    if cross and config.model_type != "whisper" and call.model.main_input_name != "pixel_values":
        padded, size = memory.aligned(capacity, 64), position_bytes(cross_specs, rows)
        is_cheap = (padded - capacity) * size <= memory.SPARE_BYTES
        capacity = padded if is_cheap else min(padded, memory.capacity_for(capacity, size))
    return GraphKey(
        rows=rows,
        beams=call.num_beams,
        drafts=drafts,
        self_attention=layer_specs(cache, drafts),
        cross_attention=cross_specs,
        encoder_capacity=capacity,
        encoder_width=inputs["encoder_outputs"][0].shape[-1] if cross else 0,
        constants=constants,
        position_argument=positions,
        position_axes=tuple(inputs[positions].shape[:-2]) if positions else (),
        experts_implementation=eligibility.choose_experts(
            experts_module, len(call.ids), call.num_beams, drafts
        ),
        logits_dtype=eager.logits.dtype,
        torch_settings=torch_settings(eager.logits.device),
    )


def torch_settings(device: Any) -> tuple[Any, ...]:
    """Returns the part of torch's global state that a capture freezes into its graph."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        graphs.replay_stream(device),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        (cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        cuda.flash_sdp_enabled(),
        eligibility.python_modes(),
    )
