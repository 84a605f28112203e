"""The forms of data that Decoder takes, and what it refuses."""

import copy

import numpy as np
import pytest

from cupydecode import BeamParams, Decoder, SamplingParams

from ..support.backends import require
from ..support.decoding import HOST, assert_not_capturable, while_capturing

GREEDY = SamplingParams(temperature=0)


def running(backend, slots=3):
    """Given `logits`, slot b yields b + 1."""
    decoder = Decoder(slots, vocab_size=5, max_length=8, pad_id=-1, like=backend.like)
    for slot in range(slots):
        decoder.start(slot, [0], GREEDY)
    return decoder, backend.put(np.eye(5, dtype=np.float32)[1 : slots + 1])


def test_prompts_of_any_sequence_or_array_type(backend):
    decoder, logits = running(backend, 1)
    prompts = [(1, 4), [[1, 4]], range(1, 5, 3), np.uint8([1, 4]), backend.put([[1, 4]], np.int16)]
    for prompt in [*prompts, backend.put([1, 0, 4])[::2]]:
        decoder.start(np.int64(0), prompt, SamplingParams(temperature=0, no_repeat_ngram_size=1))
        assert backend.get(decoder.state.last_tokens).tolist() == [4]
        assert backend.get(decoder.step(logits)).tolist() == [0]


def test_start_copies_the_request(backend):
    decoder, logits = running(backend, 1)
    prompt = np.int32([1])
    params = SamplingParams(temperature=0, no_repeat_ngram_size=1, logit_bias={2: 0.5})
    decoder.start(0, prompt, params)
    prompt[0], params.logit_bias[3] = 2, np.nan
    assert backend.get(decoder.step(logits)).tolist() == [2]
    with pytest.raises(ValueError, match="logit_bias"):
        decoder.start(0, prompt, params)


def test_slot_maps(backend):
    decoder, logits = running(backend)
    for slots in ([2, -1, 0], np.int8([2, -5, 0]), backend.put([[2], [-1], [0]], np.int32)):
        assert backend.get(decoder.step(logits, slots=slots)).tolist() == [1, -1, 3]
    assert backend.get(decoder.step(logits[:0], slots=[])).shape == (0,)
    assert [decoder.result(slot).tokens for slot in range(3)] == [[3] * 3, [], [1] * 3]


def test_bad_slots_in_a_gpu_array_are_skipped(device):
    decoder, _ = running(device)
    slots = device.put([3, 1, 1, 2**32, -(2**32), 2, 1], np.int64)
    logits = device.put(np.eye(5, dtype=np.float32)[[0, 1, 2, 3, 3, 4, 0]])
    for _ in range(2):
        assert device.get(decoder.step(logits, slots=slots)).tolist() == [-1, 1, -1, -1, -1, 4, -1]
    assert [decoder.result(slot).tokens for slot in range(3)] == [[], [1, 1], [4, 4]]


def test_out_may_be_a_strided_column(backend):
    decoder, logits = running(backend)
    table = backend.put(np.full((3, 3), 9))
    for out in (table[:, 0], table[:, 2:]):
        assert decoder.step(logits, out=out) is out
    assert backend.get(table).tolist() == [[1, 9, 1], [2, 9, 2], [3, 9, 3]]


def test_one_bitmask_row_is_broadcast(backend):
    decoder, logits = running(backend)
    masks = [backend.put(np.int32([20])), backend.put(np.uint32([[20]]))]
    for mask in [*masks, [2**31 + 20]]:
        assert backend.get(decoder.step(logits, bitmask=mask)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("names", [("numpy", "torch_cpu"), ("cupy", "torch_cuda")], ids="-".join)
def test_results_follow_the_library_of_the_logits(names):
    first, second = map(require, names)
    for owner, other in [(first, second), (second, first)]:
        decoder, _ = running(owner)
        assert other.get(decoder.step(running(other)[1])).tolist() == [1, 2, 3]
        assert owner.get(decoder.state.last_tokens).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("batch_size", 0, ValueError),
        ("batch_size", 2**16 + 1, ValueError),
        ("vocab_size", 2**21 + 1, ValueError),
        ("vocab_size", 5.0, TypeError),
        ("max_length", 2**20 + 1, ValueError),
        ("top_logprobs", 129, ValueError),
        ("pad_id", None, TypeError),
        ("like", "cuda", TypeError),
    ],
)
def test_bad_construction(name, value, error):
    good = {"batch_size": 1, "vocab_size": 5, "max_length": 8, "like": HOST.like}
    with pytest.raises(error, match=name):
        Decoder(**good | {name: value})


