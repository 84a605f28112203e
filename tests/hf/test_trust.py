"""With `trust=True`, unknown code is captured, and the graph really runs it."""

import collections
import copy
import dataclasses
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


@dataclasses.dataclass(slots=True)
class Slotted:
    vector: object


def in_a_partials_keywords(vector):
    state = {"vector": vector}
    hook = functools.partial(lambda m, _, x, state: x + state["vector"], state=state)
    return hook, lambda new: state.update(vector=new)


def in_a_partials_parameter(vector):
    weight = torch.nn.Parameter(vector)
    hook = functools.partial(lambda weight, m, _, x: x + weight, weight)
    return hook, lambda new: setattr(weight, "data", new)


def in_attribute_of(make):
    def place(vector):
        holder = make()
        holder.vector = vector
        return lambda m, _, x: x + holder.vector, lambda new: setattr(holder, "vector", new)

    return place


def in_a_list_of_namespaces(vector):
    each = [types.SimpleNamespace(vector=vector)]
    return lambda m, _, x: x + each[0].vector, lambda new: setattr(each[0], "vector", new)


def in_a_deque(vector):
    recent = collections.deque([vector], maxlen=1)
    return lambda m, _, x: x + recent[0], recent.append


def in_mapping(make, key="vector"):
    def place(vector):
        state = make({key: vector})
        return lambda m, _, x: x + state[key], functools.partial(state.__setitem__, key)

    return place


class Lookup:
    """Only its special methods name its data."""

    def __init__(self, vectors):
        self._cells = {key: types.SimpleNamespace(held=each) for key, each in vectors.items()}

    def __getitem__(self, key):
        return self._cells[key].held

    def __setitem__(self, key, vector):
        self._cells[key].held = vector


def under_a_computed_name(vector):
    lists, layer = types.SimpleNamespace(layer_0=[vector]), 0

    def hook(module, _, x):
        return x + getattr(lists, f"layer_{layer}")[0]

    return hook, functools.partial(lists.layer_0.__setitem__, 0)


def under_another_key(vector):
    def move(_):
        state[2] = state.pop(1)

    state = {1: vector}
    return lambda m, _, x: x + state[1] if 1 in state else x, move


def in_a_module_that_a_class_holds(vector):
    class Holder:
        probe = torch.nn.ParameterList([vector])

    return lambda m, _, x: x + Holder.probe[0], functools.partial(Holder.probe.__setitem__, 0)


PLACES = {
    "class": in_attribute_of(lambda: type("Holder", (), {})),
    "python_module": in_attribute_of(lambda: types.ModuleType("settings")),
    "slots": in_attribute_of(lambda: Slotted(None)),
    "a_key_that_modules_have": in_mapping(dict, "forward"),
    "user_dict": in_mapping(collections.UserDict),
    "special_methods": in_mapping(Lookup),
}
for each in (
    *(in_a_partials_keywords, in_a_partials_parameter, in_a_list_of_namespaces, in_a_deque),
    *(under_a_computed_name, under_another_key, in_a_module_that_a_class_holds),
):
    PLACES[each.__name__] = each


@pytest.mark.parametrize("place", PLACES)
def test_a_hooks_tensor_is_followed_wherever_it_lies(llama, captures, place):
    vector = torch.linspace(-3, 3, 32, device=llama.device)
    hook, replace = PLACES[place](vector.clone())
    hf.enable(llama, trust=True).model.norm.register_forward_hook(hook)
    generate(llama)
    captures.clear()
    before = generate(llama)
    assert not captures
    replace(-vector)
    assert_same(after := generate(llama), plain_in_place(llama))
    assert captures and hf.info(llama).graph and not torch.equal(before, after)


def test_data_that_is_attached_to_a_module_for_a_hook(llama, captures):
    norm = hf.enable(llama, trust=True).model.norm
    norm.shifts = collections.deque([Slotted(0.0)])
    norm.register_forward_hook(lambda module, _, x: x + module.shifts[0].vector)
    generate(llama)
    captures.clear()
    norm.shifts[0].vector = 2.0
    assert_same(generate(llama), plain_in_place(llama))
    assert captures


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
