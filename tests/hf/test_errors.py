"""`hf.decode` names what it cannot do, and ignores nothing."""

import pytest

import cupydecode

from ..support.models import VOCAB, tiny, tiny_batch, torch
from .compare import Streamer


def generate(model, **options):
    options = tiny_batch(model) | {"max_new_tokens": 4} | options
    return model.generate(**options, custom_generate=cupydecode.hf.decode)


BEAMS = {"num_beams": 2}
REFUSED = [
    ("streamer", Streamer(), {}),
    ("synced_gpus", True, {}),
    ("prompt_lookup_num_tokens", 2, {}),
    ("penalty_alpha", 0.5, {}),
    ("do_sample", True, BEAMS),
    ("num_beam_groups", 2, BEAMS),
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forced_bos_token_id": VOCAB}, "forced_bos_token_id is 37"),
        ({"bad_words_ids": [[VOCAB]]}, "vocabulary size is 37"),
        (
            {"forced_eos_token_id": 5, "begin_suppress_tokens": [5], "max_new_tokens": 2},
            "row 0 gave no token after 1",
        ),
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
