"""How a kernel that scans rows of logits (kernels/row/scan.cuh) is launched."""

from __future__ import annotations

import functools

from .._constants import MAX_VOCAB, SLAB, TILES
from .kernel import Gpu, Grid
from .views import Place, View

LOGIT_TYPES = ("float32", "float16", "bfloat16", "float64")

_RESIDENT_WARPS = 32  # on a multiprocessor, at 64 registers a thread
_MAX_CLUSTER = 8
_BYTES_A_SHARE = 6


def count_tiles(vocab_size: int) -> int:
    return min(-(-vocab_size // SLAB), TILES)


def count_mask_words(bitmask: View | None) -> int:
    """A kernel's `mask_words`."""
    return min(bitmask.shape[-1], MAX_VOCAB // 32) if bitmask else -1


@functools.lru_cache(maxsize=4096)
def scan_grid(gpu: Place, rows: int, vocab_size: int) -> Grid:
    """As many warps a row as fit on the card at once, on as many multiprocessors as are free."""
    assert isinstance(gpu, Gpu)
    tiles = count_tiles(vocab_size)
    fit = _power_of_two_below(gpu.multiprocessors * _RESIDENT_WARPS // max(rows, 1))
    # More warps than tiles, since the one that sets up the draw should have no tile to scan.
    row_warps = min(fit, _power_of_two_below(2 * tiles))
    # Clusters of more than two blocks pack badly unless each block has a multiprocessor to itself.
    most = min(max(_power_of_two_below(gpu.multiprocessors // max(rows, 1)), 2), _MAX_CLUSTER)
    cluster = min(row_warps // 8, most) if gpu.has_clusters and row_warps > 16 else 1
    # A wide row's shared memory lets in only four blocks, so those need eight warps each.
    fewest = 4 if fit < 8 and tiles <= 16 else 8
    block_warps = min(max(row_warps // cluster, fewest), 16)
    return Grid(rows * cluster, 32 * block_warps, cluster, 32 * tiles * _BYTES_A_SHARE)


def _power_of_two_below(number: int) -> int:
    return 1 << max(number, 1).bit_length() - 1
