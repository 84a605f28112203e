"""With `trust=True`, unknown code is captured, and the graph really runs it."""

import copy
import functools
import types

import pytest

from ..support.models import build, tiny_batch, torch, transformers
from .compare import _replay, assert_same, generate, hf
from .loaded import distance, forced_logits, plain_in_place, replayed_logits

pytestmark = pytest.mark.usefixtures("captures")
saved_forward = None


@pytest.fixture
def llama(torch_device):
    return build("llama", torch_device)


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.factor, self.apply_factor = inner, -2.0, self._multiply

    def _multiply(self, hidden):
        return hidden * self.factor

    def forward(self, hidden):
        return self.apply_factor(self.inner(hidden))


def negate_logits(output):
    output.logits = -output.logits
    return output


def own_class(model, patching):
    model.model.norm = Scaled(model.model.norm)


def hook(model, patching):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)


def hook_with_keywords(model, patching):
    def halve(module, args, kwargs):
        return args, kwargs | {"hidden_states": kwargs["hidden_states"] / 2}

    model.model.layers[0].self_attn.register_forward_pre_hook(halve, with_kwargs=True)


def global_hook(model, patching):
    def negate(module, inputs, output):
        return -output if isinstance(module, torch.nn.Embedding) else None

    patching.setitem(torch.nn.modules.module._global_forward_hooks, -2, negate)


def method(model, patching):
    model.model.norm.forward = types.MethodType(lambda norm, x: -x * norm.weight, model.model.norm)


def class_forward(model, patching):
    patching.setattr(type(model.model.layers[0].mlp), "forward", lambda module, hidden: -hidden)


def closure(model, patching):
    usual = model.forward
    model.forward = functools.wraps(usual)(lambda **kwargs: negate_logits(usual(**kwargs)))


def global_name(model, patching):
    patching.setitem(globals(), "saved_forward", model.forward)
    wraps = functools.wraps(model.forward)
    model.forward = wraps(lambda **kwargs: negate_logits(saved_forward(**kwargs)))


def partial_with_default(model, patching):
    def forward(sign, usual=model.model.forward, **kwargs):
        output = usual(**kwargs)
        output.last_hidden_state = sign * output.last_hidden_state
        return output

    model.model.forward = functools.partial(forward, -1)


@pytest.mark.parametrize(
    "change",
    [
        *(own_class, hook, hook_with_keywords, global_hook, method, class_forward),
        *(closure, global_name, partial_with_default),
    ],
)
def test_unknown_code_runs_in_the_graph(llama, captures, monkeypatch, change):
    before = forced_logits(llama)
    change(llama, monkeypatch)
    with pytest.warns(UserWarning, match="without a CUDA graph.*trust=True"):
        generate(hf.enable(llama))
    assert distance(replayed_logits(hf.enable(llama, trust=True)), before) > 0.1
    captures.clear()
    replayed_logits(llama)
    assert not captures


def test_an_unknown_type_and_a_copy(torch_device, monkeypatch):
    monkeypatch.setattr(_replay.model_types, "support", lambda model: None)
    model = build("mistral", torch_device)  # Its window is shorter than the prompt.
    with pytest.warns(UserWarning, match="type mistral is not known.*trust=True"):
        generate(hf.enable(model))
    replayed_logits(copy.deepcopy(hf.enable(model, trust=True)))


def test_what_a_hook_reads_may_change_between_calls(llama, captures):
    class Steering:
        def __call__(self, module, inputs, hidden):
            return hidden + strength * self.vector + settings.shifts["all"]

    steering, strength, settings = Steering(), 1.0, types.SimpleNamespace(shifts={"all": 0.0})
    steering.vector = torch.ones(32, device=llama.device)
    hf.enable(llama, trust=True).model.norm.register_forward_hook(steering)

    def captures_anew():
        captures.clear()
        seen.append(replayed_logits(llama))
        assert distance(*seen[-2:]) > 0.1
        return bool(captures)

    seen = [forced_logits(llama)]
    steering.vector.neg_()
    assert not captures_anew()
    steering.vector = -steering.vector
    assert captures_anew()
    strength = -1.0
    assert captures_anew()
    settings.shifts["all"] = 2.0
    assert captures_anew()


def test_a_hook_sees_only_the_rows_of_the_call(llama):
    shifts = torch.arange(7.0, device=llama.device).view(7, 1, 1)
    hf.enable(llama, trust=True).model.norm.register_forward_hook(lambda m, _, x: x + shifts)
    ids = torch.arange(4, 25, device=llama.device).view(7, 3)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_same(generate(llama, **batch), plain_in_place(llama, **batch))
    assert hf.info(llama).graph


def dropout(model, patching):
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Dropout(1.0))


def stray_window(model, patching):
    model.config.sliding_window = 4


def own_inputs(model, patching):
    usual = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(usual)(lambda *a, **k: usual(*a, **k))


def own_cache_update(model, patching):
    usual = transformers.DynamicLayer.update
    patching.setattr(transformers.DynamicLayer, "update", lambda *a, **k: usual(*a, **k))


def hidden_model(model, patching):
    saved = {"forward": model.forward}
    model.forward = functools.wraps(model.forward)(lambda **kwargs: saved["forward"](**kwargs))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dropout, "dropout"),
        (stray_window, "sliding window"),
        (own_inputs, "prepare_inputs_for_generation is replaced"),
        (own_cache_update, "update is replaced"),
        (hidden_model, "through another object"),
    ],
)
def test_what_trust_does_not_cover(llama, monkeypatch, change, cause):
    change(hf.enable(llama, trust=True), monkeypatch)
    row = {name: rows[1:2] for name, rows in tiny_batch(llama).items()}
    with pytest.warns(UserWarning, match=cause):
        assert_same(generate(llama, **row), plain_in_place(llama, **row))
    assert not hf.info(llama).graph and "trust=True" not in hf.info(llama).reason


def test_trust_is_a_bool(llama):
    with pytest.raises(TypeError, match="trust must be True or False"):
        hf.enable(llama, trust="no")
