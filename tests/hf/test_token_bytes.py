"""`hf.token_bytes` agrees with the tokenizer's own `decode`."""

import base64
import json

import pytest

import cupydecode

from ..support.models import available, transformers

tokenizers = pytest.importorskip("tokenizers")

TEXT = "Le café de Zoë, naïve 🙂👍🏽 — 日本語\n\n  x = 1\t# ok"


def fast(model, decoder):
    backend = tokenizers.Tokenizer(model)
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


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
    assert table.special[tokenizer.eos_token_id] == tokenizer.eos_token.encode()
    every_id = [ids[0], *range(len(table))]
    assert joined(table, every_id) == space + tokenizer.decode(every_id, **options)


def test_byte_fallback_and_unused_ids():
    vocab = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 300}
    vocab |= {f"<0x{byte:02X}>": 10 + byte for byte in range(256)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")])
    table, ids = cupydecode.hf.token_bytes(tokenizer), tokenizer.encode("a é🙂 a")
    assert joined(table, ids) == " " + tokenizer.decode(ids, skip_special_tokens=True) == " a é🙂 a"
    assert len(table) == 301 and table[5] == table[299] == table[1] == b""
    assert table.special == {0: b"<unk>", 1: b"<s>", 2: b"</s>"}


def test_added_tokens_are_their_own_text():
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "Ġ": 1, "<|endoftext|>": 2}, merges=[])
    tokenizer.add_tokens(["<think>", "Zoë", "two words"])
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    expected = ["a", " ", "", "<think>", "Zoë", "two words", ""]
    table = cupydecode.hf.token_bytes(tokenizer)
    assert isinstance(table, cupydecode.TokenBytes)
    assert table == [text.encode() for text in expected]
    assert table.special == {2: b"<|endoftext|>", 6: b"<tool>"}


def test_added_spaces_are_not_special():
    tokenizer = transformers.LlamaTokenizer(vocab={"<unk>": 0, "<s>": 1, "</s>": 2, "▁a": 3})
    tokenizer.add_tokens(["▁", "\n"])
    tokenizer.add_tokens(["<end▁of▁turn>"], special_tokens=True)
    table = cupydecode.hf.token_bytes(tokenizer)
    assert table[4:6] == [b" ", b"\n"] and table.special[6] == "<end▁of▁turn>".encode()


def test_adding_a_known_token_keeps_its_bytes():
    tokenizer = transformers.GPT2Tokenizer(vocab={"Ġa": 0, "é": 1, "<|endoftext|>": 2}, merges=[])
    tokenizer.add_tokens(["Ġa", "é"])
    assert cupydecode.hf.token_bytes(tokenizer) == [b" a", b"\xe9", b""]


def test_a_token_with_two_ids():
    model = tokenizers.models.Unigram([("▁a", 0.0), ("b", 0.0), ("b", 0.0)])
    tokenizer = fast(model, tokenizers.decoders.Metaspace())
    assert cupydecode.hf.token_bytes(tokenizer) == [b" a", b"b", b"b"]


def test_plain_bytes():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=1)
    table = cupydecode.hf.token_bytes(tokenizer)
    assert table == [b"", b"", b"", *(bytes([byte]) for byte in range(256)), b""]
    assert joined(table, tokenizer.encode(TEXT)) == TEXT and table.special[1] == b"</s>"


def test_whisper_timestamps_are_special():
    tokenizer = transformers.WhisperTokenizer(vocab={"Ġa": 0, "<|endoftext|>": 1}, merges=[])
    tokenizer.add_tokens(["<|0.00|>", "<|0.02|>"])
    table = cupydecode.hf.token_bytes(tokenizer)
    assert joined(table, [2, 0, 3]) == tokenizer.decode([2, 0, 3]) == " a"
    assert table.special == {1: b"<|endoftext|>", 2: b"<|0.00|>", 3: b"<|0.02|>"}


def test_mistral_common(tmp_path):
    pytest.importorskip("mistral_common")
    pieces = [*(bytes([byte]) for byte in range(256)), b" caf", "日".encode()[:2]]
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    config = {
        "pattern": r" ?\S+|\s",
        "default_vocab_size": 100 + len(pieces),
        "default_num_special_tokens": 100,
        "version": "v3",
    }
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    tokenizer = transformers.MistralCommonBackend(tmp_path / "tekken.json")
    table = cupydecode.hf.token_bytes(tokenizer)
    assert table == [b""] * 100 + pieces and table.special[2] == b"</s>"
    assert joined(table, tokenizer.encode(TEXT)) == TEXT


def test_byte_level_file_labelled_as_llama(tmp_path):
    vocab = {"Hi": 0, "Ġthere": 1, "<|endoftext|>": 2}
    transformers.GPT2Tokenizer(vocab=vocab, merges=[]).save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    with pytest.raises(ValueError, match=r"'Hi there' as 'HiĠthere'.*PreTrainedTokenizerFast"):
        cupydecode.hf.token_bytes(transformers.LlamaTokenizer.from_pretrained(tmp_path))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert cupydecode.hf.token_bytes(tokenizer) == [b"Hi", b" there", b""]


@pytest.mark.parametrize(
    ("tokens", "decoder"),
    [
        (["a", "▁b"], tokenizers.decoders.ByteLevel()),
        (["a", "##b", "c"], tokenizers.decoders.WordPiece()),
        (["a</w>", "b"], tokenizers.decoders.BPEDecoder()),
        (["a", "b"], tokenizers.decoders.CTC()),
        (["a", "é"], tokenizers.decoders.Fuse()),
        (["a", "b"], None),
    ],
)
def test_a_table_that_differs_from_decode_is_refused(tokens, decoder):
    model = tokenizers.models.BPE({token: id_ for id_, token in enumerate(tokens)}, [])
    with pytest.raises(
        ValueError, match=r"byte-level BPE or SentencePiece, got a \w+ that decodes"
    ):
        cupydecode.hf.token_bytes(fast(model, decoder))


def test_other_tokenizers_are_refused():
    with pytest.raises(ValueError, match="must have a vocabulary, got a BertTokenizer"):
        cupydecode.hf.token_bytes(transformers.BertTokenizer())
    with pytest.raises(TypeError, match="transformers tokenizer, got str"):
        cupydecode.hf.token_bytes("gpt2")
