"""The `bitmask` argument: 32-bit words with a bit for each token, or a boolean for each."""

from typing import Any

import numpy as np

from .._constants import SLAB
from .._runtime import Grid, Kernel, Place, Plan, Shape, View, plan_rows, planned, view

_PACK = Kernel("row/pack_mask.cu", "pack_mask")
_WARPS = 8
_ADVICE = "for one flag per token, pass booleans, such as `mask != 0`"


def read_mask(value: Any, name: str = "bitmask") -> View:
    """A mask of booleans, or of signed or unsigned 32-bit words."""
    mask = view(value, name)
    if mask.dtype in ("int32", "uint32"):
        return mask
    # A list's integers have no dtype, and NumPy takes [] for floats.
    if not hasattr(value, "dtype") and (mask.kind in "iu" or not mask.size):
        return view(mask.array.astype(np.int32), name)
    if mask.dtype != "bool":
        raise TypeError(
            f"{name} must be int32, with 32 tokens a word, or bool; got {mask.dtype}. "
            f"{_ADVICE.capitalize()}"
        )
    return mask


def check_mask_width(mask: View, vocab_size: int, columns: int) -> None:
    """Refuses too few booleans, and integers that look like a 0 or 1 for each token.

    `columns` is the width of the logits.
    """
    width = mask.shape[-1]
    if mask.dtype == "bool":
        if width < vocab_size:
            raise ValueError(
                f"bitmask must have a boolean for each of the {vocab_size} tokens, got {width}; "
                "pad it with False, or pass a smaller vocab_size"
            )
    # Flags that were made for a tokenizer can be a little fewer than a model's padded vocabulary.
    elif 32 * (width - 1) >= columns and 8 * width >= 7 * vocab_size > 7:
        raise ValueError(
            f"bitmask has {width} integers a row, but each is a word of 32 tokens, and "
            f"{vocab_size} tokens need only {-(-vocab_size // 32)}; {_ADVICE}"
        )


def as_words(mask: View, place: Place, vocab_size: int) -> View:
    """A checked GPU mask as the kernels read it. Booleans are packed on the stream of `place`."""
    if mask.dtype != "bool":
        return mask
    # A row that is broadcast is packed only once.
    axes = zip(mask.shape[:-1], mask.strides, strict=False)
    rows = tuple([size if stride else min(size, 1) for size, stride in axes])
    words = place.new_array((*rows, -(-vocab_size // 32)), "int32", mask.name)
    _pack((rows, vocab_size), mask, words)
    strides = [own if given else 0 for own, given in zip(words.strides, mask.strides, strict=True)]
    return words.restrided((*mask.shape[:-1], words.shape[-1]), (*strides[:-1], words.itemsize))


@planned
def _pack(constants: tuple[Shape, int], flags: View, words: View) -> Plan:
    rows, vocab_size = constants
    pieces = -(-vocab_size // (SLAB * _WARPS))  # A block packs one piece of a row.
    arrays = [("flags", flags), ("words", words)]
    sizes = {"vocab_size": vocab_size, "pieces": pieces}

    def grid_for(count: int) -> Grid:
        return Grid(count * pieces, 32 * _WARPS)

    return plan_rows(_PACK, words.place, "", rows, arrays, sizes, grid_for)
