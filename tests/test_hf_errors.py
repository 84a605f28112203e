"""`hf.decode` names what it cannot do, and ignores nothing."""

import pytest

import cupydecode

from .models import VOCAB, tiny, tiny_batch, torch, transformers


def generate(model, **options):
    options = tiny_batch(model) | {"max_new_tokens": 4} | options
    return model.generate(**options, custom_generate=cupydecode.hf.decode)


class Streamer:
    def put(self, ids):
        pass


SAMPLING, BEAMS, DICT = {"do_sample": True}, {"num_beams": 2}, {"return_dict_in_generate": True}
REFUSED = [
    ("streamer", Streamer(), {}),
    ("synced_gpus", True, {}),
    ("logits_processor", [transformers.TemperatureLogitsWarper(0.5)], {}),
    ("stopping_criteria", [transformers.MaxLengthCriteria(7)], {}),
    ("prefix_allowed_tokens_fn", lambda row, ids: [1], {}),
    ("encoder_no_repeat_ngram_size", 2, {}),
    ("encoder_repetition_penalty", 1.2, {}),
    ("exponential_decay_length_penalty", (1, 1.1), {}),
    ("guidance_scale", 2.0, {}),
    ("max_time", 1.0, {}),
    ("penalty_alpha", 0.5, {}),
    ("prompt_lookup_num_tokens", 2, {}),
    ("remove_invalid_values", True, {}),
    ("watermarking_config", transformers.WatermarkingConfig(), {}),
    ("sequence_bias", [[[4, 5], 1.0]], {}),
    ("forced_eos_token_id", [2, 4], {}),
    ("typical_p", 0.5, SAMPLING),
    ("top_h", 0.5, SAMPLING),
    ("epsilon_cutoff", 0.1, SAMPLING),
    ("eta_cutoff", 0.1, SAMPLING),
    ("do_sample", True, BEAMS),
    ("renormalize_logits", True, BEAMS),
    ("num_beam_groups", 2, BEAMS),
    ("output_scores", True, DICT),
    ("output_logits", True, DICT),
    ("output_attentions", True, DICT),
    ("output_hidden_states", True, DICT | BEAMS),
]


@pytest.mark.parametrize(("name", "value", "others"), REFUSED, ids=[case[0] for case in REFUSED])
def test_unsupported_option(name, value, others):
    with pytest.raises(ValueError, match=f"does not support .*{name}"):
        generate(tiny("gpt2"), **{name: value}, **others)


def test_assistant_model():
    with pytest.raises(ValueError, match="does not support assistant_model"):
        generate(tiny("gpt2"), assistant_model=tiny("gpt2"))


def test_stop_strings():
    with pytest.raises(ValueError, match="stop strings"):  # from generate itself
        generate(tiny("gpt2"), stop_strings=["."])


def test_a_processor_that_the_model_adds(monkeypatch):
    model = tiny("gpt2")
    added = [transformers.InfNanRemoveLogitsProcessor()]
    monkeypatch.setattr(model, "_get_logits_processor", lambda **_: added)
    with pytest.raises(ValueError, match="InfNanRemoveLogitsProcessor"):
        generate(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bad_words_ids": [[3]]}, "forced_bos_token_id that is also banned"),
        (
            {"forced_eos_token_id": 5, "begin_suppress_tokens": [5], "max_new_tokens": 2},
            "forced_eos_token_id that is also in begin_suppress_tokens",
        ),
        ({"forced_bos_token_id": VOCAB}, "forced_bos_token_id is 37"),
        ({"bad_words_ids": [[VOCAB]]}, "bad_words_ids or sequence_bias has the id 37"),
    ],
)
def test_bad_ids(options, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny("bart"), **options)


def test_a_direct_call():
    with pytest.raises(TypeError, match="custom_generate"):
        cupydecode.hf.decode(tiny("gpt2"), torch.tensor([[1]]), [], [], None)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_nan_logits(torch_device, num_beams):
    def spoil(module, inputs, logits):
        logits[num_beams] = torch.nan

    model = tiny("gpt2", torch_device)
    hook = model.lm_head.register_forward_hook(spoil)
    with hook, pytest.raises(ValueError, match=r"(?i)(row|slot) 1 .*nan"):
        generate(model, num_beams=num_beams)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_everything_banned(torch_device, num_beams):
    with pytest.raises(ValueError, match="row 0 gave no"):
        generate(tiny("gpt2", torch_device), num_beams=num_beams, suppress_tokens=range(VOCAB))
