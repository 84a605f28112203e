"""How much GPU memory is free, and how much room a cache gets."""

from __future__ import annotations

import math
from typing import Any

import torch

SPARE_BYTES = 2**23  # that a buffer may always take beyond its need
LEAST_STEP = 256  # positions


def free_bytes(device: Any) -> float:
    """What torch could still allocate, from the card or from the blocks that it has cached."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (
        stats[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "allocated")
    )
    limit = total * torch.cuda.get_per_process_memory_fraction(device)
    return float(min(free + reserved, limit) - used)


def rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def capacity_for(length: int, position_bytes: int = 1, parts: int = 2) -> int:
    """Room for `length` positions, in steps of `LEAST_STEP`, or up to an eighth if that is more.

    Where such a step takes more than the spare bytes, it is at most `length / parts`.
    """
    step = min(max(SPARE_BYTES // position_bytes, length // parts), LEAST_STEP)
    return rounded_up(length, 1 << max(step, length // 8, 1).bit_length() - 1)
