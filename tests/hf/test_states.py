"""Recurrent, convolution and compressed states cannot be stepped back, and must never need to."""

import copy
import functools
import itertools
import warnings

import pytest

from ..support.models import torch, transformers
from ..support.tiny_changes import WORDS
from ..support.tiny_inputs import tiny_inputs
from ..support.tiny_models import tiny_model
from .compare import (
    CACHE,
    DICT,
    Streamer,
    _replay,
    assert_same,
    hf,
    no_fallback,
    pool_of,
    states,
)

pytestmark = pytest.mark.usefixtures("captures")
cached_model = functools.cache(tiny_model)
ENDS = [*WORDS][::6]  # With so many end ids, rows end early and unevenly.


@pytest.fixture(params=["Qwen3_5", "FalconH1", "DeepseekV4"])
def hybrid(request, torch_device):
    """Returns a plain model and an enabled copy. Their states lie in three kinds of layer."""
    if request.param == "DeepseekV4" and _replay.call.RELEASE < (5, 26):
        pytest.skip("its cache keeps its state in Python")
    model = cached_model(f"{request.param}ForCausalLM", torch_device)
    return model, hf.enable(copy.deepcopy(model))


def run(model, count, **options):
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    return model.generate(**tiny_inputs(model) | lengths | DICT | options)


@pytest.mark.parametrize("given", [False, True])
def test_a_late_stop_leaves_no_trace_for_the_next_turn(hybrid, given):
    def chat(model):
        ids, turns = tiny_inputs(model)["input_ids"][1:2], []
        cache = transformers.DynamicCache(config=model.config) if given else None
        for count in (4, 12, 5):
            lengths = {"min_new_tokens": count, "max_new_tokens": count + 30}
            output = model.generate(ids, **{CACHE: cache}, eos_token_id=ENDS, **lengths, **DICT)
            assert output.sequences[0, -1] in ENDS and (not given or output[CACHE] is cache)
            ids = torch.nn.functional.pad(output.sequences, (0, 2), value=ENDS[1] + 1)
            cache = output[CACHE]
            turns.append(copy.deepcopy(output))
        return turns

    with no_fallback():
        assert_same(*map(chat, reversed(hybrid)), 1e-3)
    assert hf.info(hybrid[1]).graph


def test_lookup_drafts_nothing_into_a_state(hybrid):
    model, ours = hybrid
    if _replay.call.RELEASE < (5, 27):
        pytest.skip("generate may refuse lookup for a model with states")
    options = {"suppress_tokens": [*WORDS][3:]}  # With few words, there are always drafts.
    with no_fallback():
        found = run(ours, 12, **options, prompt_lookup_num_tokens=3)
    assert_same(found, run(model, 12, **options), 1e-3)


def test_states_follow_their_beams(hybrid):
    """The last step may or may not have reordered the beams, so their order is not compared."""

    def by_beam(model):
        cache = run(model, 9, num_beams=3, eos_token_id=None)[CACHE]
        held = (
            each.values()
            for layer in states(cache)
            for each in layer.values()
            if type(each) is dict
        )
        tensors = [each for each in itertools.chain(*held) if torch.is_tensor(each)]
        return torch.cat([each.flatten(1) for each in tensors], 1).unflatten(0, (-1, 3))

    with no_fallback():
        theirs, ours = map(by_beam, hybrid)
    assert (torch.cdist(theirs, ours, p=torch.inf).amin(2) < 1e-3).all()


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("warm_up", [0, 1])
def test_a_step_that_fails_halfway(hybrid, monkeypatch, warm_up, is_given):
    """The layers have all moved on when the first step in a new size of cache fails."""

    def failing(workspace, ids):
        logits = forward(workspace, ids)
        if len(workspace.buckets) > warm_up:
            raise torch.OutOfMemoryError
        return logits

    def answer(model):
        cache = transformers.DynamicCache(config=model.config) if is_given else None
        return run(model, 14, streamer=Streamer(), **{CACHE: cache})

    forward, (model, ours) = _replay.workspace.Workspace.forward, hybrid
    monkeypatch.setattr(_replay.workspace.Workspace, "forward", failing)
    with pytest.warns(UserWarning, match="too little free memory"):
        assert_same(answer(ours), answer(model), 1e-3)


def test_a_prefill_that_is_repeated_starts_from_the_same_states(hybrid):
    def answer(model):
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            model(**{k: v[:, :7] for k, v in tiny_inputs(model).items()}, **{CACHE: cache})
        failures.append(torch.OutOfMemoryError) if model is ours else None
        return run(model, 4, streamer=Streamer(), **{CACHE: cache})

    def crowded(*_):
        if failures:
            raise failures.pop()

    (model, ours), failures = hybrid, []
    run(ours, 4)  # A prefill is repeated only if there are idle caches to drop.
    ours.lm_head.register_forward_hook(crowded)
    with warnings.catch_warnings(action="ignore"):
        assert_same(answer(ours), answer(model), 1e-3)
    assert not failures


def test_a_given_cache_keeps_its_prompt_through_an_interrupt(hybrid):
    def interrupt(ids, scores):
        if ids.shape[1] == 22:
            raise KeyboardInterrupt
        return scores

    model, ours = hybrid
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        run(ours, 20, logits_processor=[interrupt], **{CACHE: cache})
    run(ours, 6)
    assert_same(
        cache, run(model, 1, **{CACHE: transformers.DynamicCache(config=model.config)})[CACHE]
    )


def test_all_that_a_workspace_holds_counts_towards_the_budget(hybrid):
    _, ours = hybrid
    run(ours, 14, return_dict_in_generate=False)
    (workspace,) = pool_of(ours).idle
    held = {}
    for bucket in workspace.buckets.values():
        for layer in bucket.cache.layers:
            values = [v.values() if type(v) is dict else [v] for v in vars(layer).values()]
            held |= {t.data_ptr(): t.nbytes for t in itertools.chain(*values) if torch.is_tensor(t)}
    counted = workspace.nbytes - workspace.recorder.nbytes
    assert sum(held.values()) <= counted < 1.2 * sum(held.values())
    hf.enable(ours, max_memory=sum(held.values()) // 8)
    run(ours, 14, return_dict_in_generate=False)
    assert not pool_of(ours).idle
