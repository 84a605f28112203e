"""Real and tiny models. Importing this skips a test file if transformers is missing."""

import functools
import os
import tempfile

import pytest

import cupydecode

from . import hub_kernels

torch = pytest.importorskip("torch")
hub_kernels.stand_in()
transformers = pytest.importorskip("transformers")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # On a busy machine, spinning threads cost more than these models do.

# This may be the name or the folder of any decoder-only model with a tokenizer.
TEST_MODEL = os.environ.get("CUPYDECODE_TEST_MODEL", "EleutherAI/pythia-14m")
_LOADING = {
    "attn_implementation",
    "experts_implementation",
    "dtype",
}  # from_pretrained takes these.
HAS_HUB_KERNELS = cupydecode.hf._replay.call.RELEASE >= (5, 26)
VOCAB = 37  # This is small enough for tokens to repeat and rows to end early.


@functools.cache
def available(name):
    """Returns `name` if that model can be fetched. If not, skips the test, or fails it in CI."""
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {error}")
    return name


def pretrained(name, device):
    """Returns the model in float32, where beams rarely tie, and a function that pads a batch."""
    has_encoder = transformers.AutoConfig.from_pretrained(available(name)).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    side = "right" if has_encoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(name, dtype=torch.float32, device_map=device)
    return model, lambda texts: tokenizer(texts, padding=True, return_tensors="pt").to(device)


def _config(kind):
    ids = {"vocab_size": VOCAB, "bos_token_id": 3, "eos_token_id": 2, "pad_token_id": 1}
    if kind == "gpt2":
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 32}
        return ids | sizes | {"initializer_range": 0.4, "tie_word_embeddings": False}
    if kind in ("t5", "mt5"):
        sizes = {"num_layers": 1, "num_heads": 2, "d_model": 16, "d_kv": 8, "d_ff": 16}
        ids |= {"pad_token_id": 0, "decoder_start_token_id": 0}
        return ids | sizes | {"initializer_factor": 2.0}
    if kind in ("bart", "mbart", "marian", "whisper"):
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
        sizes |= {
            "d_model": 16,
            "init_std": 0.4,
            "decoder_start_token_id": 2 if kind == "bart" else 3,
        }
        if kind == "whisper":
            sizes |= {
                "num_mel_bins": 4,
                "max_source_positions": 10,
                "begin_suppress_tokens": [2, 7],
            }
        return ids | sizes
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.4, "tie_word_embeddings": False}
    if kind not in ("gpt_neox", "bloom"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    if kind in ("mistral", "ministral", "gemma2", "gemma3_text"):
        sizes["sliding_window"] = 4  # This is shorter than the prompts.
    if kind in ("ministral", "gemma2", "gemma3_text"):
        sizes["layer_types"] = ["sliding_attention", "full_attention"]
    if kind == "gemma2":
        sizes["attn_logit_softcapping"] = 1.0
    if kind.endswith("_moe"):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return ids | sizes


def build(kind, device="cpu", from_hub=True, **changes):
    """Builds a random model with weights large enough for its output to depend on its input.

    It is saved, and then loaded as users load theirs on a GPU, where newer releases take kernels
    from the Hub.
    """
    options = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    options |= {name: changes.pop(name) for name in _LOADING & changes.keys()}
    options |= {} if from_hub else {"use_kernels": False}
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM
    if kind == "gemma3":
        vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
        vision |= {"intermediate_size": 8, "image_size": 4, "patch_size": 2}
        config = transformers.Gemma3Config(
            text_config=_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=1
        )
        config.update({"image_token_index": 36, "pad_token_id": 1, "initializer_range": 0.4})
    else:
        config = transformers.AutoConfig.for_model(kind, **_config(kind) | changes)
    if config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    if kind == "whisper":
        auto = transformers.AutoModelForSpeechSeq2Seq
    model = auto.from_config(config, attn_implementation="eager")
    if kind == "bart":
        model.generation_config.update(forced_bos_token_id=3, forced_eos_token_id=2)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        model = auto.from_pretrained(folder, device_map=device, **options)
    if from_hub and HAS_HUB_KERNELS and device == "cpu":
        hub_kernels.use_on_the_cpu(model)
    return model


tiny = functools.cache(build)  # Tests share these models, and must not change them.


def tiny_batch(model):
    """Returns three prompts of different lengths."""
    if model.config.model_type == "whisper":
        sounds = torch.randn(3, 4, 20, generator=torch.Generator().manual_seed(0))
        return {"input_features": sounds.to(model.device)}
    pad, rows = model.config.pad_token_id, [[5, 9, 7, 5, 9], [11, 4], [30, 8, 21]]
    if model.config.is_encoder_decoder:
        rows = [row + [pad] * (5 - len(row)) for row in rows]
    else:
        rows = [[pad] * (5 - len(row)) + row for row in rows]
    ids = torch.tensor(rows, device=model.device)
    return {"input_ids": ids, "attention_mask": (ids != pad).long()}
