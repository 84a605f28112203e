"""What BeamSearch takes and refuses, beyond the checks that it shares with Decoder."""

import numpy as np
import pytest

from cupydecode import BeamParams, BeamSearch, SamplingParams, TokenTrie

from ..support.decoding import HOST, assert_not_capturable, while_capturing

SIZES = {"batch_size": 2, "beam_width": 2, "vocab_size": 5, "max_length": 8, "max_new_tokens": 4}


def running(backend):
    search = BeamSearch(**SIZES, like=backend.like)
    for slot in range(2):
        search.start(slot, [0])
    return search, backend.put([[0, 1, 2, 4, 8]] * 4, np.float32)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("beam_width", 0, ValueError),
        ("beam_width", 1025, ValueError),
        ("max_new_tokens", 0, ValueError),
        ("trie", [[1, 2]], TypeError),
        ("trie", TokenTrie([[1, 5]]), ValueError),
    ],
)
def test_bad_construction(name, value, error):
    with pytest.raises(error, match=name):
        BeamSearch(**SIZES | {name: value}, like=HOST.like)


@pytest.mark.parametrize(
    ("options", "length"),
    [({}, 4), ({"max_new_tokens": None}, 8), ({"trie": TokenTrie([[1], [2, 3]])}, 2)],
)
def test_the_pool_is_no_longer_than_a_hypothesis_can_be(options, length):
    search = BeamSearch(**SIZES | options, like=HOST.like)
    assert search.hypotheses.output_ids_tgt.shape == (2, 4, length)
    assert search.results().tokens.shape == (2, 2, length)


def test_the_nearest_length_limit_applies(backend):
    search, logits = running(backend)
    search.start(1, [0] * 6, BeamParams(max_new_tokens=3))
    for _ in range(4):
        search.step(logits)
    assert search.finished() == [0, 1]
    assert backend.get(search.results().lengths).tolist() == [[4, 4], [2, 2]]


def test_out_may_be_strided_columns(backend):
    search, logits = running(backend)
    table = backend.put(np.full((4, 3), 9))
    out = table[:, 0], table[:, 2:]
    tokens, parents = search.step(logits, out=out)
    assert tokens is out[0] and parents is out[1]
    assert backend.get(table).tolist() == [[4, 9, 0], [3, 9, 0], [4, 9, 2], [3, 9, 2]]


def test_out_may_not_overlap(backend):
    search, logits = running(backend)
    line = backend.put(np.zeros(5, np.int64))
    with pytest.raises(ValueError, match=r"out\[0\] shares memory with out\[1\]"):
        search.step(logits, out=(line[:4], line[1:]))


def test_bad_calls_change_nothing(backend):
    search, logits = running(backend)
    tokens, parents = search.step(logits)
    before = [search.result(slot) for slot in range(2)]
    for error, name, *arguments in [
        (IndexError, "slot", 2, [0], None),
        (ValueError, "max_length", 0, [0] * 8, None),
        (ValueError, "prompt_ids", 0, [2**31], None),
        (TypeError, "params", 0, [0], SamplingParams()),
        (ValueError, "end_ids", 0, [0], BeamParams(end_ids=5)),
        (ValueError, "max_new_tokens", 0, [0], BeamParams(max_new_tokens=5)),
    ]:
        with pytest.raises(error, match=name):
            search.start(*arguments)
    for error, name, value in [
        (ValueError, "logits", logits[:3]),
        (ValueError, "logits", logits[:, :4]),
        (ValueError, "bitmask", backend.put(np.ones((2, 1), np.int32))),
        (TypeError, "out", tokens),
        (ValueError, "out", (tokens, tokens)),
        (ValueError, "out", (tokens, parents[:2])),
    ]:
        with pytest.raises(error, match=name):
            search.step(**{"logits": logits, name: value})
    assert [search.result(slot) for slot in range(2)] == before


def test_only_step_and_results_may_be_captured(device):
    search, logits = running(device)
    search.step(logits)
    search.results()

    def attempts():
        assert_not_capturable(search)
        assert repr(search).startswith("BeamSearch(2")
        return search.step(logits), search.results()

    while_capturing(device, attempts)
    assert not search.done()


def test_a_step_is_at_most_two_launches(emulator):
    search, logits = running(emulator)
    emulator.place.launches.clear()
    search.step(logits)
    assert len(emulator.place.launches) <= 2
