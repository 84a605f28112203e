"""What single model types need to be tiny, and the variants that take other paths through them."""

VOCAB, WINDOW = 256, 8
WORDS = range(3, 200)  # The ids outside this range are special.
IMAGE = 250  # This id holds the place of an image or a sound.
FULL, SLIDING = "full_attention", "sliding_attention"
CHUNKED, LINEAR = "chunked_attention", "linear_attention"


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


def _over(kind, **changes):
    """Gives a composite model a decoder of another type."""
    return {"text_config": {"model_type": kind, **changes}}


def _decoders(*kinds):
    """Gives an encoder a decoder of each type, as variants."""
    return {kind: {"decoder": {"model_type": kind}} for kind in kinds}


_SQUARE = {"image_size": 32, "patch_size": 16}
_WINDOWED = {"fullatt_block_indexes": [1], "window_size": 112}
_DEEP = {"deepstack_visual_indexes": [0]}
_SIGLIP = {"model_type": "siglip_vision_model"}
_CROSS = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_SPECIAL = {"decoder_start_token_id": 1, "pad_token_id": 0}
_CONVOLUTIONS = {"conv_dim": [8] * 7}
_IMAGE_CODES = {"<image>": IMAGE, "<|extra_200|>": IMAGE + 1, "IMGIMGAZ": 254}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": WINDOW}

# These apply to a config of that type wherever it occurs, even inside another config.
CHANGES = {
    **_each(
        "bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert rembert"
        " roberta roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl reformer",
        is_decoder=True,
    ),
    **_each("hunyuan_v1_dense hunyuan_v1_moe ministral", head_dim=16),
    **_each("t5 mt5 longt5 udop", decoder_start_token_id=0),
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "o_groups": 2,
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "mistral4": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "xmod": {"is_decoder": True, "default_language": "en_XX"},
    # These have recurrent or convolution states.
    **_each("lfm2 lfm2_moe", layer_types=["conv", FULL]),
    **_each("zamba zamba2", layers_block_type=[LINEAR, "hybrid"] * 2),
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
    # These have three axes of positions.
    **_each(
        "qwen2_vl_text qwen2_5_vl_text qwen3_vl_text qwen3_vl_moe_text glm_ocr_text glm4v_text"
        " paddleocr_vl_text qwen2_5_omni_text qwen3_omni_moe_text cosmos3_edge_text",
        **_three_axes(2, 3, 3),
    ),
    **_each(
        "qwen4_text qwen4_moe_text qwen4_exp_text",
        indexer_n_heads=24,
        indexer_head_dim=16,
        indexer_budget=16,
        indexer_kv_heads=1,
        indexer_compress_ratio=4,
        **_three_axes(2, 3, 3),
    ),
    **_each("qwen3_5_text qwen3_5_moe_text", head_dim=64, **_three_axes(2, 3, 3)),
    **_each("glm4v_moe_text hy_v4_vl_text", **_three_axes(2, 1, 1)),
    "cohere_compass_text": {
        "rope_parameters": dict.fromkeys([SLIDING, FULL], _ROPE | {"mrope_section": [3, 3, 2]})
    },
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32], **_three_axes(3, 3, 2)},
    "hunyuan_vl_text": {"head_dim": 16, **_three_axes(2, 2, 2, 2)},
    # These take images.
    **_each("qwen3_vl qwen3_vl_moe cohere_compass cosmos3_omni", vision_config=_DEEP),
    **_each(
        "llava mistral3 smolvlm idefics3 paligemma blip blip-2 instructblip git kosmos-2",
        vision_config=_SQUARE,
    ),
    **_each("qwen2_5_vl exaone4_5 hyperclovax_vision_v2", vision_config=_WINDOWED),
    **_each("chameleon emu3", vocabulary_map=_IMAGE_CODES),
    **_each("fast_vlm", vision_config=_SIGLIP),
    **_each("molmo2 molmo3", adapter_config={"vision_feature_layer": [1, 0]}),
    "apertus1p5": {
        "audio_config": {"codebook_dim": 64, "codebook_size": 2},
        "vision_config": {"codebook_size": 2},
        "image_token_offset": 252,
        "audio_token_offset": 254,
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "florence2": {
        "vision_config": {
            **{name: [4] * 4 for name in ("embed_dim", "num_heads", "num_groups")},
            "depths": [1] * 4,
        }
    },
    "gemma3": {"vision_config": _SQUARE, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": {"num_kv_shared_layers": 2}},
    "got_ocr2": {"vision_config": {"image_size": 128, "output_channels": 16}},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/1",
        **_over("granite4_vision_text"),
    },
    "janus_vqgan": {"num_embeddings": 8},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2, "max_img_size": 224}},
    "pix2struct_vision_model": {"patch_embed_hidden_size": 16},
    # These take sound.
    "qwen3_omni_moe_thinker": {"vision_start_token_id": IMAGE + 1, "vision_config": _DEEP},
    "qwen2_5_omni_thinker": {"vision_start_token_id": IMAGE + 1, "vision_config": _WINDOWED},
    **_each("speecht5 wav2vec2", **_CONVOLUTIONS),
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "muse_spark_audio": {"hidden_sizes": [8] * 4, "num_hidden_layers": 4},
    "parakeet_encoder": {"num_mel_bins": 128},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "moonshine": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "moonshine_streaming": {
        "num_key_value_heads": 4,
        "encoder_config": {"num_key_value_heads": 4, "sliding_windows": [[16, 4]] * 2},
    },
    "phi4_multimodal_audio": {
        **dict.fromkeys(["ext_pw_out_channel", "depthwise_separable_out_channel"], 64),
        "num_blocks": 1,
        "nemo_conv_channels": 8,
    },
    "qwen3_asr": {
        "audio_config": {"output_dim": 64, "downsample_hidden_size": 8},
        "audio_token_id": IMAGE,
    },
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "depths": [1] * 7},
    "qwen2_audio": {"audio_config": {"max_source_positions": 8}, "audio_token_index": IMAGE},
    "voxtral": {
        "audio_config": {"max_source_positions": 16, "intermediate_size": 256},
        "audio_token_id": IMAGE,
    },
    "whisper": {"max_source_positions": 30, "begin_suppress_tokens": None},
    # These make sound.
    "csm": {
        "num_codebooks": 4,
        "codebook_pad_token_id": 255,
        "depth_decoder_config": {"num_codebooks": 4, "backbone_hidden_size": 64},
        "codec_config": {"upsample_groups": 64, "codebook_size": 64},
    },
    "dia": {
        "decoder_config": {"cross_hidden_size": 64, "num_channels": 2},
        "delay_pattern": [0, 1],
    },
    "musicgen": {
        "text_encoder": {"model_type": "t5"},
        "audio_encoder": {"model_type": "encodec", "codebook_size": VOCAB, "codebook_dim": 64},
        "decoder": {"model_type": "musicgen_decoder", "pad_token_id": VOCAB, "bos_token_id": VOCAB},
    },
    # These join any encoder to any decoder.
    "encoder-decoder": {
        "encoder": {"model_type": "bert", "is_decoder": False},
        "decoder": _CROSS,
        **_SPECIAL,
    },
    "speech-encoder-decoder": {
        "encoder": {"model_type": "wav2vec2"},
        "decoder": _CROSS,
        **_SPECIAL,
    },
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit", **_SQUARE},
        "decoder": _CROSS,
        **_SPECIAL,
    },
}

