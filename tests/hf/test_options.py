"""Each option of generate gives plain generate's result, under `hf.decode` and `hf.enable`."""

import pytest

import cupydecode

from ..support.models import VOCAB, build, tiny, tiny_batch, torch, transformers
from .compare import DICT, ENDS, assert_same, enabled, no_fallback, pair, same_as_generate

pytestmark = pytest.mark.usefixtures("captures")


def favour_odd(ids, scores):
    """This processor changes the output if it gets the wrong rows or runs out of order."""
    return scores + (ids.sum(1, keepdim=True) + torch.arange(VOCAB, device=ids.device)) % 2 * 1.5


class Subclass(transformers.RepetitionPenaltyLogitsProcessor):
    def __call__(self, ids, scores):
        return super().__call__(ids[:, -1:], scores)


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
    "forced_first_but_banned": {"forced_bos_token_id": 5, "bad_words_ids": [[5]]},
    "several_forced": {"forced_eos_token_id": [2, 4], "num_beams": 1},
    "biased_phrase": {"sequence_bias": [[[9, 4], 9.0], [[8], -2.0]], "no_repeat_ngram_size": 2},
    "padding_penalised": {"repetition_penalty": 3.0, "sequence_bias": [[[1], 4.0]]},
    "marian": {"renormalize_logits": True, "bad_words_ids": [[1]], "repetition_penalty": 1.3},
    "in_torch": {
        "encoder_repetition_penalty": 1.5,
        "repetition_penalty": 1.3,
        "eos_token_id": ENDS,
    },
    "in_torch_renormalized": {"encoder_no_repeat_ngram_size": 1, "renormalize_logits": True},
    "decay": {"exponential_decay_length_penalty": (2, 1.5), "suppress_tokens": [5, 9]},
    "own": {"logits_processor": [favour_odd], "repetition_penalty": 1.5},
    "own_subclass": {"logits_processor": [Subclass(5.0)]},
    "own_order": {
        "logits_processor": [
            transformers.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=1),
            transformers.SequenceBiasLogitsProcessor([[[9], 3.0]]),
        ]
    },
    "ignored_prompt": {
        "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(2.0, 1)],
    },
    "prefix": {"prefix_allowed_tokens_fn": lambda row, ids: [*range(4 + row, 20 + len(ids))]},
    "too_many_bad_words": {"bad_words_ids": [[a, b, 5] for a in range(20) for b in range(20)]},
}
kinds = pytest.mark.parametrize("kind", ["gpt2", "t5", "bart"])
widths = pytest.mark.parametrize("num_beams", [1, 3])


def generate(model, **options):
    return model.generate(**tiny_batch(model) | options, custom_generate=cupydecode.hf.decode)


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@widths
@pytest.mark.parametrize("name", OPTIONS)
def test_options(torch_device, kind, num_beams, name):
    model = tiny(kind, torch_device)
    options = {"max_new_tokens": 8, "num_beams": num_beams} | OPTIONS[name]
    if name == "too_many_bad_words":
        options["max_new_tokens"] = 2  # torch is slow, since it takes the words one by one.
    same_as_generate(model, **tiny_batch(model), **options)


@widths
@pytest.mark.parametrize(
    "name", ["prefill_chunk_size", "guidance_scale", "position_ids", "attention_mask"]
)
def test_unusual_prompts(torch_device, num_beams, name):
    model = tiny("mistral", torch_device)
    value = {
        "prefill_chunk_size": 2,
        "guidance_scale": 1.5,  # Its processor runs the model itself.
        "position_ids": torch.arange(5, device=torch_device).expand(3, 5) * 2,
        "attention_mask": torch.tensor([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1], [1] * 5]).to(
            torch_device
        ),
    }[name]
    options = tiny_batch(model) | {name: value, "max_new_tokens": 8, "num_beams": num_beams}
    same_as_generate(model, **options)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_padded_decoder_prompt(torch_device, kind):
    model = tiny(kind, torch_device)
    ids = torch.tensor([[1, 1, 5], [3, 7, 8], [1, 9, 9]], device=torch_device)
    options = {"decoder_input_ids": ids, "decoder_attention_mask": (ids != 1).long()}
    same_as_generate(model, **tiny_batch(model), **options, max_new_tokens=8)


@kinds
@widths
def test_bad_words(torch_device, kind, num_beams):
    model = tiny(kind, torch_device)
    options = tiny_batch(model) | {"max_new_tokens": 8, "num_beams": num_beams}
    free = model.generate(**options)
    words = [
        free[0, -4:-2].tolist(),
        free[1, -3:-2].tolist(),
        [2],
    ]  # A lone end id is never banned.
    assert not torch.equal(same_as_generate(model, **options, bad_words_ids=words), free)


