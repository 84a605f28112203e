"""`penalty_window` and DRY: known values, and histories that are longer than the machine test's."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupydecode import Decoder, SamplingParams

from ..support.decoding import HOST, complete, greedy
from ..support.graphs import bystanders, capture
from .decoder_model import after_penalties


def edited(backend, logits, params, prompt, output=()):
    logits = backend.put([logits], np.float32)
    length = len(prompt) + len(output) + 1
    decoder = Decoder(1, vocab_size=logits.shape[1], max_length=length, like=logits)
    decoder.start(0, prompt, params, output_ids=output)
    return backend.get(decoder.edit(logits))[0]


@pytest.mark.parametrize(("window", "expected"), [(20, [-3, -2]), (None, [-3, -3]), (-1, [-3, -3])])
def test_an_id_leaves_the_window(backend, window, expected):
    logits = backend.put([[0, -2, 0]], np.float32)
    decoder = Decoder(1, vocab_size=3, max_length=32, like=logits)
    decoder.start(0, [1] + [0] * 19, SamplingParams(repetition_penalty=1.5, penalty_window=window))
    for value in expected:
        assert backend.get(decoder.edit(logits))[0, 1] == value
        decoder.step(logits, tokens=[2])


@pytest.mark.parametrize(("breakers", "loss"), [([], 1.4), ([1], 0.8), ([2], 0), ([4], 0)])
def test_dry_on_a_known_repeat(backend, breakers, loss):
    params = SamplingParams(dry_multiplier=0.8, dry_breakers=breakers)
    values = edited(backend, np.zeros(6), params, [1, 2, 3, 4, 1, 2, 3])
    np.testing.assert_array_equal(values, np.float32([0, 0, 0, 0, -loss, 0]))


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}, {"top_p": 0.5}, {"temperature": 0.01}])
def test_the_only_allowed_token_is_drawn_whatever_it_loses(backend, filters):
    params = SamplingParams(dry_multiplier=0.8, dry_base=10, allowed_ids=[5], **filters)
    assert edited(backend, np.zeros(8), params, [5] * 200)[5] == np.float32(-1e30)
    assert complete(backend, np.zeros((2, 8)), params, [5] * 200).tokens == [5, 5]


def test_dry_counts_64_ids_at_most(backend):
    params = SamplingParams(dry_multiplier=1, dry_base=2, dry_allowed_length=1)
    for length in (8, 9, 33, 63, 64, 65, 90):
        run = list(range(1, length + 1))
        values = edited(backend, np.zeros(100), params, [*run, 0, 99, *run])
        assert values[0] == -(2.0 ** (min(length, 64) - 1))


@pytest.mark.parametrize("count", [17, 300, 1499])
def test_dry_with_many_penalised_tokens(backend, count):
    prompt = np.column_stack([np.zeros(count, int), 1 + np.arange(count)]).ravel().tolist()
    params = SamplingParams(dry_multiplier=3, dry_allowed_length=1)
    expected = np.where((np.arange(1500) > 0) & (np.arange(1500) <= count), -3, 0)
    np.testing.assert_array_equal(edited(backend, np.zeros(1500), params, [*prompt, 0]), expected)


@settings(max_examples=settings().max_examples // 3)
@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([5, 1030, 40_001]),
    window=st.sampled_from([1, 5, 30, 70, 150, None]),
    dry=st.sampled_from([0, 0.05]),
    top_k=st.sampled_from([0, 1, 4]),
)
def test_long_histories_under_speculation(backend, seed, size, window, dry, top_k):
    """Few ids recur so often that their counts enter the hash table, and then leave the window."""
    rng = np.random.default_rng(seed)
    ids = rng.choice(size, 4, replace=False).tolist()
    params = SamplingParams(
        **{"repetition_penalty": 1.1, "frequency_penalty": 0.02, "presence_penalty": 0.3},
        **{"dry_multiplier": dry, "dry_base": 1.2, "dry_breakers": ids[3:]},
        **{"penalty_window": window, "logit_bias": {ids[1]: -0.5}, "top_k": top_k, "seed": seed},
    )
    prompt = rng.choice([*ids, -7], rng.integers(100)).tolist()
    output = rng.choice(ids, rng.integers(60), p=[0.7, 0.1, 0.1, 0.1]).tolist()
    sizes = {"vocab_size": size, "max_length": 400}
    decoder = Decoder(1, **sizes, max_drafts=24, like=backend.like)
    plain = Decoder(1, **sizes, like=HOST.like)
    for each in (decoder, plain):
        each.start(0, prompt, params, output_ids=output)
    for count in rng.choice([0, 1, 3, 24 if size < 2000 else 2], 5):
        logits = np.full((1, count + 1, size), -30, np.float32)
        logits[..., ids] = rng.normal(0, 1, (count + 1, 4)) + 3 * np.eye(4)[rng.integers(4)]
        tokens = [plain.step(logits[:, j])[0] for j in range(count + 1)]
        drafts = np.array([tokens[:-1]], int)
        assert backend.get(decoder.verify(backend.put(logits), drafts)[0]).tolist() == [tokens]
        output += tokens
        np.testing.assert_array_equal(
            backend.get(decoder.edit(backend.put(logits[:, 0])))[0],
            after_penalties(logits[0, 0], params, prompt, output),
        )


def test_requests_that_share_parameters_have_their_own_repeats(backend):
    logits = backend.put(np.zeros((3, 6)), np.float32)
    decoder = Decoder(3, vocab_size=6, max_length=8, like=logits)
    prompts = [[0, 1, token, 0, 1] for token in (2, 3, 4)]
    decoder.start_many([2, 0, 1], prompts, SamplingParams(dry_multiplier=1))
    np.testing.assert_array_equal(backend.get(decoder.edit(logits)), -np.eye(6)[[3, 4, 2]])
    decoder.start(0, prompts[0], SamplingParams(repetition_penalty=2))
    assert not backend.get(decoder.edit(logits))[0].any()


def test_a_graph_serves_and_keeps_what_later_requests_need(gpu):
    logits = gpu.put([[2.0, 1, 0, 0]] * 2, np.float32)
    decoder = Decoder(2, vocab_size=4, max_length=32, like=logits)
    decoder.step(logits)
    (_, replay), tokens = capture(gpu, lambda: decoder.step(logits)), decoder.state.tokens
    requests = [greedy(dry_multiplier=1.5), greedy(presence_penalty=1.5, penalty_window=2)]
    decoder.start_many([0, 1], [[3], [3]], requests)
    decoder = None
    gc.collect()
    guards = bystanders(gpu)
    for _ in range(8):
        replay()
    for slot, params in enumerate(requests):
        expected = complete(HOST, [[2.0, 1, 0, 0]] * 8, params, [3]).tokens
        assert gpu.get(tokens)[slot, :8].tolist() == expected
    assert all((gpu.get(each) == 7).all() for each in guards)


def test_a_window_without_penalties_stays_in_bounds(emulator, monkeypatch):
    """A start on another stream can leave a step with such a mix of two requests."""
    monkeypatch.setattr(SamplingParams, "_window", 1)
    assert complete(emulator, [[0, 1.0]] * 3, greedy(), [0]).tokens == [1, 1, 1]


@pytest.mark.parametrize(
    "fields",
    [{"penalty_window": -2}, {"dry_multiplier": -1}, {"dry_base": 0.5}, {"dry_allowed_length": 0}],
)
def test_bad_values(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        SamplingParams(**fields)
