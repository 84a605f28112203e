"""Whatever changes in a model, between calls or during one, the tokens are plain generate's."""

import copy
import functools
import inspect
import sys
import types
import warnings
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..support.models import VOCAB, build, tiny, tiny_batch, torch, transformers
from .compare import (
    CACHE,
    DICT,
    ENDS,
    assert_same,
    generate,
    hf,
    keys_and_values,
    no_fallback,
    plain,
)

pytestmark = pytest.mark.usefixtures("captures")
enable = hf.enable


def in_place(model):
    model.lm_head.weight.data.neg_()


def new_storage(model):
    model.lm_head.weight.data = -model.lm_head.weight.data


def new_parameter(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


def new_module(model):
    model.model.layers[1].mlp = torch.nn.Sequential(model.model.layers[1].mlp, torch.nn.Tanh())


def new_setting(model):
    model.model.layers[0].self_attn.scaling *= -1


def new_class(model):
    model.model.layers[0].mlp.act_fn.__class__ = torch.nn.Tanh


def fewer_layers(model):
    model.config.num_hidden_layers = 1


def moved(model):
    device = model.device
    model.to("cpu", torch.float64).to(device, torch.float32)
    in_place(model)


@pytest.mark.parametrize(
    "change",
    [in_place, new_storage, new_parameter, new_module, new_setting, new_class, fewer_layers, moved],
)
def test_a_changed_model_meets_no_stale_graph(torch_device, captures, change):
    model = enable(build("llama", torch_device, from_hub=change is not new_class))
    before = generate(model)
    generate(model)
    captures.clear()
    change(model)
    with no_fallback():
        assert_same(generate(model), plain(model))
    assert not torch.equal(plain(model), before)
    assert bool(captures) == (change is not in_place)


def test_a_module_that_is_freed_before_its_successor_is_made(model):
    for _ in range(3):  # Python often gives the new module the id of the old one.
        del model.lm_head
        model.lm_head = torch.nn.Linear(32, VOCAB, device=model.device)
        assert_same(generate(model), plain(model))


def test_hooks_that_change_no_value_keep_the_graph(model):
    model.enable_input_require_grads()
    model(**tiny_batch(model), output_hidden_states=True)
    with no_fallback():
        assert_same(generate(model), plain(model))


def test_what_no_step_reads_keeps_the_graph(model):
    model.logger = Counting  # Modeling files have a global of this name.
    # accelerate's unwrap_model leaves such a method behind.
    model.forward = types.MethodType(inspect.unwrap(type(model).forward), model)
    with no_fallback():
        assert_same(generate(model), plain(model))


def test_a_class_that_is_patched_later(model, monkeypatch):
    monkeypatch.setattr(type(model.model.norm), "forward", lambda module, hidden: -hidden)
    with pytest.warns(UserWarning, match="LlamaRMSNorm.forward is replaced by code from tests"):
        assert_same(generate(model), plain(model))


def test_a_patch_of_the_call_of_every_module(model, monkeypatch):
    def negated(module, *args, **kwargs):
        output = usual(module, *args, **kwargs)
        return -output if isinstance(module, torch.nn.Embedding) else output

    usual = torch.nn.Module._call_impl
    monkeypatch.setattr(torch.nn.Module, "_call_impl", negated)
    with pytest.warns(UserWarning, match="_call_impl is replaced by code from tests"):
        assert_same(generate(model), plain(model))


def test_modules_that_swap_names_but_keep_their_order(model):
    members = model.model.layers[0].mlp._modules
    swap = {"gate_proj": "up_proj", "up_proj": "gate_proj"}
    renamed = {swap.get(name, name): members.pop(name) for name in list(members)}
    members.update(renamed)
    assert_same(generate(model), plain(model))


@pytest.mark.parametrize("make", [lambda: torch.eye(3).to_sparse(), torch.nn.UninitializedBuffer])
def test_a_buffer_without_storage(model, make):
    expected = generate(model)
    model.register_buffer("unread", make())
    with pytest.warns(UserWarning, match="it holds a sparse or uninitialised tensor"):
        assert_same(generate(model), expected)


def test_a_dictionary_whose_keys_are_tensors(model):
    model.masks = {torch.ones(2): 1}
    expected = generate(model)
    model.masks[torch.ones(2)] = model.masks.popitem()[1]
    assert_same(generate(model), expected)


def test_adapters(model, captures):
    peft = pytest.importorskip("peft")

    def check():
        with no_fallback():
            sequences = generate(adapted)
        assert_same(sequences, generate(adapted, custom_generate=hf.decode))
        return sequences.tolist()

    base = generate(model).tolist()
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    adapted = enable(peft.get_peft_model(model, config).eval())
    first = check()
    with adapted.disable_adapter():
        assert check() == base != first
    adapted.add_adapter("second", config)
    adapted.set_adapter("second")
    assert check() not in (base, first)
    adapted.merge_adapter()
    check()
    captures.clear()
    check()
    assert not captures


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return hidden


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)


