"""Values at the ends of float32, where a GPU flushes subnormals and differences overflow."""

import numpy as np
import pytest

from cupydecode import Decoder, SamplingParams, Status, probabilities, sample

from ..support.logits import definition

LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize("top_k", [0, 2, 200])
@pytest.mark.parametrize("best", [-1e-40, 1e-40, -1e-45, 0, -LARGEST, LARGEST, np.inf])
def test_no_filter_drops_the_best_token(backend, best, top_k):
    row = np.full((1, 300), -np.inf, np.float32)
    row[0, :3] = (-5, best, -7) if best > -5 else (-np.inf, best, -np.inf)
    logits, filters = backend.put(row), {"min_p": 1, "top_k": top_k}
    result = sample(logits, logprobs="filtered", **filters)
    found = [backend.get(array).item() for array in (result.tokens, result.status, result.logprobs)]
    assert found == [1, Status.OK, 0]
    assert backend.get(probabilities(logits, **filters))[0, 1] == 1

    decoder = Decoder(1, vocab_size=300, max_length=4, like=logits)
    decoder.start(0, [0], SamplingParams(repetition_penalty=1.2, **filters))
    assert backend.get(decoder.step(logits)).tolist() == [1]


@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.999}, {"min_p": 0.001}], ids=str)
@pytest.mark.parametrize(
    ("row", "temperature"),
    [
        ([2e38, -2e38, -np.inf], 1e38),
        ([np.inf, 3e38, np.inf], 1e38),
        ([LARGEST, np.inf, LARGEST], 1),
        ([1e-38, -1e-38, 5e-39], 2e-38),
    ],
)
def test_extreme_scales(backend, row, temperature, filters):
    options = {"temperature": temperature, **filters}
    logits, expected = backend.put(row, np.float32), definition(row, **options)
    np.testing.assert_allclose(backend.get(probabilities(logits, **options)), expected, rtol=1e-5)
    result = sample(logits, seed=0, logprobs="filtered", **options)
    probability = expected[backend.get(result.tokens)]
    np.testing.assert_allclose(np.exp(backend.get(result.logprobs)), probability, rtol=1e-5)


def test_temperatures_above_1e38_are_clamped(backend):
    row = [2e38, -2e38]
    for temperature in (1e300, backend.put([3e38], np.float32)):
        actual = backend.get(probabilities(backend.put([row], np.float32), temperature=temperature))
        np.testing.assert_allclose(actual[0], definition(row, 1e38), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
def test_a_negative_subnormal_is_a_bad_parameter(device, name, dtype):
    values = device.put([-1e-39, 1e-39], dtype)
    result = sample(device.put(np.zeros((2, 3), np.float32)), **{name: values})
    assert device.get(result.status).tolist() == [Status.BAD_PARAMETER, Status.OK]
