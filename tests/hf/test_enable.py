"""Tests `enable`'s options, copies and interrupts, and what `info` and warnings say."""

import copy
import io
import warnings

import pytest

from ..support.models import HAS_HUB_KERNELS, build, tiny, tiny_batch, torch, transformers
from ..support.tiny_models import tiny_model
from .compare import Streamer, _replay, assert_same, generate, hf, no_fallback, plain, pool_of

pytestmark = pytest.mark.usefixtures("captures")
enable, disable = hf.enable, hf.disable


def test_bad_arguments():
    with pytest.raises(TypeError, match="can generate, got Linear"):
        enable(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="needs graph=True"):
        enable(tiny("gpt2"), graph=False, compile=True)
    with pytest.raises(TypeError, match="max_memory, in bytes, must be an integer"):
        enable(tiny("gpt2"), max_memory="1GiB")
    with pytest.raises(ValueError, match="max_memory"):
        enable(tiny("gpt2"), max_memory=-1)


def test_info(torch_device, captures):
    model = build("llama", torch_device)
    assert "not enabled" in hf.info(model).reason
    assert "not been called" in hf.info(enable(model)).reason
    generate(model)
    info = hf.info(model)
    assert info == hf.Info(True, None, info.fused, len(captures), info.bytes_held)
    assert info.bytes_held and "model.layers.1.mlp.up_proj" in info.fused
    assert str(info).startswith(
        "The last call replayed a CUDA graph.\n"
        f"Fused: model.layers.* (2), model.norm, lm_head.\nCaptures so far: {len(captures)}"
    )
    with pytest.warns(UserWarning, match="use_cache is off. Pass use_cache=True") as seen:
        generate(model, use_cache=False)
    info = hf.info(model)
    assert not info.graph and info.reason in str(seen[-1].message) and info.reason in str(info)
    generate(model, max_new_tokens=1, min_new_tokens=1)
    assert "one new token" in hf.info(model).reason
    generate(enable(model, graph=False))
    assert hf.info(model) == hf.Info(False, "it was enabled with graph=False.", (), 0, 0)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3", "gpt2", "whisper"])
def test_kernels_from_the_hub_keep_the_graph(torch_device, kind):
    if not HAS_HUB_KERNELS:
        pytest.skip("from_pretrained takes no kernels by default")
    model = build(kind, torch_device)
    assert any("_kernel_repo" in vars(module) for module in model.modules())
    expected = generate(model)
    with no_fallback():
        assert_same(generate(enable(model)), expected)
    assert hf.info(model).graph

    swapped = next(each for each in model.get_decoder().modules() if "_kernel_repo" in vars(each))
    swapped.forward = lambda hidden: -hidden
    with pytest.warns(UserWarning, match="forward is replaced by code from tests"):
        assert_same(generate(model), plain(model))


@pytest.mark.parametrize("change", ["class", "forward"])
def test_a_kernel_from_the_hub_hides_a_change(model, monkeypatch, change):
    """Plain generate goes on running the kernel, so the graph must not run the new code."""
    if not HAS_HUB_KERNELS:
        pytest.skip("from_pretrained takes no kernels by default")
    if change == "class":
        model.model.norm.__class__ = torch.nn.Tanh
    else:
        monkeypatch.setattr(type(model.model.norm), "forward", torch.nn.Tanh.forward)
    with pytest.warns(UserWarning, match="in place of a forward that has changed"):
        assert_same(generate(model), plain(model))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_call_of_one_token_builds_nothing_twice(torch_device, captures, monkeypatch, is_hooked):
    model = enable(build("llama", torch_device))
    if is_hooked:
        model.lm_head.register_forward_hook(lambda *_: None)
    options = {"min_new_tokens": None, "sequence_bias": [[[2], 1e3]]}
    expected = plain(model, **options)
    generate(model, **options)
    monkeypatch.delattr(hf._strategies, "Decoder")
    monkeypatch.delattr(_replay.pool.WorkspacePool, "version_of")
    with no_fallback():
        assert_same(generate(model, **options), expected)
    assert hf.info(model).bytes_held
    model.to("cpu", torch.float64)
    assert not hf.info(model).bytes_held


def test_without_a_graph(torch_device, captures):
    model = enable(build("llama", torch_device), graph=False)
    with no_fallback():
        assert_same(generate(model), plain(model))
        assert_same(generate(model, prompt_lookup_num_tokens=2), plain(model))
    assert not captures and not pool_of(model).idle


