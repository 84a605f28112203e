"""What two calls must have in common to replay the same graphs."""

from typing import Any, NamedTuple

import torch

from . import eligibility, graphs, memory
from .cache import TensorSpec, position_bytes, split_cache, tensor_specs
from .call import GenerateCall
from .runner import EagerRunner


class GraphKey(NamedTuple):
    rows: int
    beams: int
    drafts: int
    self_attention: tuple[TensorSpec, ...]
    cross_attention: tuple[TensorSpec, ...]
    encoder_capacity: int  # The cross-attention cache has this many positions.
    constants: tuple[tuple[str, Any], ...]  # These arguments of the forward pass are not tensors.
    position_argument: str  # This argument takes the position ids, if any does.
    experts_implementation: str | None  # None stands for the model's own.
    logits_dtype: Any
    torch_settings: tuple[Any, ...]


def graph_key(call: GenerateCall, eager: EagerRunner, drafts: int, experts_module: Any) -> GraphKey:
    """Raises `CannotReplay` if a graph cannot take the step's inputs or the experts."""
    cache, *cross = split_cache(eager.cache)
    inputs, config, rows = eager.next_inputs(), call.model.config, len(call.ids)
    constants = eligibility.constant_inputs(inputs, config.is_encoder_decoder)
    cross_specs = tensor_specs(cross[0], 0) if cross else ()
    capacity = cross[0].get_seq_length() if cross else 0
    if cross and config.model_type != "whisper":  # Whisper has one length, and cannot mask padding.
        padded, size = memory.aligned(capacity, 64), position_bytes(cross_specs, rows)
        is_cheap = (padded - capacity) * size <= memory.SPARE_BYTES
        capacity = padded if is_cheap else min(padded, memory.capacity_for(capacity, size))
    return GraphKey(
        rows=rows,
        beams=call.num_beams,
        drafts=drafts,
        self_attention=tensor_specs(cache, drafts),
        cross_attention=cross_specs,
        encoder_capacity=capacity,
        constants=constants,
        position_argument=next((name for name in inputs if name.endswith("position_ids")), ""),
        experts_implementation=eligibility.choose_experts(
            experts_module, rows, call.num_beams, drafts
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
