"""What `enable` runs on our kernels, and that any module which differs keeps its own forward."""

import copy
import threading

import pytest

from ..support.models import available, build, torch, transformers
from .compare import DICT, generate, hf, no_fallback, plain, pool_of
from .loaded import distance, plain_in_place, replayed_logits
from .test_checkpoints import CHAT

WHOLE = ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "olmo2", "smollm3"]
LAYER = "model.layers.1"


@pytest.fixture(autouse=True)
def _graphs(captures):
    """Lets the CPU take the graphs' path."""


def with_random_norms(model):
    """New norms have weights that change nothing, and new biases are zero."""
    torch.manual_seed(0)
    for each in model.parameters():
        if each.dim() == 1:
            each.data.normal_(0.5, 0.3)
    return model


def launches(model):
    """Counts torch's operations and our calls in one step, leaving out views and allocations."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from cupydecode import layers

    seen, workspace = [], pool_of(model).idle[-1]

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.extend([] if operation.is_view else [str(operation)])
            return operation(*args, **kwargs or {})

    def counted(name, function):
        def call(*args, **kwargs):
            seen.append(name)
            with torch._C._DisableTorchDispatch():
                return function(*args, **kwargs)

        return call

    workspace.lengths.zero_()
    ids = torch.ones_like(workspace.lengths)[:, None]
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), Counter():
        for name in layers.__all__:
            patch.setattr(layers, name, counted(name, getattr(layers, name)))
        workspace.forward(ids)
    return seen


@pytest.mark.parametrize("kind", WHOLE)
def test_whole_layers_are_fused(torch_device, kind):
    changes = {"no_rope_layers": [1, 0]} if kind == "smollm3" else {}
    changes |= {"partial_rotary_factor": 0.5} if kind == "phi3" else {}
    model = hf.enable(with_random_norms(build(kind, torch_device, **changes)))
    replayed_logits(model)
    assert "Fused: model.layers.* (2), model.norm, lm_head." in str(hf.info(model))

    seen = launches(model)
    first, last = seen.index("linear"), len(seen) - seen[::-1].index("linear")
    norms = {"gemma2": 2, "gemma3_text": 2, "olmo2": 4}.get(kind, 0)
    layer = ["linear"] * 4 + ["rotate_and_store", "attend"] + ["rms_norm"] * norms
    assert sorted(seen[first:last]) == sorted([*layer, *layer, "rms_norm", "linear"])


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("gpt2", ["transformer.h.0.attn", "lm_head"]),
        ("t5", ["decoder.block.0.layer.0.SelfAttention", "decoder.block.0.layer.1.layer_norm"]),
        ("whisper", ["model.decoder.layers.0.encoder_attn", "model.decoder.layers.0.fc1"]),
        ("qwen3_moe", [LAYER, f"{LAYER}.mlp.experts", f"{LAYER}.self_attn.q_norm"]),
    ],
)
def test_any_other_model_gets_the_pieces_that_fit(torch_device, kind, names):
    model = hf.enable(with_random_norms(build(kind, torch_device)))
    replayed_logits(model)
    assert {*names} <= {*hf.info(model).fused}


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu"])
def test_activations_are_told_apart(torch_device, kind, activation):
    model = hf.enable(build(kind, torch_device, hidden_act=activation, initializer_range=0.2))
    replayed_logits(model, tolerance=1e-5)
    name = f"{LAYER}.mlp" + ".experts" * (kind != "llama")
    assert (name in hf.info(model).fused) == (activation != "quick_gelu")


def test_no_weight_is_copied_and_the_model_is_unchanged(torch_device):
    model = hf.enable(build("phi3", torch_device))
    before = replayed_logits(model)
    with_random_norms(model).model.layers[1].mlp.gate_up_proj.weight.data.mul_(-1)
    captured = hf.info(model).captures
    assert distance(replayed_logits(model), before) > 0.1 and hf.info(model).captures == captured
    assert not any("_cupydecode_attend" in vars(each) for each in model.modules())


def test_fuse_can_be_turned_off(torch_device):
    model = hf.enable(build("llama", torch_device), fuse=False)
    for each in model, copy.deepcopy(model):
        replayed_logits(each)
        assert hf.info(each).fused == () and not {"linear", "attend"} & {*launches(each)}
    with pytest.raises(TypeError, match="fuse must be True or False"):
        hf.enable(model, fuse="no")


@pytest.mark.parametrize("rows", [1, 9, 40])
def test_few_tokens_and_many(torch_device, rows):
    model = hf.enable(with_random_norms(build("qwen3", torch_device, attention_bias=True)))
    ids = torch.randint(3, 30, (rows, 4), device=torch_device)
    for more in {}, {"prompt_lookup_num_tokens": 3}:
        with no_fallback():
            found = generate(model, input_ids=ids, attention_mask=None, **more)
        assert torch.equal(found, plain(model, input_ids=ids, attention_mask=None))
    assert LAYER in hf.info(model).fused


def changed_class(module, forward):
    """Gives the module a subclass of the same name, whose `forward` gets the old one first."""
    base = type(module)

    def method(self, *args, **kwargs):
        return forward(lambda *a, **k: base.forward(self, *a, **k), self, *args, **kwargs)

    module.__class__ = type(base.__name__, (base,), {"forward": method})


def swapped_angles(own, _, position_embeddings, **arguments):
    return own(position_embeddings=position_embeddings[::-1], **arguments)


def edited_mask(own, _, attention_mask, **arguments):
    return own(attention_mask=copy.copy(attention_mask), **arguments)


# Each names a part of the layer, and gives it a forward that differs little, or only at times.
CHANGES = {
    "a scale near 1": ("mlp", lambda own, _, x: own(x) * 1.002),
    "a clamp that random inputs miss": ("mlp", lambda own, _, x: own(x).clamp(max=1e4)),
    "a parameter that is zero": ("mlp", lambda own, self, x: own(x) + self.shift),
    "code for one layer": ("self_attn", lambda own, self, **k: self.layer_idx == 1 and own(**k)),
    "code for one device": ("mlp", lambda own, _, x: own(x) * (1 if x.device.type else 2)),
    "code for one batch size": ("mlp", lambda own, _, x: own(x) * (2 if len(x) == 3 else 1)),
    "a wide soft cap": ("mlp", lambda own, _, x: torch.tanh(own(x) / 6e4) * 6e4),
    "swapped angles": ("self_attn", swapped_angles),
    "an edited mask": ("self_attn", edited_mask),
    "another eps": ("input_layernorm", lambda own, _, x: own(x * 1.05)),
    "a norm that centres": ("input_layernorm", lambda own, _, x: own(x - x.mean(-1, keepdim=True))),
    "a norm of heads": ("self_attn.q_norm", lambda own, _, x: own(x) + x.mean(-2, keepdim=True)),
    "another product": ("mlp.up_proj", lambda own, _, x: own(x) + 1),
    "a scaled residual": ("", lambda own, _, x, **k: own(x, **k) + 0.01 * x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_module_that_differs_keeps_its_own_forward(torch_device, change):
    model = with_random_norms(build("qwen3", torch_device, from_hub=False))
    path, forward = CHANGES[change]
    module = model.get_submodule(name := f"{LAYER}.{path}".rstrip("."))
    shift = torch.nn.Parameter(torch.zeros(32, device=torch_device))
    if "parameter" in change:
        module.shift = shift
    changed_class(module, forward)
    replayed_logits(hf.enable(model, trust=True))
    shift.data.fill_(1)
    replayed_logits(model)

    own = pool_of(model).idle[-1].model.get_submodule(name)
    verdicts = getattr(own.forward, "_verdicts", {})
    assert not any(verdicts.values()) and (name not in hf.info(model).fused or path == "self_attn")
    assert name.replace(".1", ".0") in hf.info(model).fused


@pytest.mark.parametrize(
    "path", ["input_layernorm", "self_attn", "self_attn.k_proj", "self_attn.k_norm", "mlp.act_fn"]
)
def test_a_hook_inside_a_layer_still_runs(torch_device, path):
    def hook(module, inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        first[:, 0] += steering  # This picks a head of Gemma's keys, and elsewhere a token.

    model, steering = build("gemma3_text", torch_device), torch.zeros((), device=torch_device)
    model.get_submodule(f"{LAYER}.{path}").register_forward_hook(hook)
    before = replayed_logits(hf.enable(model, trust=True))
    steering.fill_(1)
    assert distance(replayed_logits(model), before) > 1e-3


def test_modules_that_differ_in_a_buffer_are_checked_apart(torch_device):
    class Steered(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) if self.shift is None else super().forward(x) + self.shift

    model = build("llama", torch_device, from_hub=False)
    for layer, shift in zip(model.model.layers, [None, torch.ones(32)], strict=True):
        layer.mlp.__class__ = Steered
        layer.mlp.register_buffer("shift", shift)
    replayed_logits(hf.enable(model.to(torch_device), trust=True))
    assert [f"model.layers.{i}.mlp" in hf.info(model).fused for i in (0, 1)] == [True, False]


def test_a_module_with_its_own_call_is_called(torch_device):
    class Doubled(torch.nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = build("llama", torch_device)
    model.model.layers[1].mlp.up_proj.__class__ = Doubled
    replayed_logits(hf.enable(model, trust=True))


@pytest.mark.parametrize(("kind", "path"), [("llama", "q_proj"), ("olmo2", "q_norm")])
def test_a_tensor_that_a_hook_returns_is_not_written(torch_device, kind, path):
    model, mean = build(kind, torch_device), torch.ones(32, device=torch_device)
    module = model.get_submodule(f"{LAYER}.self_attn.{path}")
    module.register_forward_hook(lambda module, inputs, output: mean.expand_as(output))
    replayed_logits(hf.enable(model, trust=True))
    generate(model, input_ids=torch.tensor([[5, 6]], device=torch_device), attention_mask=None)
    assert (mean == 1).all()


def test_cross_attention_that_is_computed_anew_runs_eagerly(torch_device):
    def recomputing(own, self, *args, **kwargs):
        (cache,) = (each for each in kwargs.values() if hasattr(each, "is_updated"))
        if cache.is_updated.get(0) and cache.cross_attention_cache.layers[0].is_compileable:
            cache.is_updated[0] = False
        return own(*args, **kwargs)

    model = build("bart", torch_device)
    expected = generate(model)
    changed_class(model.model.decoder.layers[0].encoder_attn, recomputing)
    with pytest.warns(UserWarning, match="computes the keys of its cross-attention anew"):
        assert torch.equal(generate(hf.enable(model, trust=True)), expected)


def test_enable_starts_compiling(monkeypatch, torch_device):
    if torch_device == "cpu":
        pytest.skip("there is nothing to compile")
    from cupydecode._runtime import cuda

    def load(kernel, entry, context):
        loaded[entry] = threading.current_thread().name, usual(kernel, entry, context)
        return loaded[entry][1]

    loaded, usual, model = {}, cuda._load, build("llama", torch_device, dtype=torch.float16)
    hf._precompile.start.cache_clear()
    monkeypatch.setattr(cuda, "_load", load)
    hf.enable(model)
    for each in threading.enumerate():
        if each.name.startswith("cupydecode"):
            each.join()
    ahead = {entry for entry, (thread, _) in loaded.items() if thread.startswith("cupydecode")}
    cuda._launch_config.cache_clear()
    loaded.clear()
    generate(model)
    assert len(loaded) > 4 and loaded.keys() <= ahead


def test_lora_keeps_its_own_products(torch_device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj", "o_proj", "up_proj"])
    model = hf.enable(peft.get_peft_model(build("llama", torch_device), config).eval())
    before = replayed_logits(model)
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # These start as zeros.
            weight.data.normal_()
    assert distance(replayed_logits(model), before) > 0.1
    assert {LAYER, f"{LAYER}.mlp.down_proj"} <= {*hf.info(model).fused}


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "olmo2"])
@pytest.mark.parametrize("in_float32", ["nothing", "norms", "all"])
def test_autocast(torch_device, kind, in_float32):
    model = hf.enable(with_random_norms(build(kind, torch_device, initializer_range=0.1)))
    for name, module in model.named_modules():
        if in_float32 != "all":
            module.to(torch.float32 if in_float32 == "norms" and "norm" in name else torch.bfloat16)
    with torch.autocast(torch_device, torch.bfloat16):
        replayed_logits(model, tolerance=0.05)
    # Of these norms, only Llama's gives its output the dtype of its weight.
    gets_float32 = in_float32 == "all" or (in_float32, kind) == ("norms", "llama")
    assert (f"{LAYER}.mlp" in hf.info(model).fused) != gets_float32


def errors_in(dtype, model, inputs, count):
    """Returns the errors of our logits and of plain generate's, along the same random text."""
    torch.manual_seed(0)
    rows, start = inputs["input_ids"].shape
    text = torch.randint(3, min(model.config.vocab_size, 3000), (rows, count))

    def logits(each):
        def allowed(row, ids):
            return [int(text[row, len(ids) - start])]

        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        options |= DICT | {"output_logits": True, "prefix_allowed_tokens_fn": allowed}
        return torch.stack(each.generate(**inputs, **options).logits[1:])

    exact = logits(model.to(dtype).float())
    with no_fallback():
        ours = logits(hf.enable(model.to(dtype)))
    assert LAYER in hf.info(model).fused
    return [float((each - exact).norm()) for each in (ours, plain_in_place(model, logits))]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2"])
def test_logits_are_as_near_float32s_as_plain_ones(torch_device, kind, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    model = with_random_norms(build(kind, torch_device, **sizes, initializer_range=0.1))
    inputs = {"input_ids": torch.randint(3, 30, (6, 3), device=torch_device)}
    ours, theirs = errors_in(getattr(torch, dtype), model, inputs, 24)
    assert ours < 1.1 * theirs


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_so_are_those_of_real_weights(torch_device, dtype):
    if torch_device == "cpu":
        pytest.skip("it is the kernels' rounding that counts")
    name = available(CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, device_map=torch_device)
    prompts = ["The sea is", "Once there was", "If you add", "She did not"]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompts, return_tensors="pt")
    ours, theirs = errors_in(getattr(torch, dtype), model, inputs.to(torch_device), 64)
    print(f"The error is {ours / theirs:.2f} times plain generate's.")
    assert ours < 1.1 * theirs
