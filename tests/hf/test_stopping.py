"""Streamers and stopping criteria see what they see in plain generate."""

import pytest

import cupydecode

from ..support.models import tiny_batch, torch, transformers
from .compare import DICT, ENDS, Streamer, assert_same, no_fallback, pair

pytestmark = pytest.mark.usefixtures("captures")
kinds = pytest.mark.parametrize("kind", ["gpt2", "t5"])


class Criterion(transformers.StoppingCriteria):
    """Ends the rows at different steps."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append((ids.clone(), scores and len(scores)))
        return (ids[:, -2:].sum(1) % 5 == 0) & (ids.shape[1] > 2)


@kinds
@pytest.mark.parametrize(
    "options",
    [{}, {"eos_token_id": ENDS}, {"eos_token_id": None}, DICT | {"output_scores": True}],
    ids=["plain", "ends", "no_end", "scores"],
)
@pytest.mark.parametrize("criteria", [0, 1])
def test_streamer_and_criterion(torch_device, kind, options, criteria):
    def run(model):
        streamer, criterion = Streamer(), Criterion()
        more = {"streamer": streamer, "stopping_criteria": [criterion] * criteria}
        output = model.generate(**tiny_batch(model), **options, **more, max_new_tokens=12)
        return output, streamer.seen, criterion.seen

    with no_fallback():
        assert_same(*map(run, pair(kind, torch_device)))


@pytest.mark.parametrize("rows", [1, 3])
def test_streaming_with_prompt_lookup(torch_device, rows):
    def run(model, **more):
        batch, streamer = {k: v[:rows] for k, v in tiny_batch(model).items()}, Streamer()
        model.generate(**batch, **options, **more, streamer=streamer)
        return streamer.seen

    options = {"max_new_tokens": 20, "suppress_tokens": [*range(9, 37)], "min_new_tokens": 9}
    model, ours = pair("llama", torch_device)
    assert_same(run(ours, prompt_lookup_num_tokens=4), run(model))


@pytest.mark.parametrize(
    "options",
    [
        {"max_time": 0.0},
        {"stopping_criteria": [transformers.MaxLengthCriteria(9)]},
        {"stopping_criteria": [transformers.EosTokenCriteria(ENDS)]},
        {"eos_token_id": [*ENDS, *range(100, 200)]},
    ],
    ids=["time", "length", "ends", "too_many_ends"],
)
def test_transformers_own_criteria(torch_device, options):
    model, ours = pair("gpt2", torch_device)
    options = tiny_batch(model) | options | {"max_new_tokens": 12}
    assert_same(ours.generate(**options), model.generate(**options))
    assert_same(
        model.generate(**options, custom_generate=cupydecode.hf.decode), ours.generate(**options)
    )


def test_beams_that_only_a_criterion_ends(torch_device):
    model, ours = pair("llama", torch_device)
    options = {"stopping_criteria": [transformers.EosTokenCriteria(ENDS)], "eos_token_id": None}
    options |= tiny_batch(model) | {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 14}
    assert_same(ours.generate(**options), model.generate(**options))


def test_synced_gpus(torch_device, monkeypatch):
    """Beside a rank that runs for ten steps, there are as many collectives and forward passes."""

    def run(model):
        seen = []

        def all_reduce(flag, op=None):
            seen.append("reduce")
            flag += seen.count("reduce") <= 10

        monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
        with model.register_forward_hook(lambda *_: seen.append("forward")):
            return model.generate(**tiny_batch(model), **options), seen

    for num_beams in (1, 2):
        options = {"synced_gpus": True, "max_new_tokens": 4, "num_beams": num_beams}
        model, _ = pair("gpt2", torch_device)
        plain = run(model)
        try:
            with pytest.warns(UserWarning, match="without a CUDA graph"):
                assert_same(run(cupydecode.hf.enable(model)), plain)
        finally:
            cupydecode.hf.disable(model)
