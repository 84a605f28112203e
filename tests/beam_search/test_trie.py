"""`TokenTrie`: the nodes that it builds, and the sequences that it refuses."""

import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cupydecode import TokenTrie

ids = st.integers(0, 3) | st.just(2**31 - 1)
catalogues = st.lists(st.lists(ids, min_size=1, max_size=5).map(tuple), min_size=1, max_size=20)


def assert_holds(trie, sequences):
    """The trie's nodes must be the distinct prefixes, sorted by length and then by their ids."""
    prefixes = {sequence[:n] for sequence in sequences for n in range(len(sequence) + 1)}
    paths = [()]
    for node in range(len(trie._tokens)):
        assert trie._first_child[node] == len(paths)
        children = trie._tokens[trie._first_child[node] : trie._first_child[node + 1]]
        paths += [(*paths[node], token) for token in children.tolist()]
    assert paths == sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
    assert len(paths) == len(trie._tokens) == len(trie._first_child) - 1 == trie._first_child[-1]
    assert trie._tokens.dtype == trie._first_child.dtype == np.int32
    assert len(trie) == len(set(sequences))
    assert (trie._max_id, trie._depth) == (max(map(max, sequences)), max(map(len, sequences)))


@given(catalogues)
def test_ragged_lists(sequences):
    whole = [s for s in sequences if not any(t != s == t[: len(s)] for t in sequences)]
    assert_holds(TokenTrie(whole), whole)
    if whole != sequences:
        with pytest.raises(ValueError, match="is a prefix"):
            TokenTrie(sequences)


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "uint64"])
def test_an_array_or_a_list_of_arrays(backend, dtype):
    table = np.random.default_rng(0).integers(250, 256, (60, 3))
    array = backend.put(table, dtype)
    sequences = list(map(tuple, table.tolist()))
    assert_holds(TokenTrie(array), sequences)
    assert_holds(TokenTrie(list(array)), sequences)


def test_any_iterable():
    expected = [(1, 2), (3,)]
    for sequences in (
        set(expected),
        iter(expected),
        [range(1, 3), [3]],
        np.array(expected, object),
    ):
        assert_holds(TokenTrie(sequences), expected)


@pytest.mark.parametrize(
    ("sequences", "error", "message"),
    [
        ([], ValueError, "sequences is empty"),
        (np.zeros((0, 3), int), ValueError, "sequences is empty"),
        (np.zeros((3, 0), int), ValueError, r"sequences\[0\] is empty"),
        ([[1], []], ValueError, r"sequences\[1\] is empty"),
        ([[1, 2], [-1]], ValueError, r"sequences\[1\] has the id -1"),
        ([[2**31]], ValueError, r"sequences\[0\] has the id 2147483648"),
        ([[1, 2, 3], [1, 2]], ValueError, r"sequences\[1\], \[1 2\], is a prefix"),
        ([[1.5]], TypeError, "sequences must hold integers"),
        ([1, 2], TypeError, "sequences of ids"),
        (["ab"], TypeError, "sequences of ids"),
        (None, TypeError, "sequences of ids"),
        ([[[1]]], ValueError, "nesting"),
        (np.arange(3), ValueError, r"\[N, D\]"),
    ],
)
def test_bad_sequences(sequences, error, message):
    with pytest.raises(error, match=message):
        TokenTrie(sequences)


def test_a_million_sequences_and_one_long_one():
    # Padding to the longest would take 80 GB.
    sequences = np.random.default_rng(0).integers(0, 8192, (1_000_000, 4)).tolist()
    sequences.append([8192] * 10_000)
    start = time.process_time()
    trie = TokenTrie(sequences)
    assert time.process_time() - start < 5
    assert (len(trie), trie._depth) == (1_000_001, 10_000)
