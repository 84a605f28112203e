"""Graphs give plain generate's results with long prompts, half precision, caches and drafts."""

import pytest

from ..support.models import build, tiny_batch, torch, transformers
from .compare import (
    DICT,
    ENDS,
    _replay,
    assert_same,
    enabled,
    hf,
    keys_and_values,
    no_fallback,
    pair,
)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_many_keys_are_split(torch_device, captures, monkeypatch, kind):
    monkeypatch.setattr(_replay.attention, "MIN_KEYS_TO_SPLIT", 8)
    monkeypatch.setattr(_replay.attention, "KEYS_PER_SPLIT", 4)
    model = build(kind, torch_device)
    options = tiny_batch(model) | DICT | {"output_logits": True, "max_new_tokens": 14}
    with no_fallback():
        assert_same(enabled(model).generate(**options), model.generate(**options), 1e-3)


def test_a_long_padded_prompt_at_the_real_sizes(torch_device):
    model = build("ministral", torch_device, sliding_window=300)
    ids = torch.randint(4, 30, (2, 500), device=torch_device)
    ids[0, :290] = model.config.pad_token_id  # This masks a whole split of the keys.
    options = {"inputs": ids, "max_new_tokens": 20, "min_new_tokens": 20}
    plain = model.generate(**options)
    with no_fallback():
        assert_same(enabled(model).generate(**options), plain)
        assert_same(enabled(model).generate(**options, prompt_lookup_num_tokens=3), plain)


@pytest.mark.parametrize("many_keys", [8, 1024])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "t5", "whisper"])
def test_half_precision(torch_device, captures, monkeypatch, kind, dtype, many_keys):
    """Fed the same tokens, the graph is about as near to float32 as plain generate is."""

    def logits(model, dtype):
        batch = tiny_batch(model)
        batch = {k: v.to(dtype) if v.is_floating_point() else v for k, v in batch.items()}
        same_tokens = {"sequence_bias": [[[5], 1e3]], "max_new_tokens": 6}
        output = transformers.GenerationMixin.generate(
            model, **batch, **same_tokens, **DICT, output_logits=True
        )
        return torch.stack(output.logits[1:])

    monkeypatch.setattr(_replay.attention, "MIN_KEYS_TO_SPLIT", many_keys)
    monkeypatch.setattr(_replay.attention, "KEYS_PER_SPLIT", 4)
    model = build(kind, torch_device).to(dtype)
    with no_fallback():
        found = logits(enabled(model), dtype), logits(model, dtype)
    exact = logits(model.float(), torch.float32)
    ours, theirs = ((each - exact).abs().median() for each in found)
    assert captures and ours < 3 * theirs


def test_a_prefix_common_to_all_beams_is_not_reordered(torch_device, captures, monkeypatch):
    def reorder(cache, parents, start, stop):
        spans.append(stop - start)
        original(cache, parents, start, stop)

    spans, original = [], _replay.cache.FixedCache.reorder
    monkeypatch.setattr(_replay.cache.FixedCache, "reorder", reorder)
    model, ours = pair("llama", torch_device)
    options = tiny_batch(model) | {"num_beams": 2, "max_new_tokens": 60, "min_new_tokens": 60}
    assert_same(ours.generate(**options), model.generate(**options))
    assert len(spans) == 58 and max(spans) < 45


def test_marian_as_its_checkpoints_configure_it(torch_device, captures):
    model, ours = pair("marian", torch_device)
    options = {"num_beams": 4, "renormalize_logits": True, "bad_words_ids": [[1]]}
    options |= tiny_batch(model) | {"forced_eos_token_id": 2, "max_new_tokens": 12}
    with no_fallback():
        assert_same(ours.generate(**options), model.generate(**options))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "mixtral", "t5", "bart", "whisper"])
