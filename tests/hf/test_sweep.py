"""The sweep catches the models that a graph would get wrong."""

import pytest

from ..support.models import torch
from ..support.tiny_changes import WINDOW
from ..support.tiny_models import tiny_model
from .compare import _replay
from .stand_in import list_captures
from .sweep import verdicts
from .sweep.comparison import Comparison, Mismatch
from .tape import NotCapturable, Tape

model_types = _replay.model_types


@pytest.fixture
def compare(monkeypatch, torch_device):
    monkeypatch.setattr(model_types, "support", lambda model: model_types.Support(True, True))
    captures = list_captures(monkeypatch, torch_device, taped=True)
    return lambda name: Comparison(tiny_model(name, torch_device), captures)


def test_local_attention_that_the_cache_does_not_show(torch_device):
    ((support, notes),) = verdicts.judge_class("GPTNeoForCausalLM", torch_device).values()
    assert support is None and " failed (" in notes[0]


def test_local_attention_shows_in_the_logits_too(monkeypatch):
    """Without a tape, nothing refuses GPT-Neo's step before its logits are compared."""
    monkeypatch.setattr(model_types, "support", lambda model: model_types.Support(True, True))
    comparison = Comparison(tiny_model("GPTNeoForCausalLM"), list_captures(monkeypatch, "cpu"))
    with pytest.raises(Mismatch, match="the logits differ"):
        comparison.check_greedy()


@pytest.fixture
def plant(monkeypatch):
    """Applies a fault to the copy of the model that is captured, and so spares the prefill."""

    def copy_for_capture(*args):
        faults[0](clone := original(*args))
        return clone

    faults, original = [], _replay.pool.copy_for_capture
    monkeypatch.setattr(_replay.pool, "copy_for_capture", copy_for_capture)
    return faults.append


@pytest.mark.parametrize("window", [WINDOW - 1, WINDOW + 1])
def test_a_window_that_is_off_by_one(compare, plant, window):
    plant(lambda model: setattr(model.config, "sliding_window", window))
    with pytest.raises(Mismatch, match="the logits differ"):
        compare("Gemma3ForCausalLM").check_greedy()


def test_a_class_that_fails_only_with_a_window(torch_device, plant):
    plant(lambda model: setattr(model.config, "sliding_window", None))
    (verdict,) = verdicts.judge_class("Starcoder2ForCausalLM", torch_device).values()
    assert verdict.support == model_types.Support(windows=False, drafts=True)


def test_dropped_sinks(compare, plant):
    plant(lambda model: setattr(model.model.layers[-1].self_attn, "_parameters", {"sinks": None}))
    with pytest.raises(Mismatch, match="the logits differ"):
        compare("GptOssForCausalLM").check_greedy()


def test_a_step_that_changes_a_module(compare, plant):
    def count_steps(model):
        def forward(hidden):
            norm.steps += 1
            return type(norm).forward(norm, hidden)

        norm = model.model.norm
        norm.steps, norm.forward = 0, forward

    plant(count_steps)
    with pytest.raises(Mismatch, match=r"a step changes model\.norm\.steps"):
        compare("LlamaForCausalLM").check_modules_stay_the_same()


def test_logits_that_ignore_the_context(torch_device):
    model = tiny_model("LlamaForCausalLM", torch_device)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 1e-5
    with pytest.raises(Mismatch, match="a cached token changes the logits by only"):
        Comparison(model, []).check_context_matters()


def test_drafts_that_all_take_one_position(compare, plant):
    def share_positions(model):
        def forward(hidden, position_ids):
            return type(rotary).forward(rotary, hidden, position_ids[:, :1])

        rotary = model.model.rotary_emb
        rotary.forward = forward

    plant(share_positions)
    comparison = compare("LlamaForCausalLM")
    comparison.check_greedy()
    with pytest.raises(Mismatch, match="drafts"):
        comparison.check_drafts()


def assign(tensor, index):
    tensor = tensor.clone()
    tensor[index] = 0
    return tensor


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.any() else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x),
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor(1, device=x.device),
        lambda x: x + x.new_tensor([1, 2, 3]),
        lambda x: x + torch.arange(3).to(x.device),
        lambda x: assign(x, x[:1]),
        lambda x: torch.nn.functional.one_hot(x),
    ],
)
def test_a_tape_refuses_what_a_capture_would(function):
    with pytest.raises(NotCapturable):
        Tape().run(function, torch.arange(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.tensor(2.0).sqrt(),
        lambda x: x + torch.arange(3, device=x.device),
        lambda x: assign(x, slice(1)),
        lambda x: assign(x, x > 1),
        lambda x: torch.nn.functional.one_hot(x, 5),
        lambda x: torch.cat(x.sort().values.split(1)[::-1]),
    ],
)
def test_a_tape_replays_with_new_values(function):
    tape, other = Tape(), torch.tensor([4, 0, 3])
    tape.run(function, torch.arange(3))
    assert torch.equal(tape.run(None, other), function(other))


def test_a_tape_runs_no_python():
    def count(x):
        calls.append(None)
        return total.add_(x) * len(calls)

    tape, calls, total = Tape(), [], torch.zeros(())
    assert [int(tape.run(count, torch.ones(()))) for _ in range(3)] == [1, 2, 3]
