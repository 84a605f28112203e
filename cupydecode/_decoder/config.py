"""What both of a `Decoder`'s engines are built from."""

from typing import NamedTuple

from .token_bytes import TokenTable


class Config(NamedTuple):
    slots: int
    vocab_size: int
    max_length: int
    top_count: int
    pad_id: int
    max_drafts: int
    token_bytes: TokenTable | None
