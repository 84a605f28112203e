"""`sample`, `probabilities` and `score` read their values as `SamplingParams` does."""

import inspect

import numpy as np
import pytest

from cupydecode import Decoder, SamplingParams, Status, probabilities, sample, score
from cupydecode.reference.filters import Filters

from ..support.logits import make_rows

LOGITS = make_rows(np.random.default_rng(0), 3, 50, "gaussian")
VALUES = [
    None,
    0,
    1,
    True,
    5.0,
    0.5,
    -1,
    10**30,
    2**64 + 5,
    np.float32(3),
    np.array(1),
    np.array(5.0),
    np.True_,
    np.nan,
    "1",
]


@pytest.mark.parametrize("call", [sample, probabilities])
def test_every_filter_is_an_argument_with_the_default_of_the_table(call):
    arguments = inspect.signature(call).parameters
    defaults = Filters(*[arguments[name].default for name in Filters._fields])
    assert defaults == Filters.of(SamplingParams()) == Filters()


@pytest.mark.parametrize("name", [*Filters._fields, "seed", "logprobs"])
def test_sample_takes_and_refuses_what_sampling_params_does(backend, name):
    logits = backend.put(LOGITS)
    for value in [*VALUES, *["raw", "filtered", False] * (name == "logprobs")]:
        if name == "seed" and value is None:
            continue
        try:
            params = SamplingParams(**{"seed": 3, name: value})
        except (TypeError, ValueError) as error:
            with pytest.raises(type(error), match=name):
                sample(logits, **{name: value})
            continue
        decoder = Decoder(1, vocab_size=50, max_length=4, like=LOGITS)
        decoder.start(0, [], params)
        forms = [value] if name == "logprobs" else [value, [value] * 3]
        for given in forms:
            result = sample(logits, **{"seed": 3, name: given})
            decoder.start(0, [], params)
            assert backend.get(result.tokens)[0] == decoder.step(LOGITS[:1])[0], given
            assert (result.logprobs is None) == (params.logprobs is None)


def test_a_list_may_mix_none_and_whole_floats(backend):
    given = probabilities(backend.put(LOGITS), top_k=[None, 5.0, 2], top_p=[0.5, None, 1])
    expected = probabilities(LOGITS, top_k=[0, 5, 2], top_p=[0.5, 1, 1])
    np.testing.assert_allclose(backend.get(given), expected, atol=1e-6)


def test_none_is_the_default_temperature_of_score(backend):
    found = score(backend.put(LOGITS), [1, 2, 3], temperature=None).logprobs
    np.testing.assert_allclose(backend.get(found), score(LOGITS, [1, 2, 3]).logprobs, atol=1e-5)


@pytest.mark.parametrize("form", ["number", "list", "array"])
def test_scoring_a_greedy_row_says_to_pass_1(backend, form):
    given = {"number": 0, "list": [0.7, 0, 1], "array": backend.put([0.7, 0, 1])}[form]
    with pytest.raises(ValueError, match="pass 1 for a row whose token was drawn greedily"):
        result = score(backend.put(LOGITS), [1, 2, 3], temperature=given)
        assert backend.get(result.status).tolist() == [0, Status.BAD_PARAMETER, 0]
        result.raise_for_status()


@pytest.mark.parametrize("call", [sample, probabilities, score])
def test_a_mask_without_axes_is_refused(backend, call):
    with pytest.raises(ValueError, match=r"bitmask has shape \[\]"):
        call(backend.put(LOGITS), bitmask=backend.put(5, "int32"))


def test_a_reversed_axis_when_the_rows_need_several_launches(emulator):
    values = np.random.default_rng(0).normal(size=(2, 2, 2, 2, 8)).astype(np.float32)
    flags = values > -1
    ours = [emulator.put(each).transpose(3, 2, 1, 0, 4)[::-1] for each in (values, flags)]
    logits, mask = (each.transpose(3, 2, 1, 0, 4)[::-1] for each in (values, flags))
    found = probabilities(ours[0], bitmask=ours[1])
    np.testing.assert_allclose(emulator.get(found), probabilities(logits, bitmask=mask), atol=1e-6)
