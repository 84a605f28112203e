"""A mask of booleans does what its packed words do, in every call. Integer flags are refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupydecode as cd

from ..support.graphs import bystanders, capture, is_busy, side_stream, synchronize
from ..support.layouts import StridedArray, generators, layouts
from ..support.logits import pack_mask


def decoder_for(logits, size):
    decoder = cd.Decoder(len(logits), vocab_size=size, max_length=16, max_drafts=1, like=logits)
    for slot in range(len(logits)):
        decoder.start(slot, [0], cd.SamplingParams(seed=slot))
    return decoder


def sample(backend, logits, size):
    step = backend.put([3])
    return lambda mask: cd.sample(logits, seed=1, step=step, bitmask=mask, vocab_size=size).tokens


def probabilities(backend, logits, size):
    return lambda mask: cd.probabilities(logits, bitmask=mask, vocab_size=size)


def score(backend, logits, size):
    return lambda mask: cd.score(logits, bitmask=mask, vocab_size=size, entropy=True).entropy


def step(backend, logits, size):
    decoder = decoder_for(logits, size)
    return lambda mask: decoder.step(logits, bitmask=mask)


def draft(backend, logits, size):
    decoder = decoder_for(logits, size)
    return lambda mask: decoder.draft(logits, bitmask=mask)


def verify(backend, logits, size):
    decoder, rows = decoder_for(logits, size), len(logits)
    drafts, offsets = backend.put(np.zeros((rows, 1), int)), backend.put(np.arange(rows + 1))
    return lambda mask: decoder.verify(logits, drafts, offsets=offsets, bitmask=mask)[0]


def beam_step(backend, logits, size):
    search = cd.BeamSearch(len(logits), beam_width=2, vocab_size=size, max_length=16, like=logits)
    search.start_many(list(range(len(logits))), [[0]] * len(logits))
    return lambda mask: search.step(logits, bitmask=mask)[0]


# Each of these prepares a call, and returns it as a function of the mask.
every_call = pytest.mark.parametrize(
    "call", [sample, probabilities, score, step, draft, verify, beam_step]
)


def test_booleans_give_thirds(backend):
    logits, flags = backend.put(np.zeros(4)), [True, False, True, True]
    for mask in (flags, backend.put(flags)):
        shares = backend.get(cd.probabilities(logits, bitmask=mask))
        np.testing.assert_allclose(shares, [1 / 3, 0, 1 / 3, 1 / 3], rtol=1e-6)


@given(generators, st.sampled_from([1, 31, 32, 33, 1024, 1025, 8200]), st.data())
def test_every_boolean_reaches_its_own_token(backend, rng, size, data):
    shape = data.draw(st.sampled_from([(), (0,), (3,), (2, 3), (2, 1, 2), (2, 2, 2, 2)]))
    size = min(size, 33) if len(shape) > 3 else size
    own = [data.draw(st.sampled_from([n, 1])) for n in shape]
    flags = rng.random((*own, size + data.draw(st.sampled_from([0, 1, 40])))) < 0.5
    mask = StridedArray(backend, flags, data.draw(layouts))
    logits = backend.put(np.zeros((*shape, size), np.float32))
    shares = backend.get(cd.probabilities(logits, bitmask=mask.array))
    np.testing.assert_array_equal(shares > 0, np.broadcast_to(flags[..., :size], shares.shape))
    mask.assert_unchanged()


@every_call
@settings(max_examples=8)
@given(generators, st.sampled_from([5, 70, 1100]), st.sampled_from([(), (1,), (3,)]), layouts)
def test_booleans_do_what_words_do(backend, call, rng, size, rows, layout):
    logits = backend.put(rng.normal(size=(3, size + 2)), np.float32)
    flags = rng.random((*rows, size + rng.choice([0, 2, 50]))) < 0.3
    expected = backend.get(call(backend, logits, size)(backend.put(pack_mask(flags[..., :size]))))
    for mask in (StridedArray(backend, flags, layout).array, flags.tolist()):
        np.testing.assert_array_equal(backend.get(call(backend, logits, size)(mask)), expected)


def test_verify_takes_booleans_for_each_position(backend):
    logits = backend.put(np.zeros((2, 2, 40), np.float32))
    flags = backend.put(np.eye(40, dtype=bool)[[[7, 35], [33, 2]]])
    tokens, _ = decoder_for(logits, 40).verify(logits, [[7], [33]], bitmask=flags)
    assert backend.get(tokens).tolist() == [[7, 35], [33, 2]]


@every_call
def test_a_mask_that_could_be_misread_is_refused(backend, call):
    masked = call(backend, backend.put(np.zeros((1, 4))), 4)
    masked(backend.put([1], np.int32))  # a plan for words must not let the others through
    for mask, error, message in [
        ([1, 0, 1, 1], ValueError, "pass booleans"),
        (backend.put([[1, 0, 1, 1]], np.int32), ValueError, "pass booleans"),
        (backend.put([1, 0, 1, 1, 0, 0], np.int32), ValueError, "pass booleans"),
        (backend.put([1, 0, 1, 1], np.int64), TypeError, "pass booleans"),
        (backend.put([1, 0, 1, 1], np.uint8), TypeError, "pass booleans"),
        ([1.0, 0.0, 1.0, 1.0], TypeError, "pass booleans"),
        ([True, False, True], ValueError, "a boolean for each of the 4 tokens, got 3"),
        (backend.put([[True]]), ValueError, "a boolean for each of the 4 tokens, got 1"),
        (backend.put(np.ones((2, 4), bool)), ValueError, "shape"),
        (True, ValueError, "shape"),
    ]:
        with pytest.raises(error, match=message):
            masked(mask)
    with pytest.raises(ValueError, match="pass booleans"):  # a tokenizer's, for a padded model
        call(backend, backend.put(np.zeros((1, 128))), 128)([1] * 120)


@every_call
@pytest.mark.parametrize(("size", "columns", "words"), [(4, 4, 3), (2, 128, 4), (1, 1, 2)])
def test_spare_words_are_ignored(backend, call, size, columns, words):
    logits = backend.put(np.arange(columns)[None], np.float32)
    results = [call(backend, logits, size)(mask) for mask in ([1], [1] + [-1] * (words - 1))]
    np.testing.assert_array_equal(*map(backend.get, results))


@every_call
def test_only_booleans_cost_a_launch_and_none_waits(emulator, call, monkeypatch):
    masked = call(emulator, emulator.put(np.zeros((2, 40))), 40)
    flags, place = np.ones((2, 40), bool), emulator.place
    masks = None, emulator.put(pack_mask(flags)), emulator.put(flags)
    monkeypatch.setattr(place, "in_capture", True)
    launches = []
    for mask in masks:
        place.launches = []
        masked(mask)
        launches.append(place.launches)
    assert launches[1:] == [launches[0], ["pack_mask", *launches[0]]]


@every_call
def test_a_replay_reads_the_booleans_anew(gpu, call):
    rng, size = np.random.default_rng(0), 3000
    logits = gpu.put(rng.normal(size=(3, size)), np.float32)
    mask = gpu.put(np.ones((3, size), bool))
    ours, plain = (call(gpu, logits, size) for _ in range(2))
    ours(mask), plain(mask)
    synchronize()
    result, replay = capture(gpu, lambda: ours(mask))
    others = bystanders(gpu)
    for _ in range(3):
        flags = rng.random((3, size)) < 0.1
        mask[...] = gpu.put(flags)
        replay()
        np.testing.assert_array_equal(gpu.get(result), gpu.get(plain(gpu.put(pack_mask(flags)))))
    assert all((gpu.get(each) == 7).all() for each in others)


def test_booleans_are_packed_on_the_current_stream_without_a_wait(gpu):
    logits, flags = gpu.put(np.zeros((2, 50), np.float32)), np.eye(2, 50, 40, dtype=bool)
    ready, mask = gpu.put(flags), gpu.put(~flags)
    with side_stream(gpu):
        ballast = gpu.place.zeros((2**26,), "float32")
        for rounds in (1, 500):  # the first pass loads the kernels and fills the memory pool
            mask[...] = ~ready
            for _ in range(rounds):
                ballast += 1
            mask[...] = ready
            tokens = cd.sample(logits, bitmask=mask).tokens
            was_busy = is_busy(gpu)
            assert gpu.get(tokens).tolist() == [40, 41]
            del tokens
    assert was_busy


def test_the_gradient_takes_booleans(torch_device):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(size=(2, 3, 70)), device=torch_device, requires_grad=True)
    flags = rng.random((2, 1, 70)) < 0.5
    flags[..., 0] = True

    def gradient(mask):
        result = cd.score(logits, [[0] * 3] * 2, bitmask=mask, entropy=True)
        return torch.autograd.grad((result.logprobs + result.entropy).sum(), logits)[0]

    expected = gradient(torch.tensor(pack_mask(flags), device=torch_device))
    assert expected.any()
    for mask in (torch.tensor(flags, device=torch_device), flags.tolist()):
        assert torch.equal(gradient(mask), expected)