def test_one_compilation_serves_every_size_of_cache(torch_device, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, model = [], enable(build("llama", torch_device), compile=True)
    compiled = torch.compile(_replay.workspace._logits, backend=backend)
    monkeypatch.setattr(_replay.workspace, "_compiled", lambda: compiled)
    monkeypatch.setattr(_replay.attention, "MIN_KEYS_TO_SPLIT", 8)
    monkeypatch.setattr(_replay.attention, "KEYS_PER_SPLIT", 4)
    options = {"max_new_tokens": 24, "min_new_tokens": 24}
    with no_fallback():
        assert_same(generate(model, **options), plain(model, **options))
    assert len(graphs) == 1 and len(pool_of(model).idle[0].buckets) == 3


@pytest.mark.parametrize("kind", ["bart", "whisper", "gpt2"])
def test_a_decoder_without_its_encoder(torch_device, kind):
    config = copy.deepcopy(tiny(kind).config)
    config.add_cross_attention = kind == "gpt2"
    model = enable(transformers.AutoModelForCausalLM.from_config(config).eval().to(torch_device))
    options = tiny_batch(tiny("gpt2", torch_device)) | {"max_new_tokens": 9}
    is_refused = config.add_cross_attention  # The other two keep no cache for cross-attention.
    with pytest.warns(UserWarning, match="without its encoder") if is_refused else no_fallback():
        ours = model.generate(**options, prompt_lookup_num_tokens=3)
    disable(model)
    assert_same(ours, model.generate(**options))


def test_an_unknown_model_type(torch_device):
    model = enable(tiny_model("GPTNeoForCausalLM", torch_device))
    with pytest.warns(UserWarning, match="model type gpt_neo"):
        assert_same(generate(model, num_beams=2), plain(model, num_beams=2))


@pytest.mark.parametrize(
    "cause", ["do_sample", "MaxTimeCriteria", "assistant_model", "prompt_lookup_num_tokens"]
)
def test_other_modes_run_transformers_loop(model, cause):
    options = {name: rows[:1] for name, rows in tiny_batch(model).items()}
    options |= {"min_new_tokens": None} | {
        "do_sample": {"do_sample": True, "num_beams": 2},
        "MaxTimeCriteria": {"max_time": 0.0, "num_beams": 2},
        "assistant_model": {cause: enable(build("llama", model.device))},
        "prompt_lookup_num_tokens": {cause: 2},
    }[cause]
    if cause == "prompt_lookup_num_tokens":
        model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
    torch.manual_seed(0)
    expected = plain(model, **options)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=f"own loop for {cause}") as seen:
        assert_same(generate(model, **options), expected)
    assert sum("cupydecode" in str(each.message) for each in seen) == 1


def test_saving_copying_and_training(model, captures, tmp_path):
    expected = generate(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(model.device)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    torch.save(model, file := io.BytesIO())
    assert b"cupydecode" not in file.getvalue()
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    captures.clear()
    for other in (loaded, unpickled, copy.deepcopy(model)):
        assert_same(generate(other), expected)
    assert captures  # The deep copy is enabled.

    model.train()(expected, labels=expected).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    with no_fallback():
        assert_same(generate(model), plain(model))
    assert not torch.equal(generate(model), expected)


def test_inference_mode_and_autocast(model):
    for mode in [torch.inference_mode, torch.no_grad] * 2:
        with mode():
            assert_same(generate(model, num_beams=2), plain(model, num_beams=2))
    results = []
    for _ in range(3):
        with torch.autocast(model.device.type, torch.bfloat16), no_fallback():
            results.append(generate(model))
        torch.cuda.empty_cache()
    assert_same(results[1:], results[:2])


def test_an_interrupt_leaves_the_model_usable(model, monkeypatch):
    class Interrupting(Streamer):
        def put(self, ids):
            super().put(ids)
            if len(self.seen) == 5:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(model, streamer=Interrupting())
    assert_same(generate(model), plain(model))


def test_a_newer_transformers_gets_one_warning(monkeypatch):
    monkeypatch.setattr(_replay.call, "NEWEST_TESTED", (5, 0))
    _replay.call.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        enable(enable(build("gpt2")))
    assert sum("tested up to transformers 5.0" in str(each.message) for each in seen) == 1
