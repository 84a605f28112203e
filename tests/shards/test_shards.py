"""What each rank computes before and after the all-gather, with every shard in one process."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cupydecode as cd
from cupydecode import Status
from cupydecode._arguments.results import result_arrays
from cupydecode._arguments.rows import Rows
from cupydecode._runtime import view
from cupydecode._sample.results import Outputs
from cupydecode._score.gradient import gradient
from cupydecode._score.results import result_shapes
from cupydecode._score.rows import ScoredRows
from cupydecode._shards.draw import draw_from_lists, list_best_tokens
from cupydecode._shards.row_buffer import RowBuffer
from cupydecode._shards.score import count_ahead, merge, summarise
from cupydecode.reference.filters import Filters

from ..support.layouts import generators
from ..support.logits import batches, filters, pack_mask
from ..support.scoring import (
    assert_gradient,
    assert_matches,
    definition,
    expected_gradient,
    put_arrays,
    score_cases,
)

SIZES = [1, 2, 7, 100, 1025, 5000, 40001]
shard_counts = st.sampled_from([1, 2, 3, 8, 13])  # 13 shards' top-128 lists take two merge passes.
fewer_examples = settings(max_examples=settings().max_examples // 2)


def split(backend, logits, count):
    """Splits `logits` into shards of equal width. The padding is NaN, which must not be read."""
    padded = np.pad(logits, [(0, 0), (0, -logits.shape[1] % count)], constant_values=np.nan)
    return [view(backend.put(each), "logits") for each in np.split(padded, count, axis=1)]


def gather(backend, buffers):
    data = backend.put(np.stack([backend.get(each.data) for each in buffers]))
    return RowBuffer(data, buffers[0].dtype)


def sample(backend, shards, size, seed=0, step=0, bitmask=None, **given):
    given = Filters()._asdict() | given | {"seed": seed, "step": step}
    count = len(shards)
    parts = [
        Rows(each, dict(given), bitmask, min(size, count * each.shape[-1]), i, count)
        for i, each in enumerate(shards)
    ]
    arrays = result_arrays(cd.Sample, parts[0], Outputs(None, 0, -1).shapes(parts[0].shape))
    gathered = gather(backend, [list_best_tokens(rows, False) for rows in parts])
    draw_from_lists(parts[0], gathered, arrays, -1)
    return [backend.get(arrays[name]).tolist() for name in ("tokens", "status")]


def score(backend, shards, tokens, options, top):
    """Returns each shard's `Rows`, the merged Score, and the softmax saved for the gradient."""
    given = backend.put(tokens), *map(put_arrays(backend, options).get, ["temperature", "bitmask"])
    size, count = options["vocab_size"], len(shards)
    parts = [ScoredRows(each, *given, size, i, count) for i, each in enumerate(shards)]
    arrays = result_arrays(
        cd.Score, parts[0], result_shapes(parts[0].shape, tokens.shape, True, True, top)
    )
    softmax = backend.place.new_array((len(tokens), 3), "float32", "softmax")
    gathered = gather(backend, [summarise(rows, arrays) for rows in parts])
    picked = merge(parts[-1], gathered, arrays | {"softmax": softmax})
    result = cd.Score(**arrays)
    for rows in parts:
        result.ranks += count_ahead(rows, picked)
    return parts, result, softmax


@fewer_examples
@given(batches(SIZES), shard_counts, filters, st.sampled_from([1, 2, 50, 128]), generators)
def test_draws_what_sample_draws(backend, logits, count, options, top_k, rng):
    rows, size = logits.shape
    options |= {"top_k": max(min(top_k, size - 1), 1), "seed": 2**64 - 3, "step": 5}
    if rng.random() < 0.5:
        options["temperature"] = rng.choice([0, 0.5, 3], rows)
        options["seed"] = rng.integers(0, 2**63, rows)
    if rng.random() < 0.5:
        flags = rng.random(logits.shape) < rng.choice([0.002, 0.5])
        options["bitmask"] = pack_mask(flags) if rng.random() < 0.5 else flags
    options = put_arrays(backend, options)
    expected = cd.sample(backend.put(logits), **options)
    got = sample(backend, split(backend, logits, count), size, **options)
    assert got == [backend.get(each).tolist() for each in (expected.tokens, expected.status)]


@fewer_examples
@given(score_cases(SIZES), shard_counts, st.sampled_from([0, 3, 128]), generators)
def test_scores_and_gradients_equal_the_definition(backend, case, count, top, rng):
    logits, tokens, options, _ = case
    options = {"vocab_size": logits.shape[1]} | options
    parts, result, softmax = score(backend, split(backend, logits, count), tokens, options, top)
    assert_matches(backend, result, definition(*case, top))

    pytest.importorskip("torch")
    if not (logits == np.inf).any():  # torch gives NaN for +inf.
        weights = [rng.standard_normal(shape, np.float32) for shape in (tokens.shape, len(logits))]
        views = [view(backend.put(each), "weights") for each in weights]
        got = np.hstack([backend.get(gradient(rows, softmax, *views)) for rows in parts])
        assert_gradient(got[:, : logits.shape[1]], *expected_gradient(*case, *weights))


def test_a_row_has_one_status_whichever_shard_is_bad(backend):
    inf, nan = np.inf, np.nan
    logits = np.float32([[0, 1, 2, nan], [-inf, -inf, nan, 0], [-inf] * 4, [-inf, -inf, 0, -inf]])
    shards = split(backend, logits, 2)
    status = [Status.NAN_LOGITS, Status.NAN_LOGITS, Status.NO_CANDIDATE, Status.OK]
    assert sample(backend, shards, 4, top_k=2) == [[-1, -1, -1, 2], status]
    options = {"temperature": 1.0, "vocab_size": 4}
    result = score(backend, shards, np.array([0, 0, 0, 1]), options, 1)[1]
    assert backend.get(result.status).tolist() == status
    assert backend.get(result.ranks).tolist() == [0, 0, 0, 2]
    np.testing.assert_array_equal(backend.get(result.logprobs), [nan, nan, nan, -inf])


def test_shards_of_unequal_width_are_a_bad_parameter(backend):
    shards = [view(backend.put(np.zeros((1, width))), "logits") for width in (4, 3)]
    assert sample(backend, shards, 7, top_k=2) == [[-1], [Status.BAD_PARAMETER]]


def test_bad_values_on_the_device_fail_only_their_rows(device):
    shards, bad = split(device, np.eye(3, 4, dtype=np.float32), 2), Status.BAD_PARAMETER
    options = {"top_p": device.put([1.0, 2, 1]), "step": device.put([0, 0, -1]), "top_k": 1}
    assert sample(device, shards, 4, **options) == [[0, -1, -1], [0, bad, bad]]
    options = {"temperature": np.array([1.0, 1, 0]), "vocab_size": 4}
    result = score(device, shards, np.array([0, 4, 0]), options, 0)[1]
    assert device.get(result.status).tolist() == [0, bad, bad]
