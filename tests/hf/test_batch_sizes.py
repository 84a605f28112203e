"""Calls with different numbers of rows share graphs, and the extra rows never show."""

import copy
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..support.models import VOCAB, torch
from .compare import DICT, ENDS, Streamer, _replay, assert_same, hf, no_fallback, pair, pool_of
from .loaded import replayed_logits


def batch(model, rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, VOCAB, (rows, 5), generator=generator)
    mask = torch.arange(5) >= torch.randint(3, (rows, 1), generator=generator)
    mask = mask.flip(1) if model.config.is_encoder_decoder else mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def test_forty_calls_capture_seven_times(model, captures):
    hf.enable(model)
    captures.clear()
    rng = random.Random(0)
    for rows in [*range(1, 17), *(rng.randint(1, 16) for _ in range(24))]:
        model.generate(**batch(model, rows), max_new_tokens=3, min_new_tokens=3)
        assert hf.info(model).graph
    assert len(captures) == 7


@given(requests=st.integers(1, 5000), beams=st.integers(1, 5))
def test_a_batch_grows_by_at_most_a_third(requests, beams):
    cache = _replay.cache_layers.DynamicCache()
    rows = _replay.padding.padded_rows(requests * beams, beams, cache)
    assert requests * beams <= rows <= requests * beams * 4 / 3 and rows % beams == 0
    assert _replay.padding.padded_rows(rows, beams, cache) == rows


def test_a_large_cache_is_not_padded(model, monkeypatch):
    monkeypatch.setattr(_replay.padding, "MAX_PADDING_BYTES", 1000)
    model.generate(**batch(model, 9), max_new_tokens=3, min_new_tokens=3)
    assert pool_of(model).idle[-1].key.rows == 9


@pytest.mark.parametrize("kind", ["mistral", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3},
        {"output_scores": True, "output_logits": True},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] % 5 == 0]},
        {"num_beams": 2, "num_return_sequences": 2, "return_dict_in_generate": False},
        {"num_beams": 2, "logits_processor": [lambda ids, scores: scores - ids[:, -1:] / 9]},
    ],
    ids=["rules", "scores", "criterion", "beams", "beams_in_torch"],
)
def test_extra_rows_never_show(torch_device, captures, kind, options):
    def run(model, rows):
        streamer = None if "num_beams" in options else Streamer()
        ends = {"max_new_tokens": 9, "eos_token_id": ENDS[:3], "streamer": streamer}
        output = model.generate(**batch(model, rows, seed=rows), **ends, **DICT | options)
        return output, streamer and streamer.seen

    model, ours = pair(kind, torch_device)
    for rows in (11, 9):
        with no_fallback():
            assert_same(run(ours, rows), run(model, rows), 1e-3)
        assert pool_of(ours).idle[-1].key.rows == 12 * options.get("num_beams", 1)


@pytest.mark.parametrize(("adapter", "rows"), [("LoraConfig", 4), ("LilyConfig", 3)])
def test_an_adapter_that_takes_a_mean_over_the_batch_gets_no_extra_rows(model, adapter, rows):
    peft = pytest.importorskip("peft")
    if not hasattr(peft, adapter):
        pytest.skip("this release of PEFT lacks the adapter")
    config = getattr(peft, adapter)(target_modules=["q_proj", "up_proj"], r=4)
    adapted = peft.get_peft_model(model, config).eval()
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * 0.3 * torch.randn_like(weight)
    replayed_logits(adapted)
    assert pool_of(model).idle[-1].key.rows == rows


def test_extra_rows_change_no_draw(model):
    def draw(model):
        torch.manual_seed(0)
        return model.generate(**batch(model, 9), do_sample=True, max_new_tokens=9)

    assert_same(draw(model), draw(hf.enable(copy.deepcopy(model), graph=False)))