def hooked_by_transformers(model):
    from transformers.integrations.neftune import activate_neftune

    activate_neftune(model, 5.0)


def own_attention(model):
    def attention(module, query, *args, **kwargs):
        return transformers.AttentionInterface()["sdpa"](module, -query, *args, **kwargs)

    transformers.AttentionInterface.register("negated", attention)
    model.set_attn_implementation("negated")


def own_experts(model):
    model.config._experts_implementation = "mine"


def quantised(model):
    model.config.quantization_config = {"quant_method": "fp8"}  # It has only trusted modules.


def stray_window(model):
    model.config.sliding_window = 4


def patched(model):
    model.model.norm.forward = lambda hidden: -hidden


def foreign(model):
    model.model.norm = Counting()


def dynamic_rope(model):
    model.config.rope_parameters["rope_type"] = "dynamic"


def own_helper(model):
    usual = type(model)._update_model_kwargs_for_generation
    model._update_model_kwargs_for_generation = types.MethodType(
        lambda *args, **kwargs: usual(*args, **kwargs), model
    )


class Scale(float):
    """A subclass of float could run its own Python in each product."""


def own_setting(model):
    model.model.layers[0].self_attn.scaling = Scale(-1)


def dropout(model):
    model.model.norm = torch.nn.Sequential(model.model.norm, torch.nn.Dropout(1.0))


def dispatched(model):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(model.lm_head, hooks.ModelHook())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (hooked, "lm_head has a forward hook"),
        (hooked_by_transformers, "embed_tokens has a forward hook"),
        (own_attention, "attention, negated"),
        (own_experts, "experts run on mine"),
        (quantised, "quantised"),
        (stray_window, "sliding window"),
        (patched, "model.norm.forward is replaced"),
        (foreign, "model.norm is a Counting from tests"),
        (dynamic_rope, "rotary"),
        (own_helper, "_update_model_kwargs_for_generation"),
        (own_setting, "scaling is replaced by code from tests"),
        (dropout, "dropout or other noise in training mode. Call model.eval"),
        (dispatched, "accelerate moves the inputs or weights of lm_head"),
    ],
)
def test_what_cannot_be_trusted_runs_eagerly_with_one_warning(model, change, cause):
    change(model)
    with pytest.warns(UserWarning, match=f"without a CUDA graph, because .*{cause}"):
        assert_same(generate(model), plain(model))
    with no_fallback():
        generate(model)


def negated(function):
    """Negates the function's result, and counts its calls, which a replay would not do."""

    @functools.wraps(function)
    def patch(*args, **kwargs):
        patch.calls += 1
        result = function(*args, **kwargs)
        return (-result[0], *result[1:]) if isinstance(result, tuple) else -result

    patch.calls = 0
    return patch


def modeling_file(model):
    return sys.modules[type(model).__module__]


