"""`hf.decode` against plain generate."""

import pytest

import cupydecode

from .models import (
    TEST_MODEL,
    VOCAB,
    pretrained,
    same_as_generate,
    tiny,
    tiny_batch,
    torch,
    transformers,
)

ENDS = [2, 6, 12, 14, 17, 20, 25, 33]  # so many that rows end early, at different steps
OPTIONS = {
    "plain": {},
    "ends": {"eos_token_id": ENDS},
    "no_end": {"eos_token_id": None, "pad_token_id": None},
    "end_outside_vocabulary": {"eos_token_id": [500, 6], "pad_token_id": 1},
    "one_token": {"max_new_tokens": 1},
    "lengths": {"eos_token_id": ENDS, "max_new_tokens": None, "max_length": 12, "min_length": 8},
    "min_new_tokens": {"eos_token_id": ENDS, "min_new_tokens": 4},
    "repeats": {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    "suppressed": {"suppress_tokens": [*range(20, 32), 500], "begin_suppress_tokens": range(4, 18)},
    "biased": {"sequence_bias": [[[4], 1.5], [[8], -2.0]], "repetition_penalty": 1.3},
    "forced_end": {"forced_eos_token_id": 2, "min_new_tokens": 8},
    "forced_but_banned": {
        "forced_eos_token_id": 5,
        "no_repeat_ngram_size": 1,
        "bad_words_ids": [[5]],
    },
    "no_cache": {"use_cache": False},
}
kinds = pytest.mark.parametrize("kind", ["gpt2", "t5", "bart"])
widths = pytest.mark.parametrize("num_beams", [1, 3])


def generate(model, **options):
    return model.generate(**tiny_batch(model), **options, custom_generate=cupydecode.hf.decode)


@kinds
@widths
@pytest.mark.parametrize("name", OPTIONS)
def test_options(torch_device, kind, num_beams, name):
    model = tiny(kind, torch_device)
    options = {"max_new_tokens": 8, "num_beams": num_beams} | OPTIONS[name]
    same_as_generate(model, **tiny_batch(model), **options)


@kinds
@widths
def test_bad_words(torch_device, kind, num_beams):
    model = tiny(kind, torch_device)
    options = tiny_batch(model) | {"max_new_tokens": 8, "num_beams": num_beams}
    free = model.generate(**options)
    words = [free[0, -4:-2].tolist(), free[1, -3:-2].tolist(), [2]]  # a lone end id is no bad word
    assert not torch.equal(same_as_generate(model, **options, bad_words_ids=words), free)


@kinds
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 2.0])
def test_beam_options(torch_device, kind, early_stopping, length_penalty):
    model = tiny(kind, torch_device)
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    options |= {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": ENDS}
    same_as_generate(model, **tiny_batch(model), **options, max_new_tokens=10)


@widths
def test_an_early_end_stops_the_model(torch_device, num_beams):
    model, calls = tiny("gpt2", torch_device), []
    options = {"eos_token_id": list(range(12, VOCAB)), "early_stopping": num_beams > 1}
    options |= {"num_beams": num_beams, "max_new_tokens": 25}
    with model.register_forward_hook(lambda *_: calls.append(None)):
        expected = model.generate(**tiny_batch(model), **options)
        needed = len(calls)
        assert torch.equal(generate(model, **options), expected)
    assert needed < 20 and len(calls) - needed == needed + (torch_device == "cuda")


def test_no_step_passes_the_last_position(torch_device):
    model = tiny("gpt2", torch_device)
    prompt = torch.full((1, model.config.n_positions), 5, device=torch_device)
    same_as_generate(model, inputs=prompt, max_new_tokens=9, eos_token_id=list(range(VOCAB)))


@widths
def test_embeddings_as_prompt(torch_device, num_beams):
    model = tiny("gpt2", torch_device)
    batch = tiny_batch(model)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    for options in ({}, {"forced_bos_token_id": 11}):
        same_as_generate(model, **batch, **options, max_new_tokens=6, num_beams=num_beams)


@widths
def test_static_cache(torch_device, num_beams):
    model = tiny("gpt2", torch_device)
    options = {"cache_implementation": "static", "disable_compile": True, "num_beams": num_beams}
    same_as_generate(model, **tiny_batch(model), **options, max_new_tokens=6)


def test_half_precision(torch_device):
    model = tiny.__wrapped__("gpt2", torch_device).to(torch.bfloat16)
    same_as_generate(model, **tiny_batch(model), max_new_tokens=8, repetition_penalty=1.3)


@pytest.mark.parametrize("returned", [False, True])
def test_a_visible_cache_holds_no_extra_step(torch_device, returned):
    model = tiny("gpt2", torch_device)
    options = {"eos_token_id": list(range(12, VOCAB)), "max_new_tokens": 25}
    if returned:
        output = generate(model, **options, return_dict_in_generate=True)
        sequences, cache = output.sequences, output.past_key_values
    else:
        cache = transformers.DynamicCache()
        sequences = generate(model, **options, past_key_values=cache)
    assert cache.get_seq_length() == sequences.shape[1] - 1 < 20


@kinds
def test_sampling_follows_the_torch_seed(torch_device, kind):
    def draw(seed):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 20.0, "num_return_sequences": 2}
        return generate(model, **options, min_new_tokens=8, max_new_tokens=8).tolist()

    model = tiny(kind, torch_device)
    assert draw(1) == draw(1) != draw(2)
    assert len(set(map(tuple, draw(1)))) == 6


@pytest.mark.parametrize(
    "filters", [{"top_k": 4}, {"top_p": 0.6, "temperature": 1.5}, {"min_p": 0.2, "top_k": None}]
)
def test_sampling_has_the_distribution_of_generate(torch_device, filters):
    model, draws = tiny("gpt2", torch_device), 600
    options = {"inputs": torch.tensor([[5, 9]], device=torch_device), "max_new_tokens": 1}
    options |= filters | {"do_sample": True}
    scores = model.generate(**options, return_dict_in_generate=True, output_scores=True).scores
    expected = scores[0][0].softmax(0)
    torch.manual_seed(0)
    drawn = model.generate(
        **options, num_return_sequences=draws, custom_generate=cupydecode.hf.decode
    )
    seen = drawn[:, -1].bincount(minlength=VOCAB) / draws
    assert torch.equal(seen > 0, expected > 0)
    assert ((seen - expected).abs() <= 4 * (expected / draws).sqrt()).all()


def test_missing_beams_are_padding(torch_device):
    options = {"num_beams": 3, "num_return_sequences": 3, "return_dict_in_generate": True}
    model = tiny("gpt2", torch_device)
    output = generate(model, **options, max_new_tokens=1, suppress_tokens=range(VOCAB - 2))
    assert output.sequences[2::3, -1].tolist() == [model.config.pad_token_id] * 3
    assert output.sequences_scores.isinf().tolist() == [False, False, True] * 3


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        (TEST_MODEL, ["The old lighthouse keeper opened the door and", "In 1905,"]),
        ("distilbert/distilgpt2", ["The old lighthouse keeper opened the door and", "In 1905,"]),
        ("google-t5/t5-small", [f"translate English to German: {s}" for s in ("Hi.", "It rains.")]),
    ],
    ids=["test_model", "distilgpt2", "t5-small"],
)
def test_real_model(torch_device, name, texts):
    model, encode = pretrained(name, torch_device)
    options = {**encode(texts), "max_new_tokens": 10, "do_sample": False}
    same_as_generate(model, **options, repetition_penalty=1.2)
    same_as_generate(model, **options, num_beams=4, num_return_sequences=2, no_repeat_ngram_size=3)
