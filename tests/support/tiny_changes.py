"""What single model types need to be tiny, and the variants that take other paths through them."""

VOCAB, WINDOW = 256, 8
WORDS = range(3, 200)  # The ids outside this range are special.
IMAGE = 250  # This id holds the place of an image or a sound.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _each(kinds, **changes):
    return dict.fromkeys(kinds.split(), changes)


def _three_axes(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def _longrope(switch):
    """The rotary embedding changes once a sequence is longer than `switch`."""
    original = {"original_max_position_embeddings": switch}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8}
    rope |= original | {"long_factor": [4.0] * 8}
    return original | {"max_position_embeddings": 512, "rope_parameters": rope}


_SQUARE = {"image_size": 32, "patch_size": 16}
_HYBRID = [LINEAR, FULL] * 2

# These apply to a config of that type wherever it occurs, even inside another config.
CHANGES = {
    **_each(
        "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert"
        " roberta roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl",
        is_decoder=True,
    ),
    **_each("granitemoehybrid", layer_types=_HYBRID),
    **_each("lfm2 lfm2_moe", layer_types=["conv", FULL] * 2),
    **_each("hunyuan_v1_dense hunyuan_v1_moe ministral", head_dim=16),
    **_each("t5 mt5 longt5", decoder_start_token_id=0),
    **_each(
        "qwen4_text qwen4_moe_text qwen4_exp_text",
        indexer_n_heads=24,
        indexer_head_dim=16,
        indexer_budget=16,
        **_three_axes(2, 3, 3),
    ),
    **_each(
        "qwen2_vl_text qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text glm_ocr_text glm4v_text"
        " paddleocr_vl_text qwen2_5_omni_text qwen3_omni_moe_text",
        **_three_axes(2, 3, 3),
    ),
    **_each("qwen3_5_text qwen3_5_moe_text", head_dim=64, **_three_axes(2, 3, 3)),
    **_each("qwen3_vl qwen3_vl_moe", vision_config={"deepstack_visual_indexes": [0]}),
    **_each("llava mistral3 smolvlm idefics3", vision_config=_SQUARE),
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3": {"vision_config": _SQUARE, "mm_tokens_per_image": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4": {"text_config": {"num_kv_shared_layers": 2}},
    "got_ocr2": {"vision_config": {"image_size": 128, "output_channels": 16}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "qwen2_5_vl": {"vision_config": {"fullatt_block_indexes": [1], "window_size": 112}},
    "whisper": {"max_source_positions": 30, "begin_suppress_tokens": None},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "voxtral": {
        "audio_config": {"max_source_positions": 16, "intermediate_size": 256},
        "audio_token_id": IMAGE,
    },
    "qwen3_asr": {
        "audio_config": {"output_dim": 64, "downsample_hidden_size": 8},
        "audio_token_id": IMAGE,
    },
    "csm": {
        "num_codebooks": 4,
        "codebook_pad_token_id": 255,
        "depth_decoder_config": {"num_codebooks": 4, "backbone_hidden_size": 64},
        "codec_config": {"num_filters": 4, "upsample_groups": 64, "codebook_size": 64},
    },
    "dia": {
        "decoder_config": {"cross_hidden_size": 64, "num_channels": 2},
        "delay_pattern": [0, 1],
    },
}

# Each class is also built with these changes. "attn_implementation" goes to `from_pretrained`.
VARIANTS = {
    "FalconForCausalLM": {
        "alibi": {"alibi": True, "multi_query": False, "parallel_attn": False},
        "new_decoder": {"new_decoder_architecture": True, "num_kv_heads": 2},
    },
    "Gemma4ForCausalLM": {"shared_keys": {"num_kv_shared_layers": 2}},
    "Phi3ForCausalLM": {"longrope": _longrope(128), "past_longrope": _longrope(10)},
}
