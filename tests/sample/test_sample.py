"""`sample` and `probabilities` against their definition, and the kernels against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cupydecode import Status, probabilities, sample
from cupydecode.reference.noise import exponential, philox

from ..support.layouts import StridedArray, assert_same_bits, generators, layouts
from ..support.logits import SHAPES, batches, definition, filters, make_rows, pack_mask

seeds = st.integers(0, 2**64 - 1)


def fields(backend, result):
    return {name: backend.get(array) for name, array in vars(result).items() if array is not None}


def assert_like_numpy(device, logits, bitmask=None, **options):
    expected = sample(logits, bitmask=bitmask, **options)
    mask = None if bitmask is None else device.put(bitmask)
    for name, actual in fields(device, sample(device.put(logits), bitmask=mask, **options)).items():
        if name.endswith("logprobs"):
            # Within its tolerance, top-p may keep one token more or fewer, which shifts logprobs.
            np.testing.assert_allclose(actual, getattr(expected, name), rtol=1e-5, atol=1e-4)
        else:
            np.testing.assert_array_equal(actual, getattr(expected, name), name)


@given(batches(), filters)
def test_probabilities_match_the_definition(backend, logits, options):
    for row, actual in zip(
        logits, backend.get(probabilities(backend.put(logits), **options)), strict=True
    ):
        least, most = (definition(row, **options, slack=slack) for slack in (-1e-5, 1e-5))
        assert actual[least > 1e-30].all() and not actual[most == 0].any()
        expected = most * (actual > 0)
        np.testing.assert_allclose(actual, expected / expected.sum(), rtol=1e-4, atol=1e-30)


@settings(max_examples=3 * settings().max_examples)
@given(
    batches(),
    filters,
    seeds,
    seeds,
    st.sampled_from([(None, 0), ("raw", 0), ("raw", 5), ("filtered", 0), ("filtered", 128)]),
    st.sampled_from([None, None, 0.5, 0.002]),
    generators,
)
def test_kernels_match_numpy(device, logits, options, seed, step, logprobs, fraction, rng):
    mask = fraction and pack_mask(rng.random(logits.shape) < fraction)
    mode, top = logprobs
    assert_like_numpy(
        device, logits, mask, seed=seed, step=step, logprobs=mode, top_logprobs=top, **options
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_that_mixes_settings(device, shape):
    logits = make_rows(np.random.default_rng(0), 9, 20480, shape, "bfloat16")
    assert_like_numpy(
        device,
        logits,
        temperature=[0, 1, 1, 1, 1, 1.5, 1, 1, 1],
        top_k=[0, 0, 50, 500, 0, 0, 0, 9000, 128],
        top_p=[1, 1, 0.9, 0.9, 0.9, 0.99, 0.01, 0.2, 1],
        seed=1,
        logprobs="filtered",
        top_logprobs=20,
    )


@pytest.mark.parametrize(
    "options", [{"top_k": 150}, {"top_p": 0.5}, {"top_p": 0.501}, {"top_p": 0.03}], ids=str
)
@pytest.mark.parametrize("shape", ["equal", "ties"])
def test_draws_when_the_cutoff_falls_among_ties(device, shape, options):
    row = make_rows(np.random.default_rng(0), 1, 300, shape)
    assert_like_numpy(device, np.tile(row, (600, 1)), seed=2, **options)


CLOSE_LOGITS = {
    "two values": lambda x: x > 0,
    "signed zeros": lambda x: 0 * x,
    "subnormals": lambda x: np.round(x) * 2.0**-133,
    "neighbouring floats": lambda x: 1 + np.round(x) * 2.0**-23,
    "log-uniform": lambda x: np.sign(x) * 2 ** -(1e4 * abs(x) % 100),
    "far below the best": lambda x: 1e4 * (x > 3) + x,
}


@pytest.mark.parametrize("shape", CLOSE_LOGITS)
def test_cutoffs_among_more_close_logits_than_shared_memory_holds(device, shape):
    dtype = "float32" if shape in ("neighbouring floats", "far below the best") else "bfloat16"
    noise = np.random.default_rng(0).standard_normal((6, 12_000))
    assert_like_numpy(
        device,
        CLOSE_LOGITS[shape](noise).astype(np.float32).astype(dtype),
        top_k=[128, 1000, 1409, 9000, 9000, 0],
        top_p=[1, 0.9, 1, 0.9, 0.0501, 0.7001],
        seed=1,
        logprobs="filtered",
        top_logprobs=3,
    )


def test_the_largest_vocabulary(device):
    logits = make_rows(np.random.default_rng(0), 1, 2**21, "peaked", "bfloat16")
    logits[0, -1] = 14
    for options in ({"temperature": 0}, {"top_k": 50}, {"top_p": 0.9}):
        assert_like_numpy(device, logits, seed=0, logprobs="raw", top_logprobs=2, **options)


@given(batches(), filters, st.sampled_from(["raw", "filtered"]))
def test_logprobs_and_ranks_match_the_definition(backend, logits, options, mode):
    result = sample(backend.put(logits), seed=3, logprobs=mode, top_logprobs=4, **options)
    found = fields(backend, result)
    for i, (row, token) in enumerate(zip(logits, found["tokens"], strict=True)):
        assert definition(row, **options, slack=1e-5)[token] > 0
        p = definition(row, **options, slack=-1e-6) if mode == "filtered" else definition(row)
        order = np.lexsort((np.arange(len(row)), -row.astype(np.float32))).tolist()
        assert found["ranks"][i] == order.index(token) + 1
        top = [t for t in order[:4] if p[t] > 1e-30]
        assert found["top_tokens"][i, : len(top)].tolist() == top
        # A filter may keep one token more or fewer, which changes the kept probability mass.
        rtol = 1e-5 if mode == "raw" else 1e-3
        logprobs = [found["logprobs"][i], *found["top_logprobs"][i, : len(top)]]
        for logprob, probability in zip(logprobs, p[[token, *top]], strict=True):
            tolerance = rtol * max(1, -logprob)
            assert probability < 1e-30 or abs(logprob - np.log(probability)) <= tolerance


@given(batches(), filters, layouts, st.sampled_from(["raw", "filtered"]))
def test_a_draw_depends_on_its_row_alone(backend, logits, options, layout, mode):
    """The bits are the same alone or in a batch, strided, as float32, and without logprobs."""
    options = options | {"step": 5}
    strided = StridedArray(backend, logits, layout)
    seed = list(range(len(logits)))
    together = fields(backend, sample(strided.array, seed=seed, logprobs=mode, **options))
    strided.assert_unchanged()
    last = backend.put(logits[-1:].astype(np.float32))
    for name, alone in fields(
        backend, sample(last, seed=seed[-1], logprobs=mode, **options)
    ).items():
        assert_same_bits(alone, together[name][-1:])
    assert backend.get(sample(last, seed=seed[-1], **options).tokens) == together["tokens"][-1]


@pytest.mark.parametrize("options", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}])
def test_results_are_bitwise_equal_for_every_launch_shape(gpu, options):
    logits = gpu.put(make_rows(np.random.default_rng(0), 1, 128256, "peaked", "bfloat16"))
    results = [
        fields(gpu, sample(logits[[0] * rows], seed=[9] * rows, logprobs="raw", **options))
        for rows in (1, 20, 40, 140, 300, 1100)
    ]
    for name in results[0]:
        assert len({value.tobytes() for result in results for value in result[name]}) == 1


def draws(backend, row, count, **options):
    logits = backend.put(row[None])
    rows = logits.expand(count, -1) if hasattr(logits, "expand") else _broadcast(logits, count)
    return backend.get(sample(rows, seed=11, **options).tokens)


def assert_chi_square_fit(seen, expected):
    """A chi-square test at p = 1e-4, with the Wilson-Hilferty approximation of its quantile."""
    assert seen[expected == 0].sum() == 0
    seen, expected = seen[expected > 0], expected[expected > 0]
    spread = 2 / 9 / (len(seen) - 1)
    statistic = ((seen - expected) ** 2 / expected).sum()
    assert statistic < (len(seen) - 1) * (1 - spread + 3.72 * spread**0.5) ** 3


def _broadcast(row, count):
    shape = (count, row.shape[1])
    return np.broadcast_to(row, shape, **({"subok": True} if isinstance(row, np.ndarray) else {}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 40, "top_p": 0.95},
        {"top_p": 0.8},
        {"top_p": 0.15},
        {"top_k": 300},
        {"min_p": 0.01},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(backend, options):
    """A chi-square test over 20 groups of equal probability, which cover the whole tail."""
    if backend.name == "torch_cpu":
        pytest.skip("torch_cpu runs the same code as numpy")
    count = 1500 if backend.name in ("numpy", "emulator") else 400_000
    row = make_rows(np.random.default_rng(1), 1, 2500, "gaussian", "float16")[0]
    p = definition(row, temperature=0.8, **options)
    tokens = draws(backend, row, count, temperature=0.8, **options)
    assert p[tokens].all()
    for order in (np.argsort(-p), np.arange(len(p))):  # Group by rank, then by id.
        group = np.empty(len(p), int)
        group[order] = np.minimum((np.cumsum(p[order]) - p[order]) * 20, 19)
        expected = np.bincount(group, p, 20) * count
        seen = np.bincount(group[tokens], minlength=20)
        assert_chi_square_fit(seen, expected)


@pytest.mark.parametrize("options", [{}, {"top_k": 6}, {"top_p": 0.7}], ids=str)
def test_draws_follow_the_distribution_above_131072_ids(backend, options):
    """Tokens 131,072 ids apart are loaded by one lane, and must get independent random numbers."""
    if backend.name == "torch_cpu":
        pytest.skip("torch_cpu runs the same code as numpy")
    count = 160 if backend.name in ("numpy", "emulator") else 200_000
    ids = np.add.outer([0, 2**17, 2**18], [3, 300]).ravel()
    row = np.full(2**18 + 1000, -np.inf, np.float32)
    row[ids] = np.log([4, 3, 3, 2, 2, 2])
    seen = np.bincount(draws(backend, row, count, **options), minlength=len(row))
    assert_chi_square_fit(seen, definition(row, **options) * count)


def test_a_long_flat_tail_is_drawn_at_its_probability(backend):
    """Each token of the tail has probability 1e-4. Off the GPU, the tolerance is 7% of the sum."""
    if backend.name == "torch_cpu":
        pytest.skip("torch_cpu runs the same code as numpy")
    count = 1600 if backend.name in ("numpy", "emulator") else 400_000
    row = np.zeros(7001, np.float32)
    row[7] = 8
    fraction = 1 - definition(row)[7]
    seen = (draws(backend, row, count) != 7).mean()
    assert abs(seen - fraction) < 4 * np.sqrt(fraction * (1 - fraction) / count)


def test_many_ties_keep_the_lowest_ids(backend):
    row = np.zeros(200_000, np.float16)
    p = backend.get(probabilities(backend.put(row), top_k=50))
    np.testing.assert_allclose(p, (np.arange(len(row)) < 50) / 50)
    count = 3 if backend.name in ("numpy", "torch_cpu", "emulator") else 2000
    tokens = draws(backend, row, count, top_k=50)
    assert tokens.max() < 50 and len(set(tokens)) >= min(count - 1, 50)


def test_numpy_and_the_gpu_agree_on_nearly_all_draws(gpu):
    if gpu.name != "cupy":
        pytest.skip("torch_cuda runs the same kernel as cupy")
    rng = np.random.default_rng(2)
    logits = 2 * make_rows(rng, 20_000, 1500, "gaussian")
    options = {"top_k": rng.choice([0, 0, 50], 20_000), "top_p": rng.choice([1, 0.9], 20_000)}
    tokens = gpu.get(sample(gpu.put(logits), seed=0, **options).tokens)
    assert (tokens != sample(logits, seed=0, **options).tokens).sum() <= 2


def test_philox_gives_its_published_vectors():
    assert philox([0, 0, 0, 0], 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([2**32 - 1] * 4, 2**64 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def test_extreme_noise_is_finite_and_never_selects_a_negligible_token(backend):
    least, most = exponential([0, 2**32 - 1])
    assert 0 < least < most < np.inf and np.exp(-50) / least < 1 / most
    row = np.array([0, -np.inf, -50], np.float32)
    for top_k in (0, 2):
        assert not draws(backend, row, 100, top_k=top_k).any()


def test_bad_rows_do_not_affect_other_rows(backend):
    logits = np.array([[np.nan] * 4, [0, 99, 0, 0], [-np.inf] * 4, [5, -np.nan, 0, 0]], np.float32)
    for options in ({"top_p": 0.9}, {"top_k": 2}, {"temperature": 0}):
        result = sample(
            backend.put(logits), logprobs="raw", top_logprobs=1, invalid_token=7, **options
        )
        found = {name: array.tolist() for name, array in fields(backend, result).items()}
        assert found["status"] == [Status.NAN_LOGITS, 0, Status.NO_CANDIDATE, Status.NAN_LOGITS]
        assert found["tokens"] == [7, 1, 7, 7] and found["ranks"] == [0, 1, 0, 0]
        assert found["logprobs"] == [-np.inf, 0, -np.inf, -np.inf]
        assert found["top_tokens"] == [[-1], [1], [-1], [-1]]
        sums = backend.get(probabilities(backend.put(logits), **options)).sum(axis=1)
        assert sums.tolist() == [0, 1, 0, 0]
    with pytest.raises(
        ValueError, match=r"NAN_LOGITS in rows \[0, 3\]; NO_CANDIDATE in rows \[2\]"
    ):
        result.raise_for_status()
