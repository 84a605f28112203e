"""Makes the config of any model type tiny, with the rules that suit most types."""

import contextlib
import copy
import dataclasses
import re

import transformers

from .tiny_changes import CHANGES, CHUNKED, FULL, IMAGE, SLIDING, VOCAB, WINDOW

_LAYER_COUNTS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers"}
# A field with such a name makes some layers differ from others, which takes four layers to show.
_PATTERN = re.compile(r"layer(?!_?norm|drop|_scale|_types$)|pattern|period|_step$")


def _by_name(values):
    return {name: value for value, names in values for name in names.split()}


# A config that sets one of these fields gets this value instead.
_SIZES = _by_name(
    [
        (VOCAB, "vocab_size vocab_size_per_layer_input decoder_vocab_size text_vocab_size"),
        (VOCAB, "unpadded_vocab_size output_vocab_size"),
        (64, "hidden_size n_embd d_model word_embed_proj_dim embed_dim out_hidden_size"),
        (64, "embedding_size projection_dim text_hidden_size audio_hidden_size hidden_dim"),
        (64, "projector_hidden_size projector_input_dim projector_output_dim vision_output_dim"),
        (64, "projection_hidden_dim projection_intermediate_size adapter_out_dim emb_dim"),
        (64, "encoder_hidden_size moe_hidden_size"),
        (96, "intermediate_size ffn_dim ffn_hidden_size d_ff dff encoder_ffn_dim decoder_ffn_dim"),
        (96, "intermediate_size_mlp dense_intermediate_size mlp_dim mlp_intermediate_size"),
        (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
        (32, "shared_experts_intermediate_size mlp_only_intermediate_size"),
        (32, "base_channels latent_channels subsampling_conv_channels conv_channels"),
        (32, "q_lora_rank o_lora_rank global_head_dim"),
        (16, "head_dim d_kv kv_channels kv_lora_rank v_head_dim index_head_dim indexer_head_dim"),
        (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim"),
        (16, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
        (16, "hidden_size_per_layer_input swa_head_dim"),
        (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads"),
        (8, "laurel_rank hc_lowrank num_filters"),
        (WINDOW, "window_size sliding_window_size attention_window_size local_attention"),
        # A short answer must pass each length at which a model starts to attend differently.
        (WINDOW, "index_topk keep_window_size floor_scale log_scaling_n_floor rel_extent"),
        (2, "index_block_size index_topk_blocks index_kpool"),
        (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
        (4, "encoder_attention_heads decoder_attention_heads linear_num_value_heads"),
        (4, "encoder_num_attention_heads decoder_num_attention_heads linear_num_heads"),
        (4, "num_encoder_attention_heads num_decoder_attention_heads"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        # With few heads, an indexer gives many keys a score of exactly 0, and so picks by chance.
        (24, "index_n_heads indexer_n_heads"),
        (2, "linear_num_key_heads swa_num_key_value_heads moe_k moe_topk max_window_layers"),
        (2, "encoder_layers num_encoder_layers encoder_num_hidden_layers depth"),
        (2, "decoder_layers num_decoder_layers decoder_num_hidden_layers"),
        (1, "n_group topk_group first_k_dense_replace n_groups num_dense_layers"),
    ]
)
# A config that has one of these fields gets this value, even if its default is None.
_ALWAYS = _by_name(
    [
        (2, "num_key_value_heads num_experts_per_tok"),
        (0, "pad_token_id"),
        (1, "bos_token_id decoder_start_token_id"),
        (2, "eos_token_id"),
        (IMAGE, "image_token_id image_token_index"),
        (IMAGE + 1, "vision_start_token_id"),
    ]
)
_WINDOWS = ("sliding_window", "attention_chunk_size")


def tiny_config(kind, windows=True, **changes):
    """Returns a tiny config of a model type or a config class.

    A change to a sub-config is a dictionary, which may name another "model_type". A change to
    `...` leaves the field to the config. With `windows`, the config gets a sliding or chunked
    window if it can have one.
    """
    cls = transformers.CONFIG_MAPPING[kind] if isinstance(kind, str) else kind
    changes = _merged(CHANGES.get(cls.model_type, {}), changes)
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}
    with contextlib.suppress(Exception):  # A config whose parts are free has no default.
        defaults |= {k: v for k, v in vars(cls()).items() if k in defaults}
    values = {name: _SIZES[name] for name in defaults.keys() & _SIZES if defaults[name]}
    values |= {name: _ALWAYS[name] for name in defaults.keys() & _ALWAYS}
    if "kv_lora_rank" in values:  # Latent attention works out its own keys and their size.
        values |= {"num_key_value_heads": 4, "head_dim": ...}
    values |= _layers(defaults | changes, windows)
    changes.pop("layer_types", None)
    for name, default in defaults.items():
        if isinstance(default, transformers.PreTrainedConfig) or name in cls.sub_configs:
            change = changes.pop(name, {})
            usual = type(default) if isinstance(default, transformers.PreTrainedConfig) else None
            if inner := change is not None and change.pop("model_type", usual):
                values[name] = tiny_config(inner, windows, **change)
    for name in changes.keys() & cls.sub_configs.keys():  # Older releases have no field for these.
        part = changes.pop(name)
        values[name] = tiny_config(part.pop("model_type"), windows, **part).to_dict()
    values |= changes
    return cls(**{name: value for name, value in values.items() if value is not ...})


def _layers(fields, windows):
    """Turns the window on or off, and gives the model each kind of layer that it can have."""
    values = {name: WINDOW if windows else None for name in _WINDOWS if name in fields}
    if "use_sliding_window" in fields:
        values["use_sliding_window"] = windows
    kinds = fields.get("layer_types")
    kinds = list(dict.fromkeys(kinds)) if isinstance(kinds, list) else []
    if kinds and "sliding_window" in fields and {*kinds} <= {FULL, SLIDING}:
        kinds = [SLIDING, FULL]
    others = fields.keys() - _LAYER_COUNTS - _SIZES.keys()
    count = 4 if len(kinds) > 2 or any(map(_PATTERN.search, others)) else 2
    if kinds:
        kinds = [FULL if not windows and each in (SLIDING, CHUNKED) else each for each in kinds]
        values["layer_types"] = (kinds * count)[:count]
    return values | {name: count for name in _LAYER_COUNTS if fields.get(name)}


def _merged(first, second):
    merged = copy.deepcopy(first)
    for name, value in copy.deepcopy(second).items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _merged(merged[name], value) if is_nested else value
    return merged