# For each name to patch, this gives a kind of model and a function that finds the name's owner.
PATCHES = {
    "apply_rotary_pos_emb": ("llama", modeling_file),
    "rotate_half": ("gemma2", modeling_file),
    "eager_attention_forward": ("gemma2", modeling_file),
    "repeat_kv": ("gemma2", modeling_file),
    "linear": ("llama", lambda model: torch.nn.functional),
    "scaled_dot_product_attention": ("llama", lambda model: torch.nn.functional),
    "rsqrt": ("gemma2", lambda model: torch),
    "update": ("llama", lambda model: transformers.DynamicLayer),
    "_norm": ("gemma2", lambda model: model.model.norm),  # This patches only one module.
    "compute_bias": ("t5", lambda model: type(model.decoder.block[0].layer[0].SelfAttention)),
}


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_patch_runs_at_every_step(torch_device, monkeypatch, name, has_graphs):
    kind, owner = PATCHES[name]
    model = enable(build(kind, torch_device, from_hub=name != "rotate_half"))
    if has_graphs:
        generate(model)
    with monkeypatch.context() as patching:
        patching.setattr(owner(model), name, patch := negated(getattr(owner(model), name)))
        expected, calls = plain(model), patch.calls
        with pytest.warns(UserWarning, match=f"({name} is replaced by|runs) code from tests"):
            assert_same(generate(model), expected)
    assert patch.calls == 2 * calls > 0 and not hf.info(model).graph
    with no_fallback():
        assert_same(generate(model), plain(model))
    assert hf.info(model).graph


