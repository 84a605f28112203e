"""The decoder or beam search of a call, kept for later calls."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..._constants import MAX_LENGTH
from ..._runtime import arrays_in
from . import memory as _memory

T = TypeVar("T")
_USUAL_LENGTH = 2048  # so that calls of most lengths share a search
_POSITION_BYTES = 48  # for each row, at most


class SearchState:
    """A call takes this before its first token, and a workspace only if it needs a second.

    Graphs know it by address, so each workspace belongs to one. Calls with equal keys can share it.
    """

    def __init__(self, key: Hashable, rows: int, device: Any) -> None:
        self.key, self._rows, self.device = key, rows, device
        self.workspaces: weakref.WeakSet[Any] = weakref.WeakSet()
        self.user: weakref.ref[Any] | None = None  # weak, so that an interrupted call lets go
        self.nbytes = self._length = 0
        self._state: Any = None

    @property
    def is_free(self) -> bool:
        return self.user is None or self.user() is None

    def with_room(self, make: Callable[[int], T], length: int) -> T:
        """What `make` gave, for at least `length` ids. Graphs that wrote a smaller one go."""
        if length > self._length:
            for space in list(self.workspaces):
                space.drop_graphs()
            spare = _memory.SPARE_BYTES // (self._rows * _POSITION_BYTES)
            length = max(1 << (length - 1).bit_length(), min(spare, _USUAL_LENGTH))
            self._state = make(length := min(length, MAX_LENGTH))
            storages = {each.untyped_storage() for each in arrays_in(self._state)}
            self._length, self.nbytes = length, sum(map(len, storages))
        return self._state  # type: ignore[no-any-return]
