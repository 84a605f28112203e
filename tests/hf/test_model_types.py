"""How the list of models is written, read, and applied to other releases and other decoders."""

import pytest

from ..support.models import transformers
from ..support.tiny_configs import tiny_config
from .compare import _replay, hf
from .sweep import table

model_types = _replay.model_types
Key, Support = model_types.ModelKey, model_types.Support
BOTH, DRAFTS = Support(True, True), Support(False, True)
A, B, C = (Key(name.upper(), name, name) for name in "abc")


def support(class_name, **changes):
    cls = getattr(transformers, class_name)
    model = object.__new__(cls)  # Only its class and its config matter.
    vars(model)["config"] = tiny_config(cls.config_class, **changes)
    return model_types.support(model)


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        ((5, 9), [None, None, None]),
        ((5, 17), [BOTH, BOTH, None]),
        ((5, 20), [DRAFTS, None, None]),
        ((5, 27), [DRAFTS, None, BOTH]),
        ((6, 0), [DRAFTS, None, BOTH]),
    ],
)
def test_a_release_takes_what_its_swept_neighbours_share(release, expected):
    swept = {(5, 17): {A: BOTH, B: BOTH}, (5, 27): {A: DRAFTS, B: None, C: BOTH}}
    assert [model_types.look_up(swept, release, key, False) for key in (A, B, C)] == expected


def test_a_sweep_rewrites_only_its_own_results(tmp_path):
    path, composite = tmp_path / "list.txt", Key("C", "c", "a")
    path.write_text("class type\n")
    table.update(path, (5, 27), {A: BOTH, B: BOTH})
    table.update(path, (5, 9), {A: DRAFTS, B: BOTH})
    table.update(path, (5, 27), {A: None, composite: Support(False, False)})
    table.update(path, (5, 9), {B: None}, classes=["B"])
    assert model_types.read(path) == {
        (5, 9): {A: DRAFTS, B: None},
        (5, 27): {A: None, composite: Support(False, False)},
    }


def test_both_supported_ends_were_swept():
    assert {(5, 17), _replay.call.NEWEST_TESTED} <= model_types.read(model_types.LIST).keys()


@pytest.mark.parametrize(
    ("decoder", "expected"),
    [("llama", DRAFTS), ("mistral", BOTH), ("starcoder2", BOTH), ("gpt_neo", None)],
)
def test_a_composite_model_follows_its_decoder(decoder, expected):
    assert support("LlavaForConditionalGeneration", text_config={"model_type": decoder}) == expected


def test_a_decoder_does_not_vouch_for_the_model_around_it():
    results = {A: BOTH, B: DRAFTS, C: BOTH, Key("Passed", "p", "b"): Support(False, False)}
    results |= {Key("Failed", "f", "b"): None, Key("Failed", "f", "c"): BOTH}
    results |= {Key("LosesWindow", "l", "c"): DRAFTS}

    def look_up(key, has_encoder=False):
        return model_types.look_up({(5, 17): results}, (5, 17), key, has_encoder)

    assert look_up(Key("Passed", "p", "a")) == Support(windows=True, drafts=False)
    assert look_up(Key("Passed", "p", "a"), has_encoder=True) is None
    assert look_up(Key("LosesWindow", "l", "a")) == DRAFTS
    assert look_up(Key("Failed", "f", "a")) is None
    assert look_up(Key("Unknown", "a", "a")) is None


def test_a_type_is_listed_only_with_its_class():
    assert support("LlamaForCausalLM")
    assert not support("LlamaForSequenceClassification")


def test_a_class_of_the_same_name_from_elsewhere():
    config = tiny_config("llama")
    remote = type("LlamaForCausalLM", (transformers.PreTrainedModel,), {})
    assert not model_types.support(remote(config))
    assert model_types.support(hf.enable(transformers.LlamaForCausalLM(config)))
