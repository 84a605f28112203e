"""Logits, prompts and masks, built on the device."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 128_256
PROMPT_LENGTH = 512
_ROWS = 4096  # This is enough for four inputs at the largest batch size.


# Each function turns standard Gaussian noise into logits that no trained model would give.
SYNTHETIC = {
    "Gaussian": lambda x: x,
    "nearly flat": lambda x: x / 100,
    "all equal": torch.ones_like,
    "two values": lambda x: (x > 0).to(x.dtype),
    "log-uniform": lambda x: x.sign() * torch.exp2(-100 * torch.rand_like(x)),
    "ascending": lambda x: torch.linspace(0, 8, x.shape[1], device=x.device).expand_as(x),
}


class Source(NamedTuple):
    kind: str = "recorded"  # or a key of SYNTHETIC
    vocab: int = VOCAB
    dtype: torch.dtype = torch.bfloat16

    def logits(self, batch: int) -> list[Tensor]:
        """4 to 16 inputs. Rotating through them keeps large batches out of the L2 cache."""
        return list(_rows(self)[: 16 * batch].split(batch))


def recorded() -> Tensor:
    """Logits of HuggingFaceTB/SmolLM2-135M-Instruct: bfloat16 [32, 49152]."""
    with np.load(Path(__file__).parent / "data" / "smollm2_logits_bf16.npz") as file:
        return torch.from_numpy(file["bits"]).view(torch.bfloat16).to(DEVICE)


def resized(rows: Tensor, vocab: int) -> Tensor:
    """Truncate each row to `vocab`, or extend it with picks from the lower half of its values."""
    count, width = rows.shape
    picks = torch.randint(width // 2, (count, max(0, vocab - width)), device=rows.device)
    return torch.cat([rows[:, :vocab], rows.sort().values.gather(1, picks)], dim=1)


def zipf_ids(batch: int, length: int, vocab: int) -> Tensor:
    """Random ids in which id n has a frequency proportional to about 1 / (n + 1), as in text."""
    return (vocab ** torch.rand(batch, length, device=DEVICE)).long().clamp(1, vocab) - 1


def sparse_mask(batch: int, vocab: int, allowed: int) -> tuple[Tensor, Tensor]:
    """A bitmask that allows a few scattered tokens per row, and the banned tokens as booleans."""
    span = vocab // allowed
    ids = torch.randint(span, (batch, allowed), device=DEVICE)
    ids += span * torch.arange(allowed, device=DEVICE)
    words = ids.new_zeros(batch, -(-vocab // 32)).scatter_add_(1, ids // 32, 1 << ids % 32)
    banned = torch.ones(batch, vocab, dtype=torch.bool, device=DEVICE).scatter_(1, ids, False)
    return words.int(), banned


@functools.lru_cache(maxsize=1)
def _rows(source: Source) -> Tensor:
    if source.kind == "recorded":
        rows = resized(recorded(), source.vocab).to(source.dtype)
        return rows.repeat(_ROWS // len(rows), 1)
    rows = SYNTHETIC[source.kind](torch.randn(_ROWS, source.vocab, device=DEVICE))
    return rows.to(source.dtype).contiguous()
