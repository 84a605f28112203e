import dataclasses
import inspect
import pickle

import numpy as np
import pytest

from cupydecode import BeamParams, Decoder, SamplingParams

both = pytest.mark.parametrize("kind", [SamplingParams, BeamParams])


@both
def test_frozen_and_keyword_only(kind):
    with pytest.raises(TypeError):
        kind(5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        kind().min_new_tokens = 1


@both
def test_containers_are_copied(kind):
    words, bias = [[1, 2], np.array([3], np.uint8)], {np.int32(4): np.float32(0.5)}
    params = kind(bad_words=words, logit_bias=bias, end_ids=[2, 7, 2])
    words[0].append(9)
    bias[5] = 1.0
    assert params == kind(bad_words=((1, 2), (3,)), logit_bias={4: 0.5}, end_ids=(2, 7))
    assert type(params.bad_words[1][0]) is int and type(params.logit_bias[4]) is float


@both
def test_behaves_as_a_value(kind):
    params = kind(logit_bias={1: -np.inf}, end_ids=3)
    assert pickle.loads(pickle.dumps(params)) == params
    assert len({params, dataclasses.replace(params), kind()}) == 2
    assert repr(kind(end_ids=3)) == f"{kind.__name__}(end_ids=(3,))"


def test_ids_may_be_arrays(backend):
    params = SamplingParams(
        end_ids=backend.put([[2], [5]], np.int32),
        bad_words=backend.put([[1, 2], [3, 4]]),
        stop_sequences=[backend.put([6, 7], np.int16), [8]],
    )
    assert params.end_ids == (2, 5)
    assert params.bad_words == ((1, 2), (3, 4))
    assert params.stop_sequences == ((6, 7), (8,))


@pytest.mark.parametrize("end_id", [0, np.int64(0), np.array(0), {0}, range(1)])
def test_a_lone_end_id(end_id):
    assert BeamParams(end_ids=end_id).end_ids == (0,)


@both
def test_none_is_any_fields_default(kind):
    assert kind(**dict.fromkeys(vars(kind()))) == kind()


def test_values_as_clients_send_them(backend):
    sent = SamplingParams(
        temperature=backend.put(0.5),
        top_k=-1.0,
        max_new_tokens=5.0,
        seed=np.array(3),
        logit_bias={"1": -100},
        forced_tokens={"0": 2.0},
        stop_strings="\n",
        logprobs=True,
    )
    assert sent == SamplingParams(
        temperature=0.5,
        top_k=-1,
        max_new_tokens=5,
        seed=3,
        logit_bias={1: -100.0},
        forced_tokens={0: 2},
        stop_strings=["\n"],
        logprobs="raw",
    )
    assert type(sent.top_k) is type(sent.max_new_tokens) is type(sent.forced_tokens[0]) is int
    assert SamplingParams(logprobs=False) == SamplingParams()


def test_extremes_are_accepted():
    for top_k in (-1, 0, 2**31, 10**30, np.uint64(2**63)):
        assert SamplingParams(top_k=top_k).top_k == top_k
    for seed in (-(2**63), 2**64 - 1):
        assert SamplingParams(seed=seed).seed == seed
    assert SamplingParams(logit_bias={1: -1e300}).logit_bias == {1: -np.inf}
    assert BeamParams(early_stopping=np.True_).early_stopping is True


BAD_FOR_BOTH = [
    ("max_new_tokens", 0, ValueError),
    ("max_new_tokens", 2.5, TypeError),
    ("min_new_tokens", -1, ValueError),
    ("end_ids", [-1], ValueError),
    ("end_ids", [1.5], TypeError),
    ("end_ids", "</s>", TypeError),
    ("end_ids", [2**40], ValueError),
    ("logit_bias", {1: np.nan}, ValueError),
    ("logit_bias", {1: np.inf}, ValueError),
    ("logit_bias", {1: 1e39}, ValueError),
    ("logit_bias", {"one": 1.0}, TypeError),
    ("logit_bias", {"1": 1.0, 1: 2.0}, ValueError),
    ("logit_bias", [(1, 1.0)], TypeError),
    ("repetition_penalty", 0, ValueError),
    ("repetition_penalty", np.inf, ValueError),
    ("no_repeat_ngram_size", -1, ValueError),
    ("bad_words", [1, 2], TypeError),
    ("bad_words", ["darn"], TypeError),
    ("bad_words", [[1], []], ValueError),
    ("allowed_ids", [-1], ValueError),
    ("allowed_ids", np.array([True, False]), TypeError),
    ("allowed_ids", [False, False, True], TypeError),
    ("forced_tokens", [5], TypeError),
    ("forced_tokens", {-1: 5}, ValueError),
    ("forced_tokens", {0: -5}, ValueError),
]
BAD_FOR_SAMPLING = [
    ("temperature", -0.1, ValueError),
    ("temperature", np.inf, ValueError),
    ("temperature", "1", TypeError),
    ("top_k", 2.5, TypeError),
    ("top_p", 1.1, ValueError),
    ("top_p", np.nan, ValueError),
    ("min_p", -0.1, ValueError),
    ("seed", 2**64, ValueError),
    ("seed", -(2**63) - 1, ValueError),
    ("frequency_penalty", np.nan, ValueError),
    ("presence_penalty", -np.inf, ValueError),
    ("stop_sequences", [13], TypeError),
    ("stop_sequences", [[]], ValueError),
    ("logprobs", 5, ValueError),
    ("stop_strings", [""], ValueError),
    ("stop_strings", [b"x"], TypeError),
    ("stop_strings", "\ud800", ValueError),
    ("stop_strings", ["é" * 512, "x"], ValueError),
    ("thinking_budget", -1, ValueError),
    ("thinking_budget", 5, ValueError),  # without what opens and closes a block
]
BAD_FOR_BEAMS = [
    ("length_penalty", np.nan, ValueError),
    ("early_stopping", "always", ValueError),
    ("normalize", True, ValueError),
]


@pytest.mark.parametrize(
    ("kind", "name", "value", "error"),
    [(SamplingParams, *case) for case in BAD_FOR_BOTH + BAD_FOR_SAMPLING]
    + [(BeamParams, *case) for case in BAD_FOR_BOTH + BAD_FOR_BEAMS],
)
def test_a_bad_value_names_its_field(kind, name, value, error):
    with pytest.raises(error, match=name):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("name", "limit", "make"),
    [
        ("end_ids", 64, range),
        ("logit_bias", 1024, lambda n: dict.fromkeys(range(n), 1.0)),
        ("bad_words", 1024, lambda n: [[1], range(n)]),
        ("thinking_start", 64, range),
        ("stop_sequences", 1024, lambda n: [[1], range(n - 1)]),
    ],
)
def test_limits(name, limit, make):
    SamplingParams(**{name: make(limit)})
    with pytest.raises(ValueError, match=f"{name} may hold {limit} ids"):
        SamplingParams(**{name: make(limit + 1)})


