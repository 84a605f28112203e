"""Sorts the arguments of a step's forward pass into constants and those that change."""

from typing import Any

import torch

from . import LEAVE_OUT, CannotReplay

# These describe the prompt's images and sounds. A step has none, since a new token is text.
PROMPT_ONLY = {
    *("input_features", "mm_token_type_ids", "image_grid_thw", "video_grid_thw"),
    *("second_per_grid_ts", "image_sizes"),
}


class Unread(torch.Tensor):  # type: ignore[misc]
    """Stands for any other tensor that each step is given, and raises if the step reads it."""

    _argument: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        name = next(each._argument for each in leaves if isinstance(each, cls))
        raise CannotReplay(f"each step takes {name}", "If you can, leave it out to get the graph")


def as_arguments(constants: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    arguments = dict(constants)
    for name in (name for name, value in constants if value is Unread):
        arguments[name] = torch.empty(0).as_subclass(Unread)
        arguments[name]._argument = name
    return arguments


def position_argument(inputs: dict[str, Any], config: Any) -> str:
    """Names the argument that takes the position ids, if any does."""
    name = "decoder_position_ids" if config.is_encoder_decoder else "position_ids"
    return name if name in inputs else ""


def encoder_mask(inputs: dict[str, Any], config: Any) -> Any:
    """Returns the mask of the encoder's output, or None if cross-attention sees all of it."""
    if config.model_type == "whisper":  # Its mask is for the sound, and its decoder ignores it.
        return None
    return getattr(inputs["encoder_outputs"], "attention_mask", inputs.get("attention_mask"))


def constant_inputs(
    inputs: dict[str, Any], config: Any, encoded: int
) -> tuple[tuple[str, Any], ...]:
    """Returns a step's constant inputs, and checks that a workspace has buffers for the others.

    `encoded` counts the positions of any encoder's output.
    """
    supplied = {"attention_mask", position_argument(inputs, config)}
    if config.is_encoder_decoder:
        supplied |= {"decoder_attention_mask", "encoder_outputs"}
    for name, value in inputs.items():
        if name not in supplied and not isinstance(value, (int, float, str, torch.Tensor)):
            raise CannotReplay(f"each step takes {name}", LEAVE_OUT)
        if name in supplied and name.endswith("mask") and value.dim() != 2:
            raise CannotReplay(f"{name} has {value.dim()} axes", "Pass it as [batch, length]")
    mask = encoder_mask(inputs, config) if config.is_encoder_decoder else None
    if mask is not None and mask.shape[1:] != (encoded,):
        raise CannotReplay("its encoder's output is not as long as its mask")
    return tuple(
        (k, Unread if torch.is_tensor(v) else v) for k, v in inputs.items() if k not in supplied
    )
