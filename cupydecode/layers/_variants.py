"""The shapes of block that the kernels of `linear` and `attend` are compiled for, and which to use.

A launch is fastest if all its blocks run at once, with as many warps as that allows. So each list
goes from few large blocks to many small ones, and a launch takes the first that fits, or the last.
"""

from typing import NamedTuple


class LinearVariant(NamedTuple):
    """Holds the template arguments of kernels/layers/linear.cu, after its dtype."""

    aligned: bool
    row_groups: int  # A block takes 8 rows of weights for each of these,
    token_groups: int  # and 8 tokens for each of these.
    depth: int
    warps: int
    blocks: int  # So many fit on a multiprocessor.


class AttendVariant(NamedTuple):
    """Holds the template arguments of kernels/layers/attend.cu, after its dtype."""

    aligned: bool
    features: int
    warps: int
    blocks: int


FEW_TOKENS = 8
_FOR_FEW_TOKENS = [
    LinearVariant(True, row_groups=2, token_groups=1, depth=4, warps=16, blocks=1),
    LinearVariant(True, row_groups=1, token_groups=1, depth=4, warps=8, blocks=3),
    LinearVariant(True, row_groups=2, token_groups=1, depth=4, warps=8, blocks=2),
    LinearVariant(True, row_groups=2, token_groups=1, depth=2, warps=4, blocks=8),
]
_FOR_MANY_TOKENS = [
    LinearVariant(True, row_groups=2, token_groups=4, depth=4, warps=8, blocks=1),
    LinearVariant(True, row_groups=2, token_groups=4, depth=2, warps=8, blocks=2),
    LinearVariant(True, row_groups=4, token_groups=4, depth=2, warps=8, blocks=2),
    LinearVariant(True, row_groups=4, token_groups=4, depth=2, warps=4, blocks=4),
]
UNALIGNED_LINEAR = LinearVariant(False, row_groups=2, token_groups=1, depth=2, warps=8, blocks=1)
LINEAR = [*_FOR_FEW_TOKENS, *_FOR_MANY_TOKENS, UNALIGNED_LINEAR]

UNALIGNED_ATTEND = AttendVariant(False, features=256, warps=4, blocks=2)
ATTEND = [
    AttendVariant(True, features=64, warps=8, blocks=2),
    AttendVariant(True, features=64, warps=4, blocks=4),
    AttendVariant(True, features=128, warps=8, blocks=1),
    AttendVariant(True, features=128, warps=4, blocks=2),
    AttendVariant(True, features=256, warps=4, blocks=2),
    UNALIGNED_ATTEND,
]


def for_linear(multiprocessors: int, tokens: int, outputs: int, is_gated: bool) -> LinearVariant:
    """A block holds a gate's rows beside its own, so it then needs at least two groups."""
    *smaller, largest = _FOR_FEW_TOKENS if tokens <= FEW_TOKENS else _FOR_MANY_TOKENS
    for each in smaller:
        rows = 8 * each.row_groups * each.blocks * multiprocessors
        if outputs * (1 + is_gated) <= rows and each.row_groups > is_gated:
            return each
    return largest


def for_attend(multiprocessors: int, features: int, blocks: int) -> AttendVariant:
    padded = min(each.features for each in ATTEND if each.features >= features)
    *larger, smallest = (each for each in ATTEND if each.aligned and each.features == padded)
    return next((each for each in larger if blocks <= each.blocks * multiprocessors), smallest)


def instance(dtype: str, *arguments: int) -> str:
    """Spells template arguments as C++ does."""
    return ", ".join(map(str, (dtype, *arguments))).lower()