@pytest.mark.parametrize("kind", [SamplingParams, BeamParams])
@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("max_tokens", "max_new_tokens"),
        ("min_tokens", "min_new_tokens"),
        ("stop", "stop_strings"),
        ("eos_token_id", "end_ids"),
        ("stop_token_ids", "end_ids"),
        ("do_sample", "temperature=0"),
        ("num_beams", "beam_width"),
    ],
)
def test_another_librarys_name_is_answered_with_ours(kind, name, ours):
    with pytest.raises(TypeError, match=f"{kind.__name__} has no parameter {name}: .*{ours}"):
        kind(**{name: 5})


def test_the_constructor_still_shows_its_parameters():
    assert inspect.signature(SamplingParams).parameters["top_p"].default == 1


@pytest.mark.parametrize("text", ["Hello", b"Hello", ["Hello"], np.array(["Hello"])], ids=repr)
def test_text_as_a_prompt_is_answered_with_a_tokenizer(text):
    decoder = Decoder(1, vocab_size=4, max_length=9, like=np.empty(0))
    with pytest.raises(TypeError, match="not text; a tokenizer"):
        decoder.start(0, text)
    with pytest.raises(TypeError, match="not text; a tokenizer"):
        decoder.start_many([0], [text])


@pytest.mark.parametrize("name", ["stop_sequences", "bad_words", "end_ids", "allowed_ids"])
@pytest.mark.parametrize("text", ["end", ["end"]], ids=repr)
def test_text_in_place_of_ids_is_answered_with_a_tokenizer(name, text):
    with pytest.raises(TypeError, match=f"{name} .*not text; a tokenizer"):
        SamplingParams(**{name: text})
