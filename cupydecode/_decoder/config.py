"""What both of a `Decoder`'s engines are built from."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from .._params import SamplingParams


class Config(NamedTuple):
    slots: int
    vocab_size: int
    max_length: int
    top_count: int
    pad_id: int
    max_drafts: int
    token_bytes: list[bytes] | None


def seed_of(params: SamplingParams) -> int:
    return secrets.randbits(64) if params.seed is None else params.seed % 2**64
