"""What both of a `Decoder`'s engines are built from."""

from typing import NamedTuple

from .._params import SamplingParams
from .._requests.requests import Request
from ..reference.noise import new_seed
from .token_bytes import TokenTable


class Config(NamedTuple):
    slots: int
    vocab_size: int
    max_length: int
    top_count: int
    pad_id: int
    max_drafts: int
    token_bytes: TokenTable | None


def seed_of(request: Request[SamplingParams]) -> int:
    seed = request.params.seed if request.seed is None else request.seed
    return new_seed() if seed is None else seed % 2**64
