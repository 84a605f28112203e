"""Quantised weights replay where their kernels can be captured, and never from stale memory."""

import copy
import gc
import tempfile
import weakref

import pytest

from ..support.models import build, torch, transformers
from .compare import DICT, assert_same, generate, hf, pool_of
from .loaded import distance, plain_in_place, replayed_logits

pytestmark = pytest.mark.usefixtures("captures")
ROUNDING = 0.03  # Two ways of rounding in bfloat16 stay within this `distance`.
# torchao would take a matrix of 128 x 128 for one that is quantised in blocks.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.08}


def torchao_config(name, **settings):
    if name != "FqnToConfig":
        settings["set_inductor_config"] = False  # It would turn TF32 on for all later tests.
    return getattr(pytest.importorskip("torchao.quantization"), name)(**settings)


def torchao(name, **settings):
    return lambda: transformers.TorchAoConfig(torchao_config(name, **settings))


def bitsandbytes(**settings):
    def config():
        pytest.importorskip("bitsandbytes")
        return transformers.BitsAndBytesConfig(**settings, bnb_4bit_compute_dtype=torch.bfloat16)

    return config


CONFIGS = {
    "int8": torchao("Int8WeightOnlyConfig"),
    "int4": torchao("Int4WeightOnlyConfig", group_size=32, int4_packing_format="tile_packed_to_4d"),
    "fp8": torchao("Float8WeightOnlyConfig"),
    "fp8_activations": torchao("Float8DynamicActivationFloat8WeightConfig"),
    "fp4": bitsandbytes(load_in_4bit=True),
    "nf4": bitsandbytes(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "int8_activations": torchao("Int8DynamicActivationInt8WeightConfig"),
    "8_bits": bitsandbytes(load_in_8bit=True),
}


def load(name, device):
    if name in ("int4", "fp8_activations") and (
        device == "cpu" or torch.cuda.get_device_capability() < (8, 9)
    ):
        pytest.skip(f"{name} needs a recent GPU")
    return load_with(CONFIGS[name](), "llama", device)


def load_with(config, kind, device, **options):
    options |= {"quantization_config": config, "dtype": torch.bfloat16, "device_map": device}
    with tempfile.TemporaryDirectory() as folder:
        build(kind, from_hub=False, **SIZES).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # Some CPUs would repack the weights.
            module.support_avx512bf16_for_cpu = False
    return hf.enable(model)


def scale_of(layer):
    """Returns the object that holds a layer's scales, and their name."""
    if state := getattr(layer.weight, "quant_state", None):
        return state.state2 if state.nested else state, "absmax"
    return layer.weight, "scale" if hasattr(layer.weight, "scale") else "scale_and_zero"


@pytest.mark.parametrize("name", ["int8", "int4", "fp8", "fp8_activations", "fp4", "nf4"])
def test_a_graph_follows_the_weights_and_scales(torch_device, captures, name):
    def captures_anew():
        captures.clear()
        seen.append(replayed_logits(model, tolerance))
        assert distance(*seen[-2:]) > 2 * tolerance
        return bool(captures)

    # FP8 activations have 3 bits of precision, so a small difference can change their rounding.
    model, tolerance = load(name, torch_device), 0.15 if name == "fp8_activations" else ROUNDING
    seen, (first, second) = [replayed_logits(model, tolerance)], model.model.layers
    owner, attribute = scale_of(first.mlp.down_proj)
    old = getattr(owner, attribute).mul_(-16)
    assert not captures_anew()
    setattr(owner, attribute, -old)  # The old scales stay alive, so only a check can notice this.
    assert captures_anew()
    first.mlp.down_proj.weight = copy.deepcopy(second.mlp.down_proj.weight)
    assert captures_anew()


@pytest.mark.parametrize("name", ["int8", "nf4"])
def test_the_graphs_go_with_the_weights(torch_device, name):
    model = load(name, torch_device)
    layer = model.model.layers[0].mlp.down_proj
    generate(model)
    (owner, attribute), weights = scale_of(layer), pool_of(model).versions[0].snapshot.storages()
    assert getattr(owner, attribute).untyped_storage() in weights  # A call holds these.
    del weights
    setattr(owner, attribute, getattr(owner, attribute).clone())
    assert not hf.info(model).bytes_held

    generate(model)
    scales = weakref.ref(getattr(owner, attribute).untyped_storage())
    del owner
    layer.weight, layer.quant_state = copy.deepcopy(layer.weight), None
    gc.collect()
    assert scales() is None and not hf.info(model).bytes_held


@pytest.mark.parametrize("name", ["int8", "nf4"])
def test_lora_on_quantised_weights(torch_device, captures, name):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=16)
    adapted = peft.get_peft_model(load(name, torch_device), config).eval()
    first = replayed_logits(adapted, ROUNDING)
    with adapted.disable_adapter():
        assert distance(replayed_logits(adapted, ROUNDING), first) > 0.2
    captures.clear()
    assert torch.equal(replayed_logits(adapted, ROUNDING), first) and not captures
    adapted.merge_adapter()  # This quantises the weights again.
    replayed_logits(adapted, ROUNDING)


def test_a_quantizer_that_can_be_compiled(torch_device):
    """Gemma's quantizer has modules of its own, and takes only weights that are quantised."""
    model = build("llama", from_hub=False)
    config = transformers.utils.quantization_config.GemmaQuantizationConfig(num_bits=8)
    weights = model.state_dict()
    for name in [each for each in weights if each.endswith("proj.weight")]:
        weights[name] = (weights[name] * 64).round().to(torch.int8)
        weights[f"{name}_scale"] = torch.full((len(weights[name]), 1), 1 / 64)
        for side in ("input", "output"):
            weights[name.replace("weight", f"{side}_activation_scale")] = torch.tensor(0.0)
    model.config.quantization_config = config
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict=weights)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=torch_device)
    assert model.model.layers[0].mlp.down_proj.weight.dtype == torch.int8
    replayed_logits(hf.enable(model), 1e-3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("8_bits", "bitsandbytes in 8 bits"), ("int8_activations", "int8 activations")],
)
def test_kernels_that_read_on_the_host(torch_device, name, cause):
    model = hf.enable(load(name, torch_device), trust=True)
    with pytest.warns(UserWarning, match=f"without a CUDA graph, because .*{cause}"):
        assert_same(generate(model), plain_in_place(model))


def with_quantised_experts(device, implementation):
    """Quantises only the second layer's experts."""
    names = {r"re:.*1\.mlp\.experts\.(gate_up|down)_proj": torchao_config("Float8WeightOnlyConfig")}
    config = transformers.TorchAoConfig(torchao_config("FqnToConfig", fqn_to_config=names))
    return load_with(config, "qwen3_moe", device, experts_implementation=implementation)


def test_quantised_experts_in_a_loop(torch_device):
    model = with_quantised_experts(torch_device, "eager")
    with pytest.warns(UserWarning, match="its quantised experts run on eager"):
        assert_same(generate(model), plain_in_place(model))


def test_quantised_experts_in_a_grouped_product(torch_device):
    if torch_device == "cpu" or torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("the grouped product reads its offsets on the host")
    model = with_quantised_experts(torch_device, "grouped_mm")
    # Without beams, older releases of transformers change to a product that torchao lacks.
    options = DICT | {"num_beams": 2, "output_logits": True}
    generate(model, **options)
    ours, theirs = generate(model, **options), plain_in_place(model, **options)
    assert (
        hf.info(model).graph and distance(ours.logits[1][None], theirs.logits[1][None]) < ROUNDING
    )