def test_a_bad_start_leaves_the_slot_as_it_was(backend):
    decoder, logits = running(backend, 1)
    decoder.step(logits)
    for error, name, *arguments in [
        (IndexError, "slot", 1, [0], GREEDY),
        (IndexError, "slot", -1, [0], GREEDY),
        (TypeError, "slot", 0.0, [0], GREEDY),
        (ValueError, "max_length", 0, [0] * 8, GREEDY),
        (ValueError, r"prompt_ids\[1\] is 2147483648", 0, [0, 2**31], GREEDY),
        (ValueError, "prompt_ids", 0, backend.put([-(2**31) - 1]), GREEDY),
        (ValueError, "prompt_ids", 0, [2**32], GREEDY),
        (ValueError, "prompt_ids", 0, [[0], [1]], GREEDY),
        (ValueError, "prompt_ids", 0, 3, GREEDY),
        (TypeError, "prompt_ids", 0, [0.5], GREEDY),
        (TypeError, "prompt_ids", 0, "Hello", GREEDY),
        (TypeError, "params", 0, [0], BeamParams()),
        (ValueError, "end_ids", 0, [0], SamplingParams(end_ids=5)),
        (ValueError, "logit_bias", 0, [0], SamplingParams(logit_bias={5: 1})),
        (ValueError, "bad_words", 0, [0], SamplingParams(bad_words=[[5, 0]])),
        (ValueError, "stop_sequences", 0, [0], SamplingParams(stop_sequences=[[0, 5]])),
        (ValueError, "allowed_ids", 0, [0], SamplingParams(allowed_ids=[0, 5])),
        (ValueError, "forced_tokens", 0, [0], SamplingParams(forced_tokens={9: 5})),
        (ValueError, "token_bytes", 0, [0], SamplingParams(stop_strings="x")),
    ]:
        with pytest.raises(error, match=name):
            decoder.start(*arguments)
    decoder.step(logits)
    assert decoder.result(0).tokens == [1, 1]


def test_a_bad_step_writes_nothing(backend):
    decoder, logits = running(backend)
    for error, name, value in [
        (TypeError, "logits", backend.put(np.zeros((3, 5), np.int32))),
        (ValueError, "logits", logits[:, :4]),
        (ValueError, "logits", logits[:2]),
        (ValueError, "logits", logits[0]),
        (ValueError, "logits", backend.put(np.zeros((3, 2, 5)))),
        (ValueError, "slots", [0, 1]),
        (ValueError, "slots", [0, 1, 0]),
        (IndexError, "slots", [0, 1, 3]),
        (TypeError, "slots", [0.0, 1.0, 2.0]),
        (ValueError, "bitmask", backend.put(np.ones((3, 4), bool))),
        (TypeError, "bitmask", backend.put(np.ones((3, 1), np.int64))),
        (ValueError, "bitmask", backend.put(np.ones((2, 1), np.int32))),
        (TypeError, "out", [0, 0, 0]),
        (TypeError, "out", backend.put(np.zeros(3, np.int32))),
        (ValueError, "out", backend.put(np.zeros(4, np.int64))),
    ]:
        with pytest.raises(error, match=name):
            decoder.step(**{"logits": logits, name: value})
    assert not backend.get(decoder.state.lengths).any()


def test_a_slot_without_a_request_has_no_result(backend):
    decoder = Decoder(2, vocab_size=5, max_length=8, like=backend.like)
    with pytest.raises(ValueError, match="slot 1"):
        decoder.result(1)
    for call in (decoder.result, decoder.cancel):
        with pytest.raises(IndexError, match="slot"):
            call(2)


def test_host_data_does_not_mix_with_a_gpu_decoder(device):
    decoder, logits = running(device)
    on_host = {"logits": np.zeros((3, 5)), "bitmask": np.int32([-1]), "out": np.zeros(3, np.int64)}
    for name, value in on_host.items():
        with pytest.raises(ValueError, match=f"{name} is on cpu"):
            decoder.step(**{"logits": logits, name: value})


def test_only_step_may_be_captured(device):
    decoder, logits = running(device)
    out = decoder.step(logits)

    def attempts():
        assert_not_capturable(
            decoder,
            decoder.poll,
            lambda: decoder.step(logits, slots=[0, 1, 2]),
            lambda: Decoder(1, vocab_size=5, max_length=8, like=logits),
        )
        assert repr(decoder).startswith("Decoder(3")
        decoder.step(logits, out=out)

    while_capturing(device, attempts)
    assert device.get(decoder.state.running).all()


def test_a_step_is_one_launch(emulator):
    decoder, logits = running(emulator)
    slots, bitmask = emulator.put([2, 1, 0]), emulator.put(np.int32([-1]))
    emulator.place.launches.clear()
    decoder.step(logits, slots=slots, bitmask=bitmask)
    assert len(emulator.place.launches) == 1


def test_deepcopy_is_refused(backend):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(running(backend)[0])