class Negation(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return -x


@pytest.mark.parametrize("how", ["mock", "partial", "no_grad", "exec", "autograd"])
def test_a_patch_in_disguise(model, monkeypatch, how):
    file = modeling_file(model)
    exec("def patch(x): return x", vars(file), made := {})
    patches = {
        "mock": mock.Mock(side_effect=torch.neg),
        "partial": functools.partial(lambda x: x),
        "no_grad": torch.no_grad()(lambda x: x),
        "exec": made["patch"],
        "autograd": Negation.apply,
    }
    monkeypatch.setattr(file, "rotate_half", patches[how])
    with pytest.warns(UserWarning, match="rotate_half is replaced"):
        assert_same(generate(model), plain(model))


def test_known_code_in_a_new_place_is_captured_anew(torch_device, monkeypatch, captures):
    model = enable(build("llama", torch_device, from_hub=False))
    before = generate(model)
    captures.clear()
    monkeypatch.setattr(type(model.model.norm), "forward", torch.nn.Tanh.forward)
    with no_fallback():
        assert_same(generate(model), plain(model))
    assert captures and not torch.equal(plain(model), before)


@pytest.mark.parametrize("registry", ["_global_mapping", "_local_mapping"])
@pytest.mark.parametrize("is_trusted", [False, True])
def test_another_sdpa_is_registered(model, monkeypatch, registry, is_trusted):
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    other = (
        modeling_file(model).eager_attention_forward if is_trusted else negated(functions["sdpa"])
    )
    monkeypatch.setitem(getattr(functions, registry), "sdpa", other)
    options = {"attention_mask": tiny_batch(model)["attention_mask"]}
    with pytest.warns(UserWarning, match="its attention, sdpa, runs code from"):
        assert_same(generate(model, **options), plain(model, **options))


def with_adapters(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    adapted = peft.get_peft_model(model, config)
    adapted.add_adapter("second", config)
    return adapted.eval()


def test_a_number_on_the_host_is_written_in_place(model):
    adapted, scale = with_adapters(model), torch.tensor(8.0)
    for module in adapted.modules():
        if hasattr(module, "lora_A"):
            module.scaling["default"] = scale
    results = []
    for value in (8.0, -8.0):
        scale.data.fill_(value)
        with no_fallback():
            results.append(generate(adapted))
        assert_same(results[-1], generate(adapted, custom_generate=hf.decode))
    assert not torch.equal(*results)


def test_a_criterion_sets_another_adapter(model):
    def switch(ids, scores):
        adapted.set_adapter("second" if ids.shape[1] >= 9 else "default")
        return torch.zeros_like(ids[:, 0], dtype=torch.bool)

    def run(**options):
        adapted.set_adapter("default")
        return generate(adapted, **options)

    adapted = with_adapters(model)
    unswitched = run()
    with pytest.warns(UserWarning, match="changed the model during the call"):
        ours = run(stopping_criteria=[switch])
    hf.disable(adapted)
    assert_same(ours, run(stopping_criteria=[switch]))
    assert not torch.equal(ours, unswitched)


def test_a_criterion_that_holds_the_cache(model):
    def run(model):
        def prune(ids, scores):
            cache.layers[0].values[:, :, -1] = 0
            return torch.full_like(ids[:, 0], cache.get_seq_length() > 10, dtype=torch.bool)

        cache = transformers.DynamicCache(config=model.config)
        return generate(model, past_key_values=cache, stopping_criteria=[prune])

    with no_fallback():
        cache = transformers.DynamicCache(config=model.config)
        generate(model, past_key_values=cache, logits_processor=[lambda ids, scores: scores])
    with pytest.warns(UserWarning, match="refers to the cache"):
        ours = run(model)
    hf.disable(model)
    assert_same(ours, run(model))


def test_a_mode_that_sees_each_operation(model):
    class Counter(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.nn.functional.embedding
            return function(*args, **kwargs or {})

    with pytest.warns(UserWarning, match="Counter sees each"), Counter() as mode:
        generate(model)
    assert mode.count == 9
    with no_fallback(), torch.device(model.device):
        generate(model)


def last_norm(model):
    return [each for each in model.get_decoder().modules() if "Norm" in type(each).__name__][-1]


def fresh_weight(model):
    last_norm(model).weight = torch.nn.Parameter(-last_norm(model).weight)


CHANGES = [
    lambda model: None,
    lambda model: last_norm(model).weight.data.neg_(),
    fresh_weight,
    lambda model: setattr(last_norm(model), "forward", torch.tanh),
    lambda model: last_norm(model).register_forward_hook(lambda module, inputs, hidden: -hidden),
    lambda model: setattr(last_norm(model), "__class__", torch.nn.Tanh),
    lambda model: model.double().float(),
]


@given(
    kind=st.sampled_from(["llama", "gemma3_text", "gpt2", "t5"]),
    changes=st.dictionaries(st.integers(-1, 12), st.sampled_from(CHANGES), max_size=2),
    place=st.sampled_from(["logits_processor", "stopping_criteria", "beams"]),
    seen=st.booleans(),
    ends=st.sampled_from([None, ENDS[:3]]),
)
def test_random_changes(torch_device, kind, changes, place, seen, ends):
    """Each change comes at its step of the second call, or with -1 before that call."""

    def run(model):
        steps = iter(range(99))

        def change(ids, scores):
            changes.get(next(steps), CHANGES[0])(model)
            return torch.zeros_like(ids[:, 0], dtype=torch.bool) if is_criterion else scores

        options = {"max_new_tokens": 14, "min_new_tokens": None, "eos_token_id": ends}
        options |= {"num_beams": 2} if place == "beams" else DICT if seen else {}
        generate(model, **options, logits_processor=[lambda ids, scores: scores])
        changes.get(-1, CHANGES[0])(model)
        options[place if is_criterion else "logits_processor"] = [change]
        output = generate(model, **options)
        if not isinstance(output, dict):
            return output
        return output.sequences, keys_and_values(output[CACHE])

    is_criterion = place == "stopping_criteria"
    expected = run(copy.deepcopy(tiny(kind, torch_device)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cupydecode.hf runs.*failed")
        warnings.filterwarnings("ignore", "cupydecode.hf runs.*(changed|replaced|hook)")
        assert_same(run(enable(copy.deepcopy(tiny(kind, torch_device)))), expected, 1e-3)


def test_a_processor_that_changes_nothing_keeps_the_graph(model):
    with no_fallback():
        generate(model, logits_processor=[lambda ids, scores: scores * 2])
    assert hf.info(model).graph