def test_a_second_call_captures_nothing(torch_device, captures, kind):
    _, ours = pair(kind, torch_device)
    options = tiny_batch(ours) | {"max_new_tokens": 16, "min_new_tokens": 16}
    for _ in range(2):  # The first call captures nothing for a cache that served only one step.
        ours.generate(**options)
    captures.clear()
    ours.generate(**options, do_sample=True, temperature=0.8, top_p=0.9, repetition_penalty=1.2)
    assert not captures


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma3_text"])
@pytest.mark.parametrize("given", [False, True])
def test_a_cache_carries_over_to_the_next_turn(torch_device, captures, kind, given):
    def chat(model):
        ids, cache = torch.tensor([[5, 9, 7]], device=torch_device), None
        if given:
            cache = transformers.DynamicCache()  # Without a config, no layer has a sliding window.
        for count in (3, 22, 6):
            lengths = {"min_new_tokens": count - 1, "max_new_tokens": count + 3}
            output = model.generate(
                ids, past_key_values=cache, eos_token_id=ENDS, **lengths, **DICT
            )
            assert not given or output.past_key_values is cache
            ids = torch.nn.functional.pad(output.sequences, (0, 2), value=8)
            cache = output.past_key_values
        return ids, keys_and_values(cache)

    with no_fallback():
        assert_same(*map(chat, pair(kind, torch_device)), 1e-3)


def test_an_image_in_the_prompt(torch_device, captures):
    model, ours = pair("gemma3", torch_device)
    ids = torch.tensor([[5, 36, 9, 7]], device=torch_device)
    options = {"input_ids": ids, "token_type_ids": (ids == 36).long(), "max_new_tokens": 8}
    options["pixel_values"] = torch.randn(1, 3, 4, 4, device=torch_device)
    with no_fallback():
        assert_same(ours.generate(**options), model.generate(**options))


def test_mllama_and_its_placeholder(torch_device, captures):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    text = sizes | {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"cross_attention_layers": [1], "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    vision = sizes | {
        "attention_heads": 2,
        "num_global_layers": 1,
        "image_size": 4,
        "patch_size": 2,
    }
    vision |= {"vision_output_dim": 32, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(text_config=text, vision_config=vision, image_token_index=64)
    model = transformers.MllamaForConditionalGeneration(config).eval().to(torch_device)
    inputs = {
        "input_ids": torch.tensor([[64, 5, 9]]),
        "pixel_values": torch.randn(1, 1, 4, 3, 4, 4),
        "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
        "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
        "cross_attention_mask": torch.ones(1, 3, 1, 4, dtype=torch.long),
    }
    options = {name: value.to(torch_device) for name, value in inputs.items()} | {
        "max_new_tokens": 5
    }
    plain = model.generate(**options)
    assert_same(model.generate(**options, custom_generate=hf.decode), plain)
    with pytest.warns(UserWarning, match="without a CUDA graph.*mllama"):
        assert_same(enabled(model).generate(**options), plain)


def test_encoder_outputs_of_other_lengths_share_a_graph(torch_device, captures):
    model = build("t5", torch_device)
    for length in (9, 3, 70):
        options = {"inputs": torch.randint(4, 30, (2, length), device=torch_device)}
        options |= {"max_new_tokens": 6, "min_new_tokens": 6}
        assert_same(enabled(model).generate(**options), model.generate(**options))
    assert len(captures) == 2


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text", "t5", "bart"])
@pytest.mark.parametrize("rows", [1, 3])
def test_prompt_lookup_changes_no_token(torch_device, captures, kind, rows):
    model, ours = pair(kind, torch_device)
    batch = {name: value[:rows] for name, value in tiny_batch(model).items()}
    few = {"suppress_tokens": [*range(9, 37), 0, 1]}  # With few tokens, drafts are often right.
    for more in (
        few | {"min_new_tokens": 20},
        few,
        {"eos_token_id": ENDS, "repetition_penalty": 1.2},
    ):
        options = batch | more | {"max_new_tokens": 23}
        with no_fallback():
            assert_same(
                ours.generate(**options, prompt_lookup_num_tokens=3), model.generate(**options)
            )


def test_prompt_lookup_saves_steps(torch_device, captures, monkeypatch):
    def counted(*args):
        steps.append(speculate(*args))
        return steps[-1]

    steps, speculate = [], _replay.graph_runner.GraphRunner.speculate
    monkeypatch.setattr(_replay.graph_runner.GraphRunner, "speculate", counted)
    model, ours = pair("mistral", torch_device)
    options = {"max_new_tokens": 40, "sequence_bias": [[[5], 100.0]]}
    ours.generate(**tiny_batch(model), **options, prompt_lookup_num_tokens=7)
    assert 5 <= len(steps) <= 12

    options |= {"inputs": torch.tensor([[5, 5, 5]], device=torch_device)} | DICT
    caches = (
        keys_and_values(output.past_key_values)
        for output in (
            ours.generate(**options, prompt_lookup_num_tokens=7),
            model.generate(**options),
        )
    )
    assert_same(*caches, 1e-3)
