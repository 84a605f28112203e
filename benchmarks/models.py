"""Models with the shapes of real ones and random bfloat16 weights, and prompts for them."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
MAX_SAVED_BYTES = 2**32  # A larger model's weights go to from_pretrained without a file.
IMAGE_PATCHES = 16  # An image has this many patches a side, and takes a token for every four.


def now() -> float:
    """Returns the time once the GPU, if there is one, has finished its work."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def llama(width: int, inner: int, layers: int, **more: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    return tf.LlamaConfig(**sizes, max_position_embeddings=131072, **more)


def whisper_small() -> Any:
    sizes = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    return tf.WhisperConfig(**sizes, d_model=768)


def qwen3_5_small() -> Any:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    return tf.Qwen3_5TextConfig(**sizes, tie_word_embeddings=True)


def qwen3_vl_small() -> Any:
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    vision: dict[str, Any] = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096}
    vision |= {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]}
    return tf.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)


def gemma4_small() -> Any:
    sizes = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
    sizes |= {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    kinds = (["sliding_attention"] * 4 + ["full_attention"]) * 7
    return tf.Gemma4TextConfig(**sizes, layer_types=kinds, final_logit_softcapping=30.0)


def qwen3(kind: Any, width: int, layers: int, heads: int, key_heads: int, **more: Any) -> Any:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "head_dim": 128}
    return kind(**sizes, num_attention_heads=heads, num_key_value_heads=key_heads, **more)


def smollm2() -> Any:
    config = llama(576, 1536, 30, tie_word_embeddings=True)
    config.update({"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64})
    config.vocab_size = 49152
    return config


SHAPES: dict[str, Callable[[], Any]] = {
    "Llama 3.2 1B": lambda: llama(2048, 8192, 16, tie_word_embeddings=True),
    "GPT-2": tf.GPT2Config,
    "T5 small": tf.T5Config,
    "Whisper small": whisper_small,
    "Llama 3.1 8B": lambda: llama(4096, 14336, 32),
}
FAMILIES: dict[str, Callable[[], Any]] = {
    "Qwen3.5 0.8B": qwen3_5_small,
    "Qwen3-VL 2B, with an image": qwen3_vl_small,
    "Gemma 4 E2B": gemma4_small,
    "gpt-oss 20B": lambda: tf.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
}
LAYER_SHAPES: dict[str, Callable[[], Any]] = {
    "Qwen3 0.6B": lambda: qwen3(
        tf.Qwen3Config, 1024, 28, 16, 8, intermediate_size=3072, tie_word_embeddings=True
    ),
    "Gemma 2 2B": tf.Gemma2Config,
    "Phi-3 mini": lambda: tf.Phi3Config(sliding_window=2047),
    "Qwen3 30B-A3B": lambda: qwen3(tf.Qwen3MoeConfig, 2048, 48, 32, 4, norm_topk_prob=True),
    "SmolLM2 135M": smollm2,
}


def build(config: Any) -> Any:
    """Saves a new model, and loads it as users load theirs."""
    config.update(IDS | {"decoder_start_token_id": 1})
    auto = tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM
    if config.model_type == "whisper":
        auto = tf.AutoModelForSpeechSeq2Seq
    elif hasattr(config, "vision_config"):
        auto = tf.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = auto.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        if model.get_memory_footprint() <= MAX_SAVED_BYTES:
            model.save_pretrained(folder)
            model = auto.from_pretrained(folder, device_map=DEVICE)
        else:
            weights = {"config": config, "state_dict": model.state_dict(), "dtype": model.dtype}
            model = type(model).from_pretrained(None, **weights, device_map=DEVICE)
    model.generation_config = tf.GenerationConfig(**IDS, decoder_start_token_id=1)
    return model


def prompts(model: Any, rows: int, length: int) -> dict[str, Any]:
    config = model.config
    if config.model_type == "whisper":
        return {"input_features": torch.randn(rows, 80, 3000, device=DEVICE, dtype=model.dtype)}
    # The special tokens of a model with images are at the end of its vocabulary.
    text_ids = getattr(config, "vision_start_token_id", None) or config.vocab_size
    ids = torch.randint(3, text_ids, (rows, length), device=DEVICE)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if vision := getattr(config, "vision_config", None):
        ids[:, 1 : 1 + IMAGE_PATCHES**2 // 4] = config.image_token_id
        shape = rows * IMAGE_PATCHES**2, 3 * vision.temporal_patch_size * vision.patch_size**2
        inputs |= {
            "pixel_values": torch.randn(shape, device=DEVICE, dtype=model.dtype),
            "image_grid_thw": ids.new_tensor([[1, IMAGE_PATCHES, IMAGE_PATCHES]] * rows),
            "mm_token_type_ids": (ids == config.image_token_id).long(),
        }
    return inputs
