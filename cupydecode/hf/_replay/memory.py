"""How much GPU memory is free, how many positions a cache gets, and how layers share a buffer."""

import math
from typing import Any

import torch

from .attention import KEYS_PER_SPLIT

SPARE_BYTES = 2**23  # A buffer may always take this much more than it needs.
GROWTH_STEP = 256  # A cache usually grows by this many positions.


def free_bytes(device: Any) -> float:
    """Returns what torch could still allocate, from the card or from its cached blocks."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (stats[f"{k}_bytes"]["all"]["current"] for k in ("reserved", "allocated"))
    limit = total * torch.cuda.get_per_process_memory_fraction(device)
    return float(min(free + reserved, limit) - used)


def capacity_for(length: int, position_bytes: int = 1, parts: int = 2) -> int:
    """Rounds `length` up, in steps of `GROWTH_STEP`, or of up to an eighth of it if that is more.

    Where `GROWTH_STEP` positions would take over `SPARE_BYTES`, a step is at most `length / parts`.
    """
    step = min(max(SPARE_BYTES // position_bytes, length // parts), GROWTH_STEP)
    return _round_up(length, 1 << max(step, length // 8, 1).bit_length() - 1)


def parts_of(buffer: Any) -> list[Any]:
    """Splits off the first axis. torch.compile would copy the whole buffer to write into a view."""
    return [torch.from_dlpack(part) for part in buffer]


def aligned(length: int, step: int) -> int:
    """Rounds up a length that will not grow: to whole steps, or to whole splits of attention."""
    return _round_up(length, step if length <= KEYS_PER_SPLIT else KEYS_PER_SPLIT)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step
