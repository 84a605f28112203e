"""Small inputs with known answers, of the kinds that have broken other samplers."""

import numpy as np
import pytest

from cupydecode import Status, probabilities, sample

from ..support.layouts import FLOATS
from ..support.logits import make_rows, pack_mask

inf = np.inf


def kept(backend, row, dtype="float32", **options):
    """The ids that `probabilities` keeps, after checking that `sample` keeps the same."""
    logits = backend.put(row, dtype)
    ids = np.flatnonzero(backend.get(probabilities(logits, **options))).tolist()
    result = sample(logits, logprobs="filtered", top_logprobs=len(row), **options)
    listed = backend.get(result.top_tokens)[np.exp(backend.get(result.top_logprobs)) > 0]
    assert sorted(listed) == ids and backend.get(result.tokens) in ids
    return ids


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (np.log([0.5, 0.25, 0.125, 0.125]), {"top_p": 0.6}, [0, 1]),
        (np.log([0.5, 0.25, 0.125, 0.125]), {"top_p": 0.74}, [0, 1]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_k": 2, "top_p": 0.55}, [0]),
        (np.log([0.4, 0.3, 0.2, 0.1]), {"top_p": 0.75, "min_p": 0.4}, [0, 1, 2]),
        ([0] * 10, {"top_p": 0.1}, [0]),
        ([0] * 10, {"top_p": 0.3, "min_p": 1}, [0, 1, 2]),
        ([1, 5, 5], {"top_k": 1}, [1]),
        ([3, 2, 3, 2, 1, 1], {"top_k": 3}, [0, 1, 2]),
        ([-0.0, 0.0, -0.0], {"top_k": 2}, [0, 1]),
        ([0, 1e-44, 3e-44, -1e-44], {"top_k": 2}, [1, 2]),
        ([3, 11], {"temperature": 1e-38}, [1]),
        ([3, 11, -3e38, 3e38], {"temperature": 2e-38}, [3]),
        ([3, -inf, 11], {"temperature": 1e300}, [0, 2]),
        ([inf, 3e38, inf], {}, [0, 2]),
        ([-3, -1, -2, 0], {"vocab_size": 3, "temperature": 0}, [1]),
    ],
)
def test_kept_sets(backend, row, options, expected):
    assert kept(backend, row, **options) == expected


@pytest.mark.parametrize(
    ("weights", "options", "expected"),
    [
        ([7, 3], {"top_p": 0.7}, {0}),
        ([7, 3], {"top_p": 0.70005}, {0, 1}),
        ([7, 3], {"top_p": 0.701}, {0, 1}),
        ([10, 4.9999], {"min_p": 0.5}, {0}),
        ([10, 5.0001], {"min_p": 0.5}, {0, 1}),
        ([1] * 130, {"top_k": 129}, set(range(129))),
        ([500, 300] + [1] * 200, {"top_k": 129, "top_p": 0.53}, {0}),
    ],
)
def test_draws_near_the_cutoff_of_a_filter(backend, weights, options, expected):
    """The kernel accepts a probable token without finding the cutoff, unless it is close to it."""
    rows = np.tile(np.log(weights, dtype=np.float32), (max(50, 8 * len(expected)), 1))
    assert set(backend.get(sample(backend.put(rows), seed=0, **options).tokens)) == expected


def test_min_p_sees_a_subnormal_difference(backend):
    rows = backend.put(np.tile(np.float32([3e-38, 2e-38]), (50, 1)))
    assert not backend.get(sample(rows, temperature=2e-38, min_p=0.9, seed=0).tokens).any()


@pytest.mark.parametrize("dtype", FLOATS)
def test_tiny_top_p_and_temperature(backend, dtype):
    for top_p in (0, 1e-8):
        assert kept(backend, np.log([0.1, 0.7, 0.2]), dtype, top_p=top_p) == [1]
    assert kept(backend, [3, 11], dtype, temperature=1e-4) == [1]


@pytest.mark.parametrize("top_k", [0, -1, 4, 5, 2**31, 2**32 + 1])
def test_top_k_out_of_range_is_off(backend, top_k):
    for given in (top_k, [top_k], backend.put([top_k])):
        assert kept(backend, [1, 2, 3, 4], top_k=given) == [0, 1, 2, 3]


def test_greedy_and_sampled_rows_in_one_batch(backend):
    logits = backend.put([[1, -inf, 0]] * 2, "float32")
    tokens = [backend.get(sample(logits, temperature=[0, 0.8], seed=s).tokens) for s in range(30)]
    assert {tuple(pair) for pair in tokens} == {(0, 0), (0, 2)}


def test_raw_and_filtered_logprobs(backend):
    logits = backend.put(np.log([[0.5, 0.3, 0.2, 9]] * 20))
    for mode, p in (("raw", [0.5, 0.3]), ("filtered", [0.625, 0.375])):
        result = sample(logits, top_k=2, vocab_size=3, seed=0, logprobs=mode)
        expected = np.log(p)[backend.get(result.tokens)]
        np.testing.assert_allclose(backend.get(result.logprobs), expected, rtol=1e-6)
    assert not backend.get(sample(logits, temperature=0, logprobs="filtered").logprobs).any()


