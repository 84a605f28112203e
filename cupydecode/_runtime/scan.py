"""How a kernel that scans rows of logits (kernels/row/scan.cuh) is launched."""

import functools

from .._constants import MAX_VOCAB, SLAB, TILES
from .kernel import Gpu, Grid
from .views import Place, View

LOGIT_TYPES = ("float32", "float16", "bfloat16", "float64")
LOG2_E = 1.4426950216293335  # This is the float32 that the kernels use.

_RESIDENT_WARPS = 32  # This many fit on a multiprocessor, at 64 registers a thread.
_MAX_CLUSTER = 8
_BYTES_PER_SHARE = 6  # In shared memory, a share has a 4-byte peak and a 2-byte entry in a list.


def count_tiles(vocab_size: int) -> int:
    return min(-(-vocab_size // SLAB), TILES)


def count_mask_words(bitmask: View | None) -> int:
    """The kernels' field `mask_words`, which is negative if there is no mask."""
    return min(bitmask.shape[-1], MAX_VOCAB // 32) if bitmask else -1


@functools.lru_cache(maxsize=4096)
def scan_grid(gpu: Place, rows: int, vocab_size: int) -> Grid:
    """Gives each row as many warps as fit on the card at once, spread over free multiprocessors."""
    assert isinstance(gpu, Gpu)
    tiles = count_tiles(vocab_size)
    fit = _floor_power_of_two(gpu.multiprocessors * _RESIDENT_WARPS // max(rows, 1))
    # A row gets more warps than it has tiles, so that the warp which sets up the draw scans none.
    row_warps = min(fit, _floor_power_of_two(2 * tiles))
    # Clusters of more than two blocks pack badly unless each block has a multiprocessor to itself.
    most = min(max(_floor_power_of_two(gpu.multiprocessors // max(rows, 1)), 2), _MAX_CLUSTER)
    cluster = min(row_warps // 8, most) if gpu.has_clusters and row_warps > 16 else 1
    # Only four blocks of a wide row fit in a multiprocessor's shared memory. To fill it with warps,
    # each needs eight.
    fewest = 4 if fit < 8 and tiles <= 16 else 8
    block_warps = min(max(row_warps // cluster, fewest), 16)
    return Grid(rows * cluster, 32 * block_warps, cluster, 32 * tiles * _BYTES_PER_SHARE)


def _floor_power_of_two(number: int) -> int:
    """The largest power of two up to `number`, and at least 1."""
    return 1 << max(number, 1).bit_length() - 1
