"""Numbers that stand for a Decoder or a BeamSearch in a custom op, which cannot take an object."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

OWNERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # torch.compile treats 0 and 1 as special cases


def new_handle(owner: Any) -> int:
    """Never used again, so that a graph recorded for one owner is not replayed for another."""
    OWNERS[handle := next(_numbers)] = owner
    return handle