@kinds
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-0.5, 2.0])
def test_beam_options(torch_device, kind, early_stopping, length_penalty):
    model = tiny(kind, torch_device)
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    options |= {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": ENDS}
    options |= tiny_batch(model) | {"max_new_tokens": 10}
    same_as_generate(model, **options)
    plain = model.generate(**options, **DICT, output_scores=True)
    ours = model.generate(**options, **DICT, custom_generate=cupydecode.hf.decode)
    assert_same(ours.sequences_scores, plain.sequences_scores)
    assert_same(enabled(model).generate(**options, **DICT), model.generate(**options, **DICT))


@kinds
@widths
def test_scores_and_logits(torch_device, kind, num_beams):
    model, ours = pair(kind, torch_device)
    options = tiny_batch(model) | DICT | {"max_new_tokens": 6, "num_beams": num_beams}
    options |= {"repetition_penalty": 1.3, "eos_token_id": ENDS if num_beams == 1 else None}
    options["forced_bos_token_id"] = None  # It would leave dead beams, whose rows are arbitrary.
    for name in ("output_scores", "output_logits"):
        with no_fallback():
            assert_same(*(each.generate(**options, **{name: True}) for each in (ours, model)))


@pytest.mark.parametrize("place", ["logits_processor", "stopping_criteria"])
def test_a_stock_processor_that_the_users_code_changes(torch_device, place):
    def run(model, **options):
        def harden(ids, scores):
            penalty.penalty = 50.0 if ids.shape[1] > 6 else 1.01
            return scores if place == "logits_processor" else ids[:, 0] < 0

        penalty = transformers.RepetitionPenaltyLogitsProcessor(1.01)
        options["logits_processor"] = [penalty]
        options[place] = [harden, *options.get(place, [])]
        return model.generate(**tiny_batch(model), **options, max_new_tokens=20, min_new_tokens=20)

    model, ours = pair("llama", torch_device)
    with no_fallback():
        assert_same(run(ours), expected := run(model))
    assert_same(run(model, custom_generate=cupydecode.hf.decode), expected)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("RepetitionPenaltyLogitsProcessor", lambda self, ids, scores: -scores),
        ("EosTokenCriteria", lambda self, ids, scores, **_: ids[:, -1] % 2 == 0),
    ],
)
def test_a_stock_class_that_is_patched(torch_device, monkeypatch, name, call):
    monkeypatch.setattr(getattr(transformers, name), "__call__", call)
    model = tiny("llama", torch_device)
    same_as_generate(model, **tiny_batch(model), repetition_penalty=1.2, max_new_tokens=9)


def test_a_strict_trie_is_shown_no_dead_beam(torch_device):
    trie = {(): [9], (9,): [4, 5], (9, 4): [7, 8], (9, 5): [7, 8, 10]}
    model = tiny("t5", torch_device)
    options = {"prefix_allowed_tokens_fn": lambda row, ids: trie[tuple(ids[1:].tolist())]}
    same_as_generate(model, **tiny_batch(model), **options, num_beams=3, max_new_tokens=3)


@kinds
def test_transition_scores_of_beams(torch_device, kind):
    def transitions(model):
        output = model.generate(**tiny_batch(model), **options, **DICT, output_scores=True)
        return model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)

    options = {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": ENDS, "max_new_tokens": 9}
    assert_same(*map(transitions, pair(kind, torch_device)))


@pytest.mark.filterwarnings("ignore:cupydecode.hf runs")
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@widths
def test_attentions_and_hidden_states(torch_device, kind, num_beams):
    model = build(kind, torch_device, attn_implementation="eager")
    options = tiny_batch(model) | DICT | {"max_new_tokens": 3, "num_beams": num_beams}
    options |= {"output_attentions": True, "output_hidden_states": True}
    assert_same(enabled(model).generate(**options), model.generate(**options))


def test_a_pad_id_that_cannot_be_embedded(torch_device):
    model = tiny("gpt2", torch_device)
    options = {name: rows[:2] for name, rows in tiny_batch(model).items()} | {"max_new_tokens": 8}
    free = model.generate(**options)[:, 5:].tolist()
    ends = next(
        [a, b]
        for step, (a, b) in enumerate(zip(free[0], free[1][1:], strict=False))
        if not {a, b} & {*free[0][:step], *free[1][: step + 1]}
    )
    options |= {"eos_token_id": ends, "pad_token_id": 1}
    expected = model.generate(**options)
    expected[0, -1] = -1  # Plain generate could not embed -1 if the row ended any earlier.
    assert_same(enabled(model).generate(**options | {"pad_token_id": -1}), expected)


@widths
def test_an_early_end_stops_the_model(torch_device, num_beams):
    model, calls = tiny("gpt2", torch_device), []
    options = {"eos_token_id": list(range(12, VOCAB)), "early_stopping": num_beams > 1}
    options |= {"num_beams": num_beams, "max_new_tokens": 25}
    with model.register_forward_hook(lambda *_: calls.append(None)):
        expected = model.generate(**tiny_batch(model), **options)
        needed = len(calls)
        assert torch.equal(generate(model, **options), expected)
    assert needed < 20 and len(calls) - needed == needed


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
@pytest.mark.parametrize("cache", [{"cache_implementation": "static"}, {"use_cache": False}])
def test_another_cache(torch_device, num_beams, cache):
    model = build("gpt2", torch_device)
    options = tiny_batch(model) | cache | {"disable_compile": True, "num_beams": num_beams}
    plain = model.generate(**options, max_new_tokens=6)
    assert_same(generate(model, **options, max_new_tokens=6), plain)
    with pytest.warns(UserWarning, match="without a CUDA graph.*(StaticCache|use_cache)"):
        assert_same(enabled(model).generate(**options, max_new_tokens=6), plain)


def test_half_precision(torch_device):
    model = build("gpt2", torch_device).to(torch.bfloat16)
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


def test_every_route_draws_the_same_tokens(torch_device):
    def draw(model, **more):
        torch.manual_seed(0)
        return model.generate(**tiny_batch(model), **options, **more)

    model, ours = pair("gpt2", torch_device)
    options = {"do_sample": True, "temperature": 3.0, "top_k": 9, "max_new_tokens": 9}
    expected = draw(model, custom_generate=cupydecode.hf.decode)
    assert_same(draw(ours), expected)
    assert_same(draw(ours, logits_processor=[lambda ids, scores: scores]), expected)
    assert_same(draw(ours, prompt_lookup_num_tokens=3), expected)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 4},
        {"top_p": 0.6, "temperature": 1.5},
        {"min_p": 0.2, "top_k": None},
        {"typical_p": 0.5, "temperature": 1.5},
        {"top_h": 0.5, "top_k": 3},
        {"top_p": 0.0},
    ],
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
