"""`hf.token_bytes` agrees with the tokenizer's own `decode`."""

import pytest

import cupydecode

from ..support.models import available, transformers

TEXT = "Le café de Zoë, naïve 🙂👍🏽 — 日本語\n\n  x = 1\t# ok"


def joined(table, ids):
    return b"".join(table[id_] for id_ in ids).decode(errors="replace")


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_real_tokenizer(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(available(name))
    table = cupydecode.hf.token_bytes(tokenizer)
    options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    ids = [*tokenizer.encode(TEXT), tokenizer.eos_token_id]
    space = " " if "t5" in name else ""
    assert joined(table, ids) == space + tokenizer.decode(ids, **options)
    assert "café" in joined(table, ids) and len(table) == len(tokenizer)
    every_id = [ids[0], *range(len(table))]
    assert joined(table, every_id) == space + tokenizer.decode(every_id, **options)


def test_byte_fallback_and_unused_ids():
    vocab = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 300}
    vocab |= {f"<0x{byte:02X}>": 10 + byte for byte in range(256)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")])
    table, ids = cupydecode.hf.token_bytes(tokenizer), tokenizer.encode("a é🙂 a")
    assert joined(table, ids) == " " + tokenizer.decode(ids, skip_special_tokens=True) == " a é🙂 a"
    assert len(table) == 301 and table[5] == table[299] == table[1] == b""


def test_added_tokens_are_their_own_text():
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "Ġ": 1, "<|endoftext|>": 2}, merges=[])
    tokenizer.add_tokens(["<think>", "Zoë", "two words"])
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    expected = ["a", " ", "", "<think>", "Zoë", "two words", ""]
    assert cupydecode.hf.token_bytes(tokenizer) == [text.encode() for text in expected]


def test_other_tokenizers_are_refused():
    with pytest.raises(ValueError, match="byte-level BPE or SentencePiece, got a BertTokenizer"):
        cupydecode.hf.token_bytes(transformers.BertTokenizer())
    with pytest.raises(TypeError, match="transformers tokenizer, got str"):
        cupydecode.hf.token_bytes("gpt2")
