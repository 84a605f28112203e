"""Prompts for tiny models, with images or sound for the types that `MEDIA` names."""

import inspect

import torch

from .tiny_changes import IMAGE, WORDS

ROWS = 3


def tiny_inputs(model, length=14, seed=0, media=True):
    """Returns three prompts with `length` words or a few less, which are padded."""
    torch.manual_seed(seed)
    config = model.config
    media &= not type(model).__name__.endswith(("ForCausalLM", "ForTextToText"))
    inputs = (MEDIA.get(config.model_type, _text) if media else _text)(config, length)
    if "mm_token_type_ids" not in inspect.signature(model.forward).parameters:
        inputs.pop("mm_token_type_ids", None)
    return {name: value.to(model.device) for name, value in inputs.items()}


def _text(config, length, placeholders=()):
    words = torch.randint(WORDS.start, WORDS.stop, (ROWS, length))
    middle = torch.tensor([placeholders] * ROWS, dtype=torch.int64)
    ids = torch.cat([words[:, :6], middle, words[:, 6:]], 1)
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[3], [0], [5]])).long()
    if config.is_encoder_decoder:
        mask = mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}


def _media(places, types=None, **values):
    """Gives each prompt `places` placeholders, or no text if that is 0.

    A tuple among `values` is the shape of a row's random values, and a list is the row itself.
    `types` names an input that marks the placeholders.
    """

    def inputs(config, length):
        found = _text(config, length, [IMAGE] * places) if places else {}
        for name, value in values.items():
            is_shape = isinstance(value, tuple)
            found[name] = torch.randn(ROWS, *value) if is_shape else torch.tensor([value] * ROWS)
        return found | ({types: (found["input_ids"] == IMAGE).long()} if types else {})

    return inputs


def _patches(config, length):
    """Gives flat patches and their grid, from which the model takes three axes of positions."""
    vision = config.vision_config
    frames = getattr(vision, "temporal_patch_size", 1)
    inputs = _text(config, length, [IMAGE + 1, *[IMAGE] * 6, IMAGE + 2])
    return inputs | {
        "pixel_values": torch.randn(ROWS * 24, 3 * frames * vision.patch_size**2),
        "image_grid_thw": torch.tensor([[1, 4, 6]] * ROWS),
        "mm_token_type_ids": (inputs["input_ids"] == IMAGE).long(),
    }


def _frames(name, per_word, *features):
    """Gives an encoder padded rows of samples or frames, which it may shorten."""

    def inputs(config, length):
        mask = _text(config, length)["attention_mask"].repeat_interleave(per_word, 1)
        values = torch.rand(*mask.shape, *features) * 2  # Pix2Struct reads places from these.
        return {name: values, "attention_mask": mask}

    return inputs


def _beside_picture(config, length):
    """Gives an image that takes no place in the prompt."""
    return _text(config, length) | {"pixel_values": torch.randn(ROWS, *_PICTURE)}


_PICTURE = (3, 32, 32)
_BY_TYPES = {
    "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe": _patches,
    "glm_ocr glm4v glm4v_moe glm46v glm5_next cohere_compass cosmos3_edge cosmos3_omni": _patches,
    "ernie4_5_vl_moe lfm3_vl llava_onevision1_5 minimax_m3_vl qwen4_exp exaone4_5": _patches,
    "qwen2_5_omni_thinker qwen3_omni_moe_thinker hyperclovax_vision_v2": _patches,
    "gemma3": _media(4, "token_type_ids", pixel_values=_PICTURE),
    "llava": _media(4, pixel_values=_PICTURE),
    "paligemma": _media(4, "token_type_ids", pixel_values=_PICTURE),
    "blip blip-2 git": _beside_picture,
    "vision-encoder-decoder": _media(0, pixel_values=_PICTURE),
    "mistral3": _media(1, pixel_values=_PICTURE, image_sizes=[32, 32]),
    "smolvlm idefics3": _media(1, pixel_values=(1, *_PICTURE)),
    "got_ocr2": _media(4, pixel_values=(3, 128, 128)),
    "whisper": _media(0, input_features=(80, 60)),
    "moonshine moonshine_streaming speecht5 speech-encoder-decoder": _frames("input_values", 640),
    "canary cohere_asr cohere_asr_v2": _frames("input_features", 8, 128),
    "seamless_m4t seamless_m4t_v2": _frames("input_features", 8, 160),
    "speech_to_text": _frames("input_features", 4, 80),
    "pix2struct": _frames("flattened_patches", 1, 18),
    "qwen2_audio": _media(4, input_features=(128, 16), feature_attention_mask=[1] * 16),
    "voxtral": _media(4, input_features=(128, 32)),
    "qwen3_asr": _media(13, input_features=(128, 100), input_features_mask=[1] * 100),
}
MEDIA = {kind: inputs for kinds, inputs in _BY_TYPES.items() for kind in kinds.split()}
