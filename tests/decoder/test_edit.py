"""A rule of one's own: `edit`, and a `step` with given tokens. The machine test mixes them in."""

import numpy as np
import pytest

from cupydecode import Decoder, SamplingParams, Status, sample

from ..support.decoding import assert_close, greedy, log_softmax
from ..support.graphs import capture

LOGITS = np.float32([[1, 2, -3, 4, 5]] * 3)


def started(backend, params, size=5, **options):
    """Slots 0 and 1 run, and slot 2 is idle."""
    decoder = Decoder(3, vocab_size=size, max_length=12, pad_id=-1, like=backend.like, **options)
    decoder.start_many([0, 1], [[1, 2], [4]], params)
    return decoder


def test_edit_applies_the_rules_and_changes_nothing(backend):
    params = SamplingParams(repetition_penalty=2, logit_bias={0: 0.5}, bad_words=[[2, 3]])
    decoder = started(backend, [params, SamplingParams(forced_tokens={0: 2})])
    before = {name: backend.get(each).copy() for name, each in vars(decoder.state).items()}
    edited = decoder.edit(backend.put(LOGITS), bitmask=[True, True, True, True, False])
    none = -np.inf
    expected = np.float32([[1.5, 1, -6, none, none], [none, none, 0, none, none], LOGITS[2]])
    np.testing.assert_array_equal(backend.get(edited), expected, strict=True)
    for name, array in before.items():
        np.testing.assert_array_equal(backend.get(getattr(decoder.state, name)), array)


def test_edit_writes_a_strided_out_and_no_further(backend):
    whole = backend.put(np.full((3, 2 * 9001), 7), np.float32)
    decoder = started(backend, SamplingParams(repetition_penalty=2), size=9000)
    out = whole[:, :-2:2]
    assert decoder.edit(backend.put(np.ones((3, 9003)), np.float16), out=out) is out
    expected = np.full((3, 2 * 9001), 7.0)
    expected[:, :-2:2], expected[[0, 0, 1], [2, 4, 8]] = 1, 0.5
    np.testing.assert_array_equal(backend.get(whole), expected)


def test_sampling_from_edit_is_the_step(backend):
    filters = {"temperature": 0.9, "top_p": 0.95}
    params = SamplingParams(**filters, seed=3, frequency_penalty=0.7, no_repeat_ngram_size=3)
    own, plain, logits = started(backend, params), started(backend, params), backend.put(LOGITS)
    for step in range(8):
        drawn = sample(own.edit(logits), **filters, seed=[3, 3, 3], step=step).tokens
        own.step(logits, tokens=drawn)
        plain.step(logits)
    np.testing.assert_array_equal(backend.get(own.state.history), backend.get(plain.state.history))


def test_given_tokens_pass_bans_and_meet_stops(backend):
    params = greedy(bad_words=[[2]], forced_tokens={0: 1}, end_ids=0, logprobs="raw")
    decoder, logits = started(backend, params), backend.put(LOGITS)
    assert backend.get(decoder.step(logits, tokens=[2, -1, 3])).tolist() == [2, 1, -1]
    assert backend.get(decoder.step(logits, tokens=[[0], [-5], [9]])).tolist() == [0, 4, -1]
    result = decoder.result(0)
    assert (result.tokens, result.finish_reason) == ([2, 0], "end")
    assert_close(result.logprobs, log_softmax(LOGITS[0])[[2, 0]])
    assert backend.get(decoder.state.history)[:, :5].tolist() == [
        *([1, 2, 2, 0, -1], [4, 1, 4, -1, -1], [-1] * 5)
    ]
    assert backend.get(decoder.state.prompt_lengths).tolist() == [2, 1, 0]