def test_raw_logprobs_see_masked_tokens_but_not_a_masked_nan(backend):
    logits = backend.put([*np.log([0.5, 0.3, 0.2]), np.nan], "float32")
    result = sample(logits, bitmask=[0b0100], logprobs="raw", top_logprobs=4)
    assert [backend.get(a) for a in (result.tokens, result.status, result.ranks)] == [2, 0, 3]
    assert backend.get(result.top_tokens).tolist() == [0, 1, 2, -1]
    np.testing.assert_allclose(np.exp(backend.get(result.top_logprobs)), [0.5, 0.3, 0.2, 0], 1e-6)


def test_masks(backend):
    logits = backend.put([np.arange(70)] * 2, "float32")

    def greedy(mask):
        result = sample(logits, temperature=0, bitmask=backend.put(mask))
        return backend.get(result.tokens).tolist(), backend.get(result.status).tolist()

    assert greedy(pack_mask(np.arange(70) == [[31], [64]])) == ([31, 64], [0, 0])
    assert greedy(np.full(5, -1, np.int32))[0] == [69, 69]  # One over-long row serves both.
    assert greedy(np.full((1, 1), 2**32 - 1, np.uint32))[0] == [31, 31]  # It bans ids 32 to 69.
    for nothing in (np.zeros((2, 3), np.int32), np.zeros((2, 0), np.int32)):
        assert greedy(nothing) == ([-1, -1], [Status.NO_CANDIDATE] * 2)


@pytest.mark.parametrize("size", [1, 2, 1025, 40001, 50257])
def test_odd_sizes_and_views(backend, size):
    values = make_rows(np.random.default_rng(size), 6, size + 1, "gaussian", "float16")
    values = values.reshape(2, 3, -1)
    logits = backend.put(values)
    for cut in (np.s_[:, -1, 1:], np.s_[:, 0, :size], np.s_[..., 1:]):
        expected = sample(values[cut].copy(), top_k=5, seed=0).tokens
        assert (backend.get(sample(logits[cut], top_k=5, seed=0).tokens) == expected).all()


@pytest.mark.parametrize(("centre", "spread"), [(0, 1e-2), (0, 1e-33), (1e4, 1e-2), (-7, 1)])
def test_a_large_top_k_of_flat_rows(backend, centre, spread):
    """The histogram's bins fit the highest logits, and a fifth of the row is far lower."""
    rng = np.random.default_rng(0)
    row = np.float32(centre + spread * (rng.normal(size=40001) - 99 * (rng.random(40001) < 0.2)))
    order, logits = np.argsort(-row, kind="stable"), backend.put(row)
    for k in (5000, 36000):
        kept = np.flatnonzero(backend.get(probabilities(logits, top_k=k, temperature=9)))
        np.testing.assert_array_equal(kept, np.sort(order[:k]))


def test_parameters_match_axes_from_the_left(backend):
    logits = backend.put(np.zeros((2, 2, 4)))
    by_request, by_codebook = (
        (backend.get(probabilities(logits, top_k=k)) > 0).sum(axis=-1).tolist()
        for k in ([1, 3], [[1, 3]])
    )
    assert (by_request, by_codebook) == ([[1, 1], [3, 3]], [[1, 3], [1, 3]])


def test_more_axes_than_a_launch_takes(backend):
    values = make_rows(np.random.default_rng(0), 3**4, 9, "gaussian").reshape(3, 3, 3, 3, 9)
    cut = np.s_[:2, :2, :2, :2]
    expected = sample(values[cut].copy(), seed=4).tokens
    assert (backend.get(sample(backend.put(values)[cut], seed=4).tokens) == expected).all()


def test_seeds_and_streams(backend):
    def tokens(shape, **options):
        return backend.get(sample(backend.put(np.zeros((*shape, 3000))), **options).tokens)

    own = tokens([3], seed=[5, 6, 2**64 - 1])
    assert (tokens([3], seed=[-1, 5, 6]) == own[[2, 0, 1]]).all()
    assert tokens([2], seed=[0, 6], top_k=[1, 0]).tolist() == [0, own[1]]
    assert tokens([], seed=5) == own[0] != tokens([], seed=5, step=2**32)

    codebooks = tokens([2, 4], seed=[5, 6])
    assert len(set(codebooks.ravel())) == 8
    assert (codebooks[1] == tokens([4], seed=6)).all()
    assert (tokens([4, 2], seed=[[5, 6]]) == codebooks.T).all()
    assert (tokens([2, 4], seed=5).ravel() == tokens([8], seed=5)).all()
    assert (tokens([8]) != tokens([8])).any()


def test_zero_rows(backend):
    logits = backend.put(np.zeros((0, 9)))
    result = sample(logits, top_k=[], logprobs="raw", top_logprobs=2)
    assert backend.get(result.top_tokens).shape == (0, 2)
    assert backend.get(probabilities(logits)).shape == (0, 9)


def test_offsets_past_32_bits(gpu):
    logits = gpu.place.zeros((14136, 151936), "float16")
    logits[-1, -1] = 40
    for options in ({"temperature": 0}, {"top_p": 0.9}, {"top_k": 50}):
        assert gpu.get(sample(logits, **options).tokens)[-1] == 151935
