"""The stop rule of a decode step."""

from typing import Any

import numpy as np

from .._arguments.checks import (
    first_rows,
    integers,
    on_same_device,
    per_row,
    require_no_overlap,
    require_no_partial_overlap,
    to_device,
    writable,
)
from .._runtime import Kernel, View, common_place, untraced
from ..reference import set_stop_value_multi_ends as reference

_KERNEL = Kernel("blocks/set_stop_value_multi_ends.cu", "set_stop_value_multi_ends")
_THREADS = 128


@untraced
def set_stop_value_multi_ends(
    topk_ids: Any,
    stop_flags: Any,
    seq_lens: Any,
    end_ids: Any,
    next_tokens: Any,
    beam_search: bool = False,
) -> None:
    """Pass on the tokens of running rows, blank those of stopped rows, and stop at an end id.

    Works in place, in one launch, and never waits for the GPU. For each row:

    ==============  ==========  ====================  =======================
    `stop_flags`    `seq_lens`  `topk_ids` becomes    `next_tokens` becomes
    ==============  ==========  ====================  =======================
    set             0           -1                    unchanged
    set             not 0       ``end_ids[0]``        ``end_ids[0]``
    clear           any         unchanged             `topk_ids`
    ==============  ==========  ====================  =======================

    Then a row whose token is any of `end_ids` gets its flag set. No flag is ever cleared.
    `stop_flags`, `seq_lens` and `next_tokens` may have more than B rows; the rest are left alone.

    Parameters
    ----------
    topk_ids : integer [B] or [B, 1]
        The tokens just chosen.
    stop_flags : bool or integer [B] or [B, 1]
    seq_lens : integer [B] or [B, 1]
    end_ids : integer, or integer [n] or [n, 1]
        Not empty. It may be on the host, except during graph capture.
    next_tokens : integer [B] or [B, 1]
    beam_search : bool
        If true, no flag is set: a beam that ends does not end its request.

    Examples
    --------
    >>> import numpy as np
    >>> tokens, next_tokens = np.array([5, 9, 6, 7]), np.zeros(4, np.int64)
    >>> stopped = np.array([False, False, True, True])
    >>> set_stop_value_multi_ends(tokens, stopped, [3, 3, 3, 0], [2, 9], next_tokens)
    >>> tokens, next_tokens
    (array([ 5,  9,  2, -1]), array([5, 9, 2, 0]))
    >>> stopped
    array([False,  True,  True,  True])
    """
    tokens = per_row(_state(topk_ids, "topk_ids", "iu"))
    flags = first_rows(per_row(_state(stop_flags, "stop_flags", "biu")), tokens)
    following = first_rows(per_row(_state(next_tokens, "next_tokens", "iu")), tokens)
    place = common_place(tokens, flags, following)
    lengths = first_rows(per_row(on_same_device(tokens, seq_lens, "seq_lens", integers)), tokens)
    ends = _end_list(integers(end_ids, "end_ids"))
    _check_ends(ends, tokens, following)
    ends = to_device(place, ends)
    require_no_overlap(flags, tokens, following, lengths, ends)
    require_no_overlap(tokens, lengths, ends)
    require_no_overlap(following, lengths, ends)
    require_no_partial_overlap(following, tokens)

    if not place.on_gpu:
        reference.set_stop_value_multi_ends(
            tokens.numpy(),
            flags.numpy(),
            lengths.numpy(),
            ends.numpy(),
            following.numpy(),
            beam_search,
        )
        return
    _KERNEL.launch(
        place,
        -(-tokens.size // _THREADS),
        _THREADS,
        topk_ids=tokens,
        stop_flags=flags,
        seq_lens=lengths,
        end_ids=ends,
        next_tokens=following,
        rows=tokens.size,
        end_count=ends.size,
        beam_search=beam_search,
    )


def _state(value: Any, name: str, kinds: str) -> View:
    array = writable(value, name)
    if array.kind not in kinds:
        accepted = "bools or integers" if "b" in kinds else "integers"
        raise TypeError(f"{name} must hold {accepted}, got {array.dtype}")
    return array


def _end_list(ends: View) -> View:
    if ends.shape[1:] not in ((), (1,)):
        raise ValueError(f"end_ids must be one id or have shape [n], got {list(ends.shape)}")
    return per_row(ends) if ends.shape else ends.restrided((1,), (ends.itemsize,))


def _check_ends(ends: View, *targets: View) -> None:
    if not 0 < ends.size < 2**31:
        raise ValueError(f"end_ids must hold from 1 to {2**31 - 1} ids, got {ends.size}")
    if ends.place.on_gpu:
        return
    filler = int(ends.numpy()[0])
    for target in targets:
        limits = np.iinfo(target.dtype)
        if not limits.min <= filler <= limits.max:
            raise ValueError(
                f"end_ids[0] is {filler}, which {target.dtype} {target.name} cannot hold"
            )
