"""Real and tiny models. Importing this skips a test file if transformers is missing."""

import functools
import os

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
torch.set_num_threads(1)  # on a busy machine, threads that spin cost more than these models do

# A name or a folder: any decoder-only model with a tokenizer.
TEST_MODEL = os.environ.get("CUPYDECODE_TEST_MODEL", "EleutherAI/pythia-14m")
VOCAB = 37  # small enough for repeats and early ends


@functools.cache
def folder(name, weights=True):
    """Where the model's files are. Outside CI, a model that cannot be fetched is a skip."""
    if os.path.isdir(name):
        return name
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "*.txt", "*.model"] + ["model.safetensors"] * weights
        return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {type(error).__name__}")


def pretrained(name, device):
    """The model in float32, where beams rarely tie, and a function that makes a padded batch."""
    path = folder(name)
    has_encoder = transformers.AutoConfig.from_pretrained(path).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    side = "right" if has_encoder else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(path, dtype=torch.float32).to(device)
    return model, lambda texts: tokenizer(texts, padding=True, return_tensors="pt").to(device)


@functools.cache
def tiny(kind, device="cpu"):
    """A random model with weights large enough for its output to depend on its input."""
    torch.manual_seed(0)
    ids = {"vocab_size": VOCAB, "bos_token_id": 3, "eos_token_id": 2, "pad_token_id": 1}
    if kind == "gpt2":
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 16, "n_positions": 32}
        config = transformers.GPT2Config(
            **ids, **sizes, initializer_range=0.4, tie_word_embeddings=False
        )
        model = transformers.GPT2LMHeadModel(config)
    elif kind == "t5":
        sizes = {"num_layers": 1, "num_heads": 2, "d_model": 16, "d_kv": 8, "d_ff": 16}
        ids |= {"pad_token_id": 0, "decoder_start_token_id": 0}
        config = transformers.T5Config(**ids, **sizes, initializer_factor=2.0)
        model = transformers.T5ForConditionalGeneration(config)
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
        config = transformers.BartConfig(**ids, **sizes, d_model=16, init_std=0.4)
        model = transformers.BartForConditionalGeneration(config)
        model.generation_config.update(forced_bos_token_id=3, forced_eos_token_id=2)
    return model.eval().to(device)


def tiny_batch(model):
    """Three prompts of different lengths."""
    pad, rows = model.config.pad_token_id, [[5, 9, 7, 5, 9], [11, 4], [30, 8, 21]]
    if model.config.is_encoder_decoder:
        rows = [row + [pad] * (5 - len(row)) for row in rows]
    else:
        rows = [[pad] * (5 - len(row)) + row for row in rows]
    ids = torch.tensor(rows, device=model.device)
    return {"input_ids": ids, "attention_mask": (ids != pad).long()}


def same_as_generate(model, **options):
    """Checks `decode` against plain generate, and returns the sequences."""
    from cupydecode.hf import decode

    if options.get("num_beams", 1) == 1:
        sequences = model.generate(**options, custom_generate=decode)
        torch.testing.assert_close(sequences, model.generate(**options))
        return sequences
    options |= {"return_dict_in_generate": True, "output_scores": True}
    ours, theirs = model.generate(**options, custom_generate=decode), model.generate(**options)
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.sequences_scores, theirs.sequences_scores, rtol=1e-4, atol=1e-4)
    return ours.sequences
