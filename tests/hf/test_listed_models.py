"""Every model that the list names for this release replays, and gives plain generate's logits."""

import pytest

from ..support.tiny_changes import CHUNKED, SLIDING
from ..support.tiny_models import can_generate, class_and_config, tiny_model
from .compare import _replay
from .stand_in import list_captures
from .sweep.comparison import Comparison, Refused
from .sweep.verdicts import names_by_key

model_types, RELEASE = _replay.model_types, _replay.call.RELEASE
SWEPT = model_types.read(model_types.LIST)
LISTED = [
    key
    for key in sorted({key for results in SWEPT.values() for key in results})
    if model_types.look_up(SWEPT, RELEASE, key, has_encoder=True)
]

_TEXT = """
    Apertus Bloom Cohere2 DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Ernie4_5 Exaone4 Falcon
    FalconH1 GPTBigCode GPTJ Gemma3 Gemma3n Gemma4 Gemma4Unified Glm Glm4 Glm4Moe Glm4MoeLite
    GlmMoeDsa GptOss GraniteMoe GraniteMoeHybrid HunYuanDenseV1 Lfm2 Lfm3 Llama Llama4 MiniMaxM2
    Ministral3 Mistral Mixtral Nemotron NemotronH OPT Olmo3 OlmoHybrid Olmoe Phi3 Qwen2 Qwen3
    Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe Qwen4 Qwen4Moe SeedOss StableLm Starcoder2
"""
_CONDITIONAL = """
    Gemma3 Gemma4 GlmOcr GotOcr2 Llava M2M100 Mistral3 Moonshine Pegasus Qwen2_5_VL Qwen3ASR Qwen3VL
    Qwen3_5 Qwen4 SmolVLM T5 T5Gemma UMT5 Voxtral Whisper
"""
# These must stay in the list, whatever a later sweep finds. They are also compared with beams.
POPULAR = [
    *(f"{each}ForCausalLM" for each in _TEXT.split()),
    *(f"{each}ForConditionalGeneration" for each in _CONDITIONAL.split()),
    *("GPT2LMHeadModel", "Gemma4ForCausalLM:shared_keys", "Phi3ForCausalLM:longrope"),
]
# These run eagerly on the oldest supported release, for the reason that is given.
EAGER_ON_5_17 = {
    "DeepseekV32ForCausalLM": "its cache has a DynamicIndexedLayer, which a graph lacks",
    "DeepseekV4ForCausalLM": "its cache keeps its state in Python",
    "FalconForCausalLM": "it indexes its keys with a list, which each step copies from the host",
    "Gemma3nForCausalLM": "each step copies a new tensor from the host",
    "GlmMoeDsaForCausalLM": "its cache has a DynamicIndexedLayer, which a graph lacks",
    "Phi3ForCausalLM:longrope": "its rotary embedding reads the positions on the host",
}


def must_replay(name):
    return name in POPULAR and not (RELEASE < (5, 27) and name in EAGER_ON_5_17)


@pytest.mark.parametrize("key", LISTED, ids=lambda key: "-".join(dict.fromkeys(key)))
def test_a_listed_model(torch_device, monkeypatch, key):
    captures = list_captures(monkeypatch, torch_device, taped=True)
    support = model_types.look_up(SWEPT, RELEASE, key, has_encoder=True)
    names = names_by_key(key.class_name)[key]
    assert names
    for name in names:
        comparison = Comparison(tiny_model(name, torch_device, support.windows), captures)
        assert model_types.support(comparison.ours) == support
        try:
            comparison.check_greedy()
        except Refused:
            if name == names[0] or must_replay(name):
                raise
        if must_replay(name):
            comparison.check_beams()


@pytest.mark.parametrize("name", [*filter(must_replay, POPULAR)])
def test_a_popular_model_is_listed(name):
    if RELEASE < _replay.call.NEWEST_TESTED and not can_generate(name.partition(":")[0]):
        pytest.skip("this release of transformers lacks the class")
    cls, config = class_and_config(name)
    key = model_types.key_of(cls, config)
    assert key in LISTED
    text = config.get_text_config(decoder=True)
    kinds = getattr(text, "layer_types", None) or [SLIDING] * hasattr(text, "sliding_window")
    if {SLIDING, CHUNKED} & {*kinds}:
        assert model_types.look_up(SWEPT, RELEASE, key, has_encoder=True).windows
