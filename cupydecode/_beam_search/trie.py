"""The id sequences that a beam search may produce."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arguments.checks import integers
from .._runtime import view

_MAX_ID = 2**31 - 1
_MAX_TOTAL_IDS = 2**31 - 2  # Every node's number then fits int32.


class TokenTrie:
    """A set of id sequences, such as a catalogue, to which `BeamSearch` can be confined.

    Parameters
    ----------
    sequences : sequences of ids, or an integer array [N, D]
        The sequences may differ in length. Duplicates merge; ``len(trie)`` counts the rest.

    Raises
    ------
    ValueError
        If there is no sequence, or one is empty, has a negative id, or is a prefix of another.
        Ending every sequence with an end id makes prefixes distinct.

    Examples
    --------
    >>> trie = TokenTrie([[1, 2], [1, 3, 4], [1, 2]])
    >>> len(trie)
    2
    >>> trie
    TokenTrie(sequences=2, nodes=5, depth=3, max_id=4)
    """

    # Nodes are numbered breadth first from the root, 0, and siblings ascend by id.
    _tokens: NDArray[np.int32]  # [nodes]: the id that leads to each node; -1 for the root
    _first_child: NDArray[np.int32]  # [nodes + 1]: node n's children end where those of n + 1 begin

    def __init__(self, sequences: Any) -> None:
        ids, lengths = _flatten(sequences)
        starts = np.cumsum(lengths) - lengths
        _check(ids, starts, lengths)
        self._max_id = int(ids.max())
        self._depth = int(lengths.max())
        self._tokens, parents, last_nodes = _grow(ids, starts, lengths, self._max_id + 1)

        children = np.bincount(parents, minlength=len(self._tokens))
        if (prefixes := np.flatnonzero(children[last_nodes])).size:
            first = prefixes[0]
            raise ValueError(
                f"sequences[{first}], {ids[starts[first] :][: lengths[first]]}, is a prefix of "
                "another sequence; end each sequence with an end id to tell them apart"
            )
        self._first_child = np.cumsum(np.concatenate([[1], children]), dtype=np.int32)
        self._size = int(np.count_nonzero(children == 0))

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return (
            f"TokenTrie(sequences={self._size}, nodes={len(self._tokens)}, depth={self._depth}, "
            f"max_id={self._max_id})"
        )


def _flatten(sequences: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """All ids end to end, and each sequence's length."""
    if hasattr(sequences, "dtype") and str(sequences.dtype) != "object":
        table = integers(sequences, "sequences")
        if len(table.shape) != 2:
            raise ValueError(f"sequences must have shape [N, D], got {list(table.shape)}")
        _check_total(table.size)
        return table.values().ravel(), np.full(table.shape[0], table.shape[1], np.int64)

    rows = [row if isinstance(row, (list, tuple)) else _listed(row) for row in _listed(sequences)]
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    _check_total(int(lengths.sum()))
    ids = integers(list(itertools.chain.from_iterable(rows)), "sequences").values()
    if ids.ndim != 1:
        raise ValueError("sequences must hold sequences of ids, got a deeper nesting")
    return ids, lengths


def _listed(items: Any) -> list[Any]:
    if getattr(items, "shape", ()):  # Copy from a GPU once, not once for each id.
        return list(view(items, "sequences").values().tolist())
    if not isinstance(items, Iterable) or isinstance(items, str) or hasattr(items, "shape"):
        raise TypeError(f"sequences must hold sequences of ids; {items!r} is not a sequence of ids")
    return list(items)


def _check_total(total: int) -> None:
    if total > _MAX_TOTAL_IDS:
        raise ValueError(f"sequences may hold {_MAX_TOTAL_IDS} ids in all, got {total}")


def _check(ids: NDArray[Any], starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> None:
    if not lengths.size:
        raise ValueError("sequences is empty; a trie needs at least one sequence")
    if not lengths.all():
        raise ValueError(f"sequences[{lengths.argmin()}] is empty; each needs at least one id")
    if (bad := np.flatnonzero((ids < 0) | (ids > _MAX_ID))).size:
        row = np.searchsorted(starts, bad[0], side="right") - 1
        raise ValueError(
            f"sequences[{row}] has the id {ids[bad[0]]}; "
            f"an id must not be negative or above {_MAX_ID}"
        )


def _grow(
    ids: NDArray[Any], starts: NDArray[np.int64], lengths: NDArray[np.int64], radix: int
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int64]]:
    """Each node's id, the parent of each node but the root, and each sequence's last node.

    A level's nodes are the distinct (parent, id) pairs of the sequences that reach it. Sorting
    those pairs puts them in breadth-first order.
    """
    tokens, parents = [np.array([-1], np.int32)], []
    last_nodes = np.zeros(len(lengths), np.int64)
    growing = np.arange(len(lengths))
    count = 1
    for level in range(lengths.max()):
        growing = growing[lengths[growing] > level]
        pairs = last_nodes[growing] * radix + ids[starts[growing] + level].astype(np.int64)
        distinct, ranks = np.unique(pairs, return_inverse=True)
        last_nodes[growing] = count + ranks
        count += len(distinct)
        tokens.append((distinct % radix).astype(np.int32))
        parents.append((distinct // radix).astype(np.int32))
    return np.concatenate(tokens), np.concatenate(parents), last_nodes