_EAGER = {"attn_implementation": "eager"}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}

# Each class is also built with these changes.
VARIANTS = {
    "CohereForCausalLM": {"normed_keys": {"use_qk_norm": True}},
    "DeepseekV2ForCausalLM": {"lite": {"q_lora_rank": None}},
    "DeepseekV3ForCausalLM": {"yarn": {"rope_parameters": _YARN}},
    "DogeForCausalLM": {"experts": {"is_moe": True}},
    "EncoderDecoderModel": _decoders("gpt2", "roberta"),
    "FalconForCausalLM": {
        "alibi": {"alibi": True, "multi_query": False, "parallel_attn": False},
        "new_decoder": {"new_decoder_architecture": True, "num_kv_heads": 2},
    },
    "GPT2LMHeadModel": {
        "upcast": _EAGER | {"reorder_and_upcast_attn": True},
        "scaled_by_layer": {"scale_attn_by_inverse_layer_idx": True},
    },
    "GPTBigCodeForCausalLM": {"many_keys": {"multi_query": False}},
    "Gemma2ForCausalLM": {"soft_cap": _EAGER | {"attn_logit_softcapping": 1.0}},
    "Gemma4ForCausalLM": {
        "shared_keys": {"num_kv_shared_layers": 2},
        "experts": {
            **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
            **{"moe_intermediate_size": 32, "attention_k_eq_v": True},
            **{"num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"},
        },
    },
    "Gemma4ForConditionalGeneration": {
        "image_blocks": {"text_config": {"use_bidirectional_attention": "vision"}}
    },
    "GraniteMoeHybridForCausalLM": {"rope": {"position_embedding_type": "rope"}},
    "LlamaForCausalLM": {
        "dynamic_rope": {"rope_parameters": _DYNAMIC, "max_position_embeddings": 20}
    },
    "LlavaForConditionalGeneration": {"mistral": _over("mistral"), "qwen2": _over("qwen2")},
    "OPTForCausalLM": {"projected": {"word_embed_proj_dim": 32, "do_layer_norm_before": False}},
    "PaliGemmaForConditionalGeneration": {"gemma2": _over("gemma2")},
    "Phi3ForCausalLM": {
        "longrope": _longrope(128),
        "past_longrope": _longrope(5),
        "across_longrope": _longrope(20),
    },
    "Pix2StructForConditionalGeneration": {"no_decoder": {"text_config": {"is_decoder": False}}},
    "VisionEncoderDecoderModel": _decoders("gpt2", "trocr", "mbart"),
}
