"""A tokenizer's vocabulary as bytes.

The vocabulary's sign for a space tells how its tokens spell bytes. The finished table is then
compared with the tokenizer's own `decode`, so a wrong guess raises an error.
"""

import os
import re
from collections import Counter
from typing import Any

from .._decoder.token_bytes import TokenBytes

# Byte-level BPE spells a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}
_BYTE_OF_LATIN_1 = {chr(byte): byte for byte in range(0x100)}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
_SAMPLE = "é ß\nЖ ع क 北 한\t🙂"

_BytesById = dict[int, bytes]


def token_bytes(tokenizer: Any) -> TokenBytes:
    """The bytes that each id adds to a text, for ``Decoder(token_bytes=...)``.

    Parameters
    ----------
    tokenizer
        A tokenizer of transformers: byte-level BPE, SentencePiece, Mistral's, or plain bytes as
        in ByT5.

    Returns
    -------
    TokenBytes
        A list with an entry for each id up to the largest. Unused ids are empty. So are special
        tokens, whose text is in the attribute `special`. Whisper's timestamps count as special.
        Other added tokens are their own text. A token that opens a word keeps its space, which
        SentencePiece's ``decode`` drops at the start of a text.

    Raises
    ------
    ValueError
        If the bytes differ from what the tokenizer's ``decode`` shows. They do for other kinds,
        such as WordPiece, and for a vocabulary that was loaded into the wrong tokenizer class.
    """
    if not hasattr(tokenizer, "convert_tokens_to_string"):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}; "
            "of a processor, pass processor.tokenizer"
        )
    pieces, added, special = _read_vocabulary(tokenizer)
    _require_same_as_decode(tokenizer, pieces)
    pieces |= added
    ids = range(max([*pieces, *special]) + 1)
    return TokenBytes([pieces.get(id_, b"") for id_ in ids], special)


def _read_vocabulary(tokenizer: Any) -> tuple[_BytesById, _BytesById, _BytesById]:
    """Returns the bytes of the ordinary tokens, of the added ones, and of the special ones."""
    if mistral := getattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer", None):
        return _read_mistral(tokenizer, mistral.tokenizer)

    vocabulary = tokenizer.get_vocab()
    if tokenizer.is_fast:
        # `get_vocab` lists only one id of a token that has several.
        ids = range(max(vocabulary.values(), default=-1) + 1)
        listed = enumerate(map(tokenizer.backend_tokenizer.id_to_token, ids))
        tokens = {id_: token for id_, token in listed if token is not None}
    else:
        tokens = {id_: token for token, id_ in vocabulary.items()}
    special_ids, added_tokens = {*tokenizer.all_special_ids}, tokenizer.added_tokens_decoder
    for id_, token in added_tokens.items():
        tokens[id_] = token.content
        # Whisper does not mark its timestamps as special, but its `decode` leaves them out.
        is_blank = not token.content.replace("▁", " ").strip()
        if token.special or not (is_blank or _decode(tokenizer, [id_])):
            special_ids.add(id_)
    special = {id_: tokens.pop(id_).encode() for id_ in sorted(special_ids & tokens.keys())}

    # A token that was in the vocabulary before it was added keeps its bytes.
    size = tokenizer.vocab_size
    added = {id_: tokens.pop(id_) for id_ in added_tokens if id_ >= size and id_ in tokens}
    first_letters = Counter(token[:1] for token in tokens.values())
    space = max("Ġ▁ ", key=first_letters.__getitem__)
    if space == "▁":
        return _sentencepiece(tokenizer, tokens), _sentencepiece(tokenizer, added), special
    byte_of = _BYTE_OF if space == "Ġ" else _BYTE_OF_LATIN_1
    pieces = {id_: _byte_level(token, byte_of) for id_, token in tokens.items()}
    return pieces, {id_: token.encode() for id_, token in added.items()}, special


def _read_mistral(tokenizer: Any, model: Any) -> tuple[_BytesById, _BytesById, _BytesById]:
    """Reads mistral-common's `model`, because `get_vocab` loses the parts of characters."""
    special_ids = {*tokenizer.all_special_ids, model.unk_id}
    special = {id_: model.id_to_piece(id_).encode() for id_ in sorted(special_ids)}
    ids = [id_ for id_ in range(len(tokenizer)) if id_ not in special]
    if hasattr(model, "id_to_byte_piece"):
        return {id_: model.id_to_byte_piece(id_) for id_ in ids}, {}, special
    return _sentencepiece(tokenizer, {id_: model.id_to_piece(id_) for id_ in ids}), {}, special


def _byte_level(token: str, byte_of: dict[str, int]) -> bytes:
    try:
        return bytes(map(byte_of.__getitem__, token))
    except KeyError:
        return token.encode(errors="surrogatepass")


def _sentencepiece(tokenizer: Any, tokens: dict[int, str]) -> _BytesById:
    pieces = {}
    for id_, token in tokens.items():
        if (byte := _FALLBACK.fullmatch(token)) and _decode(tokenizer, [id_]) != token:
            pieces[id_] = bytes.fromhex(byte[1])
        else:
            pieces[id_] = token.replace("▁", " ").encode()
    return pieces


def _require_same_as_decode(tokenizer: Any, pieces: _BytesById) -> None:
    """Decodes every id of `pieces`, and a sample text that is spelled byte by byte."""
    name = type(tokenizer).__name__
    if not pieces:
        raise ValueError(f"tokenizer must have a vocabulary, got a {name} with only added tokens")
    single = {id_: piece[0] for id_, piece in pieces.items() if len(piece) == 1}
    non_ascii = {id_ for id_ in single if single[id_] >= 0x80}
    id_of = {byte: id_ for id_, byte in single.items()}
    sample = "".join(letter for letter in _SAMPLE if {*letter.encode()} <= id_of.keys())
    for ids in (
        # Byte fallback drops a whole run of bytes if one is invalid, so those are left for later.
        [id_ for id_ in pieces if id_ not in non_ascii],
        sorted(non_ascii, key=single.__getitem__),
        [id_of[byte] for byte in sample.encode()],
        [max(pieces)] * 2,  # A CTC tokenizer merges repeats.
    ):
        joined = b"".join(map(pieces.__getitem__, ids)).decode(errors="replace")
        # Tokenizers differ in how they show invalid bytes, and spaces at the ends of a text.
        expected = joined.replace("\ufffd", "").strip()
        shown = _decode(tokenizer, ids).replace("\ufffd", "").strip()
        # PLBart removes spaces before punctuation even when it is told not to.
        if shown != expected and shown != tokenizer.clean_up_tokenization(expected):
            start = len(os.path.commonprefix([shown, expected]))  # noqa: RUF071
            near = slice(max(start - 8, 0), start + 8)
            raise ValueError(
                f"tokenizer must be byte-level BPE or SentencePiece, got a {name} that decodes "
                f"{expected[near]!r} as {shown[near]!r}. If its files are of such a kind, "
                "load them with PreTrainedTokenizerFast.from_pretrained"
            )


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
