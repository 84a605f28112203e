"""Blocks of thinking and special tokens, on known values. 8 opens a block and 9 closes it."""

import numpy as np
import pytest

from cupydecode import Decoder, SamplingParams, TokenBytes

from ..support.decoding import complete, greedy, one_hot_logits

MARKERS = {"thinking_start": 8, "thinking_end": 9}
PIECES = [b"a", b"\xe5", b"\x8c", b"\x97", b"b", b"", b"\x97\xe5\x8c", b".", b"<t>", b"</t>"]
TABLE = TokenBytes(PIECES, special={5: b"<|im_end|>"})


def generated(backend, wanted, prompt=(8,), **fields):
    params = greedy(**MARKERS | fields)
    return complete(backend, one_hot_logits(wanted), params, prompt, token_bytes=TABLE)


@pytest.mark.parametrize(
    ("fields", "wanted", "expected"),
    [
        ({"thinking_wrap_up": 7, "thinking_budget": 4}, [0, 9, 4, 4, 4, 4], [0, 9, 4, 4, 4, 4]),
        ({"thinking_wrap_up": [7, 4], "thinking_budget": 1}, [0] * 6, [0, 7, 4, 9, 0, 0]),
        ({"thinking_budget": 2}, [0, 8, 0, 0], [0, 8, 9, 0]),
        ({"thinking_budget": 2}, [0, 1, 2, 3, 0, 0], [0, 1, 2, 3, 9, 0]),
        ({"thinking_budget": 2}, [1, 2] + [6] * 10, [1, 2] + [6] * 8 + [9, 6]),
        ({"thinking_budget": 3, "thinking_end": [[9], [7, 4]]}, [7, 4, 0, 0, 0], [7, 4, 0, 0, 0]),
        ({"thinking_budget": 1, "thinking_end": [[9], [7, 4]]}, [0, 0, 0], [0, 9, 0]),
        (
            {"thinking_budget": 1, "thinking_end": [7, 9], "thinking_wrap_up": 4},
            [7, 0, 0],
            [7, 9, 0],
        ),
    ],
    ids=[
        "the model closes the block",
        "the wrap-up comes first",
        "an opener inside the block",
        "the budget ends inside a character",
        "characters without end",
        "any closer closes",
        "the first closer is forced",
        "a closer that has begun",
    ],
)
def test_what_a_budget_forces(backend, fields, wanted, expected):
    assert generated(backend, wanted, **fields).tokens == expected


def test_the_last_opener_of_the_prompt_counts(backend):
    result = generated(backend, [0] * 3, prompt=[8, 0, 0, 0, 8], thinking_budget=2)
    assert result.tokens == [0, 0, 9]


@pytest.mark.parametrize("stop", [{"stop_strings": "ab"}, {"stop_sequences": [[0, 4]]}])
def test_stops_can_wait_for_the_answer(backend, stop):
    wanted = [0, 4, 9, 7, 0, 4, 7]
    assert generated(backend, wanted, **stop).tokens == [0, 4]
    result = generated(backend, wanted, **stop, stop_in_thinking=False)
    assert (result.tokens, result.finish_reason) == (wanted[:6], "stop")
    assert result.text == "ab</t>." + "ab" * ("stop_sequences" in stop)


def test_a_stop_cannot_begin_inside_the_block(backend):
    result = generated(backend, [9, 0, 0], stop_strings=[">aa", "aa"], stop_in_thinking=False)
    assert (result.text, result.finish_reason) == ("</t>", "stop")


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "text"), [("<|im_end|>", "ab"), ("b<|", "a"), ("end|>.", "ab{}"), ("b.", None)]
)
def test_stop_strings_match_special_tokens(backend, stop, text, skip):
    result = generated(backend, [0, 4, 5, 7], (), stop_strings=stop, skip_special_tokens=skip)
    if text is None:
        assert (result.text, result.finish_reason) == ("ab." if skip else "ab<|im_end|>.", None)
    else:
        assert (result.text, result.finish_reason) == (text.format("" if skip else "<|im_"), "stop")


def test_closers_as_users_hold_them():
    def stored(value):
        return SamplingParams(thinking_end=value).thinking_end

    assert stored([[9]]) == stored(9) == stored(np.array([[9]])) == (9,)
    assert stored(np.array([[7, 9]])) == stored(np.array([[7], [9]])) == (7, 9)
    assert stored([9, [7, 4]]) == stored([np.array([9]), (7, 4)]) == ((9,), (7, 4))
    assert stored(np.array([[7, 9], [7, 4]])) == ((7, 9), (7, 4))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stop_in_thinking": False}, "stop_in_thinking=False needs both"),
        ({"thinking_end": [[9], []]}, r"thinking_end\[1\] is empty"),
        ({"thinking_end": [[9] * 40, [7] * 40]}, "thinking_end may hold 64"),
        ({"thinking_wrap_up": [7] * 257}, "thinking_wrap_up may hold 256"),
        (MARKERS | {"thinking_end": [[9], [7, 8]], "thinking_budget": 1}, "may hold the other"),
        ({"thinking_end": [[9], [10]]}, "thinking_end has the id 10"),
        ({"thinking_wrap_up": 10}, "thinking_wrap_up has the id 10"),
    ],
)
def test_bad_markers(fields, message):
    decoder = Decoder(1, vocab_size=10, max_length=8, like=np.empty(0))
    with pytest.raises(ValueError, match=message):
        decoder.start(0, [], SamplingParams(**fields))