@pytest.mark.parametrize(("dtype", "bad"), [("uint8", 5), ("int64", 2**32), ("uint64", 2**64 - 1)])
def test_a_token_past_the_vocabulary_ends_its_request_alone(backend, dtype, bad):
    decoder = started(backend, greedy())
    tokens = backend.put(np.array([bad, 3, 0], dtype))
    assert backend.get(decoder.step(backend.put(LOGITS), tokens=tokens)).tolist() == [-1, 3, -1]
    failed = decoder.result(0)
    assert (failed.tokens, failed.finish_reason) == ([], "error")
    assert failed.status == Status.BAD_PARAMETER and decoder.result(1).finish_reason is None


def test_given_tokens_may_be_the_out(backend):
    decoder, tokens = started(backend, greedy(), size=40_001), backend.put([7, -1, 7], np.int64)
    decoder.step(backend.put(np.eye(3, 40_001), np.float32), tokens=tokens, out=tokens)
    assert backend.get(tokens).tolist() == [7, 1, -1]


def test_given_tokens_need_no_logits(emulator):
    logits = emulator.place.empty((3, 40 * 1024), "float32")
    emulator.place.protect(logits, may_read=False)
    decoder = started(emulator, greedy(repetition_penalty=2), size=logits.shape[1])
    assert decoder.step(logits, tokens=[3, 4, -1]).tolist() == [3, 4, -1]


def test_bad_arguments_change_nothing(backend):
    decoder, logits = started(backend, greedy()), backend.put(LOGITS)
    both, last = backend.put([0, 1, 2, 3], np.int64), decoder.state.last_tokens
    for error, message, call, options in [
        (ValueError, "tokens must have an entry for each", decoder.step, {"tokens": [1, 2]}),
        (ValueError, "tokens must have shape", decoder.step, {"tokens": [[1, 2]] * 3}),
        (TypeError, "tokens must hold integers", decoder.step, {"tokens": [1.0, 2.0, 3.0]}),
        (ValueError, "shares memory", decoder.step, {"tokens": both[1:], "out": both[:3]}),
        (ValueError, "with last_tokens", decoder.step, {"tokens": last, "slots": [1, 0, 2]}),
        (ValueError, "with history", decoder.step, {"tokens": decoder.state.history[1, :3]}),
        (ValueError, "shares memory with logits", decoder.edit, {"out": logits}),
        (TypeError, "out must be float32", decoder.edit, {"out": backend.put(LOGITS, np.float16)}),
        (ValueError, "out must have shape", decoder.edit, {"out": backend.put(LOGITS[:2])}),
        (IndexError, "slots has 3", decoder.edit, {"slots": [0, 1, 3]}),
    ]:
        with pytest.raises(error, match=message):
            call(logits, **options)
    assert not backend.get(decoder.state.lengths).any()


def test_no_rows(backend):
    decoder, logits = started(backend, greedy()), backend.put(LOGITS)[:0]
    assert tuple(decoder.edit(logits, slots=[]).shape) == (0, 5)
    assert tuple(decoder.step(logits, slots=[], tokens=[]).shape) == (0,)


def test_a_request_without_a_seed_can_be_resumed(backend):
    logits = backend.put(np.zeros((3, 500)), np.float32)
    decoder = started(backend, SamplingParams(), size=500)
    decoder.step(logits)
    so_far = decoder.result(0)
    assert so_far.seed != decoder.result(1).seed
    decoder.start(2, [1, 2], SamplingParams(seed=so_far.seed), output_ids=so_far.tokens)
    for _ in range(5):
        decoder.step(logits)
    assert decoder.result(2).tokens == decoder.result(0).tokens


def test_a_rule_of_ones_own_can_be_captured(gpu):
    logits = gpu.put(LOGITS)
    decoder = started(gpu, None)

    def step():
        return decoder.step(logits, tokens=decoder.edit(logits).argmax(1))

    step()
    _, replay = capture(gpu, step)
    decoder.start(2, [], SamplingParams(no_repeat_ngram_size=1))
    for _ in range(4):
        replay()
    assert decoder.result(2).tokens == [4, 3, 1, 0]
