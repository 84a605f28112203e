"""`score` against its definition in float64, and against what `sample` reports."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cupydecode as cd
from cupydecode import Score, Status

from ..support.graphs import capture
from ..support.layouts import INTEGERS, StridedArray, assert_same_bits, layouts
from ..support.logits import batches, make_rows, pack_mask
from ..support.scoring import assert_matches, definition, put_arrays, score_cases

EVERYTHING = {"ranks": True, "entropy": True, "top_logprobs": 2}
INF, NAN = np.inf, np.nan


def fields(backend, result):
    return {name: backend.get(array) for name, array in vars(result).items() if array is not None}


@given(score_cases(), layouts, st.booleans(), st.booleans(), st.sampled_from([0, 0, 1, 5, 128]))
def test_equals_the_definition(backend, case, layout, ranks, entropy, top):
    logits, tokens, options, _ = case
    strided = StridedArray(backend, logits, layout)
    asked = {"ranks": ranks, "entropy": entropy, "top_logprobs": top}
    ids = StridedArray(backend, tokens, layout).array
    result = cd.score(strided.array, ids, **put_arrays(backend, options), **asked)
    assert_matches(backend, result, definition(*case, top))
    assert [result.ranks is not None, result.entropy is not None] == [ranks, entropy]
    assert (result.top_tokens is not None) == (result.top_logprobs is not None) == bool(top)
    strided.assert_unchanged()


@given(batches(), st.booleans())
def test_is_bitwise_equal_to_what_sample_reports(backend, logits, entropy):
    logits = backend.put(logits)
    drawn = cd.sample(logits, temperature=2, seed=0, logprobs="raw", top_logprobs=3)
    scored = fields(
        backend, cd.score(logits, drawn.tokens, ranks=True, entropy=entropy, top_logprobs=3)
    )
    for name in ("logprobs", "ranks", "top_tokens", "top_logprobs"):
        assert_same_bits(scored[name], backend.get(getattr(drawn, name)))


def test_is_bitwise_equal_to_what_a_decoder_records(backend):
    logits = make_rows(np.random.default_rng(0), 4, 5000, "peaked")
    decoder = cd.Decoder(1, vocab_size=5000, max_length=5, like=backend.like)
    params = cd.SamplingParams(top_p=0.9, repetition_penalty=1.3, logprobs="raw", seed=0)
    decoder.start(0, [1], params)
    for row in logits:
        decoder.step(backend.put(row[None]))
    done = decoder.result(0)
    assert (
        backend.get(cd.score(backend.put(logits), done.tokens).logprobs).tolist() == done.logprobs
    )


@pytest.mark.parametrize("size", [3000, 50257])
def test_a_row_does_not_depend_on_its_batch(device, size):
    row = make_rows(np.random.default_rng(size), 1, size, "peaked", "bfloat16")
    results = [
        fields(device, cd.score(device.put(row.repeat(n, 0)), [7] * n, **EVERYTHING))
        for n in (1, 3, 9, 40 if device.name == "emulator" else 700)
    ]
    for result in results[1:]:
        for name, values in result.items():
            assert_same_bits(values, results[0][name].repeat(len(values), 0))


@pytest.mark.parametrize(
    ("logits", "entropy"),
    [
        ([0, -INF], 0),
        ([0, 0, -INF], np.log(2)),
        ([-INF] * 1024 + [1, 1, 1], np.log(3)),
        ([INF, 5, INF], np.log(2)),
        ([3e38, -3e38], 0),
        ([0] + [-INF] * 131071 + [0], np.log(2)),  # One lane loads both zeros.
    ],
)
def test_entropy_with_infinite_logits(backend, logits, entropy):
    result = cd.score(backend.put(logits, "float32"), entropy=True)
    assert backend.get(result.entropy) == pytest.approx(entropy, abs=1e-6)
    assert result.logprobs is None


def test_temperature_without_truncation(backend):
    result = cd.score(backend.put(np.log([0.5, 0.3, 0.2])), 0, temperature=0.5)
    assert backend.get(result.logprobs) == pytest.approx(-0.4187, abs=1e-4)


def test_ranks_distinguish_subnormals_but_not_signed_zeros(backend):
    logits = backend.put([[-0.0, 1e-42, 0.0, -1e-42, 2e-42, -INF, -INF]] * 7, "float32")
    expected = [3, 2, 4, 5, 1, 6, 6]
    assert backend.get(cd.score(logits, list(range(7)), ranks=True).ranks).tolist() == expected
    assert backend.get(cd.score(logits[0], list(range(7)), ranks=True).ranks).tolist() == expected


@pytest.mark.parametrize("size", [3, 40000])
def test_bad_rows_and_padding(backend, size):
    logits = np.zeros((5, size), np.float32)
    logits[[0, 3, 4], -1], logits[1] = NAN, -INF
    allowed = np.ones(logits.shape, bool)
    allowed[2], allowed[4, 2:] = False, False  # Row 4's mask hides its NaN.
    tokens, mask = [[0, -1], [0, 1], [0, 1], [-100, -100], [0, 2]], backend.put(pack_mask(allowed))
    result = cd.score(backend.put(logits), tokens, bitmask=mask, **EVERYTHING)
    half = -np.log(2)
    expected = {
        "logprobs": [[NAN, 0], [NAN, NAN], [NAN, NAN], [0, 0], [half, -INF]],
        "status": [Status.NAN_LOGITS, Status.NO_CANDIDATE, Status.NO_CANDIDATE, 0, 0],
        "ranks": [[0, 0]] * 4 + [[1, 3]],
        "entropy": [NAN, NAN, NAN, 0, -half],
        "top_tokens": [[-1, -1]] * 4 + [[0, 1]],
        "top_logprobs": [[NAN, NAN]] * 3 + [[-INF, -INF], [half, half]],
    }
    for name, values in fields(backend, result).items():
        np.testing.assert_allclose(values, expected[name], 1e-6, err_msg=name)
    with pytest.raises(ValueError, match=r"NAN_LOGITS in rows \[0\]; NO_CANDIDATE in rows \[1, 2"):
        result.raise_for_status()


@pytest.mark.parametrize("size", [4, 40000])
def test_bad_values_on_the_device_fail_only_their_rows(device, size):
    logits = device.put(np.zeros((9, size), np.float32))
    tokens = device.put([3, 4, 2**40, 2**63 + 1, 0, 0, 0, 0, 0], np.uint64)
    temperature = device.put([1, 1, 1, 1, 0, -1, NAN, INF, 1e-42], np.float32)
    got = fields(
        device, cd.score(logits, tokens, temperature=temperature, vocab_size=4, ranks=True)
    )
    assert got["status"].tolist() == [0] + [Status.BAD_PARAMETER] * 8
    assert got["ranks"].tolist() == [4] + [0] * 8
    np.testing.assert_allclose(got["logprobs"], [np.log(0.25)] + [NAN] * 8, 1e-6)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ids_of_any_width(backend, dtype):
    logits = backend.put(np.log([[0.1, 0.9], [0.3, 0.7]]))
    result = cd.score(logits, backend.put([1, 0], dtype))
    assert backend.get(result.logprobs) == pytest.approx(np.log([0.9, 0.3]))


def test_leading_axes_shifted_labels_and_no_rows(backend):
    rng = np.random.default_rng(0)
    logits, ids = rng.normal(size=(2, 3, 4, 5, 9)), rng.integers(0, 9, (2, 3, 4, 5))
    cut, temperature = np.s_[:, 1:, 1:, :-1], [0.5, 2]
    result = cd.score(backend.put(logits)[cut], backend.put(ids)[cut], temperature=temperature)
    scaled = logits / np.reshape(temperature, (2, 1, 1, 1, 1))
    expected = np.take_along_axis(scaled, ids[..., None], -1)[..., 0] - np.log(
        np.exp(scaled).sum(-1)
    )
    np.testing.assert_allclose(backend.get(result.logprobs), expected[cut], atol=1e-5)

    empty = cd.score(backend.put(logits)[:0], backend.put(ids)[:0], **EVERYTHING)
    assert backend.get(empty.top_tokens).shape == (0, 3, 4, 5, 2)
    no_ids = cd.score(backend.put(np.zeros((1, 2))), backend.put([[]], int), **EVERYTHING)
    assert backend.get(no_ids.entropy) == pytest.approx([np.log(2)])


def test_out(backend):
    logprobs = StridedArray(backend, np.zeros((2, 1), np.float32), "spaced")
    out = Score(logprobs.array, entropy=backend.put([9, 9], np.float32))
    logits = backend.put([[0, -INF], [0, -INF]], np.float32)
    assert cd.score(logits, [0, 1], entropy=True, out=out) is out
    logprobs.assert_holds([[0], [-INF]])
    assert backend.get(out.entropy).tolist() == [0, 0] and out.status is None
    with pytest.raises(ValueError, match=r"out\.logprobs shares memory with logits"):
        cd.score(logits, [0, 1], out=Score(logits[:, 0]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"tokens": [0, 4]}, ValueError, "the id 4, but the vocabulary has 4"),
        ({"tokens": [0, 3], "vocab_size": 3}, ValueError, "the id 3"),
        ({"tokens": [0, 1, 2]}, ValueError, r"shape \[2\].* or \[2, n\]"),
        ({"tokens": [0.0, 1.0]}, TypeError, "tokens must hold integers"),
        ({"tokens": None, "ranks": True}, ValueError, "needs tokens"),
        ({"temperature": 0}, ValueError, "temperature must be above 0"),
        ({"temperature": [1, 0]}, ValueError, "temperature must be above 0"),
        ({"temperature": NAN}, ValueError, "temperature must be from"),
        ({"temperature": "hot"}, TypeError, "temperature must be a number"),
        ({"temperature": [1, 1, 1]}, ValueError, "temperature has shape"),
        ({"vocab_size": 5}, ValueError, "vocab_size must be from 1 to 4"),
        ({"top_logprobs": 129}, ValueError, "top_logprobs must be from 0 to 128"),
        ({"entropy": "no"}, TypeError, "True or False"),
        ({"out": []}, TypeError, "out must be a Score"),
        ({"out": Score()}, ValueError, r"out\.logprobs is None"),
    ],
)
def test_bad_arguments(backend, arguments, error, message):
    with pytest.raises(error, match=message):
        cd.score(backend.put(np.zeros((2, 4))), **{"tokens": [0, 1]} | arguments)


def test_replays_from_a_graph(gpu):
    logits, tokens = gpu.put(np.zeros((2, 4), np.float32)), gpu.put([0, 1])
    cd.score(logits, tokens, **EVERYTHING)
    result, replay = capture(gpu, lambda: cd.score(logits, tokens, **EVERYTHING))
    logits[:, 1] = -INF
    replay()
    assert gpu.get(result.logprobs).tolist() == pytest.approx([-np.log(3), -INF])
