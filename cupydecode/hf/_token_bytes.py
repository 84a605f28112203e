"""A tokenizer's vocabulary as bytes."""

import re
from typing import Any

# Byte-level BPE spells a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + n): byte for n, byte in enumerate(sorted({*range(0x100)} - {*_PRINTABLE}))
}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


def token_bytes(tokenizer: Any) -> list[bytes]:
    """The bytes that each id adds to a text, for ``Decoder(token_bytes=...)``.

    Parameters
    ----------
    tokenizer
        A byte-level BPE or SentencePiece tokenizer of transformers.

    Returns
    -------
    list of bytes
        One for each id up to the largest. Special tokens and unused ids are empty. A token that
        opens a word keeps its space, which SentencePiece's ``decode`` drops at the start of a text.

    Raises
    ------
    ValueError
        If the tokenizer is of another kind, such as WordPiece.
    """
    if not hasattr(tokenizer, "convert_tokens_to_string"):
        raise TypeError(
            f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}; "
            "of a processor, pass processor.tokenizer"
        )
    # Tokenizers differ in how they describe themselves, so ask how this one joins tokens.
    join = tokenizer.convert_tokens_to_string
    byte_level = join(["a</w>", "Ġb"]) == "a</w> b"
    if not byte_level and join(["a", "b", "▁c"]) != "ab c":
        raise ValueError(
            f"tokenizer must be byte-level BPE or SentencePiece, got a {type(tokenizer).__name__}"
        )
    has_fallback = not byte_level and join(["<0x41>"]) == "A"

    vocabulary, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(id_ for id_ in added if added[id_].special)}
    table = [b""] * (max(vocabulary.values()) + 1)
    for token, id_ in vocabulary.items():
        if id_ in special:
            continue
        if byte_level:
            is_spelled = id_ not in added and all(letter in _BYTE_OF for letter in token)
            table[id_] = bytes(map(_BYTE_OF.__getitem__, token)) if is_spelled else token.encode()
        elif has_fallback and (byte := _FALLBACK.fullmatch(token)):
            table[id_] = bytes.fromhex(byte[1])
        else:
            table[id_] = token.replace("▁", " ").encode()
    return table
