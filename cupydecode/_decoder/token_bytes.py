"""The text that each id stands for."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_MOST_BYTES = 2**31 - 1


class TokenBytes(list[bytes]):
    """A list of each id's bytes that also knows the text of its special tokens.

    `hf.token_bytes` returns one. A `Decoder` takes a plain list too.

    Parameters
    ----------
    pieces : iterable of bytes
        What each id adds to a text. A special token's entry is empty.
    special : {id: bytes}, optional
        The text of special tokens. Stop strings match it, and ``skip_special_tokens=False``
        shows it. It is kept as the attribute `special`.

    Examples
    --------
    >>> table = TokenBytes([b"Hi", b""], special={1: b"<end>"})
    >>> table == [b"Hi", b""], table.special
    (True, {1: b'<end>'})
    """

    def __init__(self, pieces: Iterable[bytes] = (), special: Mapping[int, bytes] | None = None):
        super().__init__(pieces)
        self.special = dict(special or {})


class TokenTable(NamedTuple):
    """A decoder's `token_bytes`, with exactly one entry for each id."""

    plain: list[bytes]  # Special tokens are empty.
    with_special: list[bytes]


def token_table(token_bytes: Any, vocab_size: int) -> TokenTable:
    if not isinstance(token_bytes, Iterable) or isinstance(token_bytes, (str, bytes, Mapping)):
        raise TypeError(
            "token_bytes must be a list with a bytes for each id, as cupydecode.hf.token_bytes "
            f"makes from a tokenizer; got {type(token_bytes).__name__}"
        )
    given = list(token_bytes)[:vocab_size]
    for token, piece in enumerate(given):
        if not isinstance(piece, (bytes, bytearray)):
            raise TypeError(f"token_bytes[{token}] must be bytes, got {type(piece).__name__}")
    plain = [*map(bytes, given), *[b""] * (vocab_size - len(given))]
    special = token_bytes.special if isinstance(token_bytes, TokenBytes) else {}
    with_special = plain.copy() if special else plain
    for token, piece in special.items():
        if not isinstance(piece, bytes):
            raise TypeError(f"special[{token}] must be bytes, got {type(piece).__name__}")
        if 0 <= token < vocab_size:
            plain[token], with_special[token] = b"", piece
    if (size := sum(map(len, with_special))) > _MOST_BYTES:
        raise ValueError(f"token_bytes may hold {_MOST_BYTES} bytes in all, got {size}")
    return TokenTable(plain, with_special)
