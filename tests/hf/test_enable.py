"""An enabled model's life: changes to it, copies, threads, failures and memory."""

import copy
import gc
import io
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import cupydecode
from cupydecode.hf import _attention, _enable, _graphs, _static, _versions, _workspace

from ..backends import require
from ..models import VOCAB, build, tiny, tiny_batch, torch, transformers
from .compare import DICT, Streamer, assert_same, no_fallback

pytestmark = pytest.mark.usefixtures("captures")
enable, disable = cupydecode.hf.enable, cupydecode.hf.disable


def generate(model, **options):
    return model.generate(
        **tiny_batch(model) | {"max_new_tokens": 9, "min_new_tokens": 9} | options
    )


def plain(model, **options):
    twin = copy.deepcopy(model)
    disable(twin)
    return generate(twin, **options)


def idle(model):
    return _enable._STATES[model].replays._idle


@pytest.fixture
def model(torch_device, captures):
    """Enabled, and with graphs."""
    model = enable(build("llama", torch_device))
    generate(model)
    assert captures
    return model


def kept_cache(model):
    stage = idle(model)[0].stage
    if model.device.type == "cpu":  # unlike a graph, its stand-in holds on to the call
        for each in idle(model)[0].stages.values():
            each.graphs.clear()
    return weakref.ref(stage.cache)


def test_disable_restores_the_model_and_frees_its_caches(model):
    cache = kept_cache(model)
    disable(enable(enable(model)))
    disable(model)
    assert type(model) is transformers.LlamaForCausalLM and cache() is None


def test_a_dropped_model_takes_its_caches_along(torch_device):
    model = enable(build("llama", torch_device))
    generate(model)
    held = kept_cache(model), weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert [each() for each in held] == [None, None]


def test_bad_arguments():
    with pytest.raises(TypeError, match="can generate, got Linear"):
        enable(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="needs graph=True"):
        enable(tiny("gpt2"), graph=False, compile=True)


def test_without_a_graph(torch_device, captures):
    model = enable(build("llama", torch_device), graph=False)
    with no_fallback():
        assert_same(generate(model), plain(model))
        assert_same(generate(model, prompt_lookup_num_tokens=2), plain(model))
    assert not captures and not idle(model)


def test_one_compilation_serves_every_size_of_cache(torch_device, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs, model = [], enable(build("llama", torch_device), compile=True)
    compiled = torch.compile(_workspace._logits, backend=backend)
    monkeypatch.setattr(_workspace, "_compiled", lambda: compiled)
    monkeypatch.setattr(_workspace, "MANY_KEYS", 8)
    monkeypatch.setattr(_attention, "MANY_KEYS", 8)
    monkeypatch.setattr(_attention, "PIECE", 4)
    options = {"max_new_tokens": 24, "min_new_tokens": 24}
    with no_fallback():
        assert_same(generate(model, **options), plain(model, **options))
    assert len(graphs) == 1 and len(idle(model)[0].stages) == 4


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
def test_a_changed_model_meets_no_stale_graph(model, captures, change):
    before = generate(model)
    generate(model)
    captures.clear()
    change(model)
    with no_fallback():
        assert_same(generate(model), plain(model))
    assert not torch.equal(plain(model), before)
    assert bool(captures) == (change is not in_place)


def test_a_module_that_is_freed_before_its_successor_is_made(model):
    for _ in range(3):  # Python often gives the new one the same identity
        del model.lm_head
        model.lm_head = torch.nn.Linear(32, VOCAB, device=model.device)
        assert_same(generate(model), plain(model))


def test_hooks_that_change_no_value_keep_the_graph(model):
    model.enable_input_require_grads()
    model(**tiny_batch(model), output_hidden_states=True)
    with no_fallback():
        assert_same(generate(model), plain(model))


def test_a_class_that_is_patched_later(model, monkeypatch):
    monkeypatch.setattr(type(model.model.norm), "forward", lambda module, hidden: -hidden)
    with pytest.warns(UserWarning, match="forward of unknown origin"):
        assert_same(generate(model), plain(model))


def test_adapters(model, captures):
    peft = pytest.importorskip("peft")

    def check():
        with no_fallback():
            sequences = generate(adapted)
        assert_same(sequences, generate(adapted, custom_generate=cupydecode.hf.decode))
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
    model.config.quantization_config = {"quant_method": "fp8"}  # whose modules are transformers'


def stray_window(model):
    model.config.sliding_window = 4


def patched(model):
    model.model.norm.forward = lambda hidden: -hidden


def foreign(model):
    model.model.norm = Counting()


def dynamic_rope(model):
    model.config.rope_parameters["rope_type"] = "dynamic"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (hooked, "lm_head has a forward hook"),
        (hooked_by_transformers, "embed_tokens has a forward hook"),
        (own_attention, "attention, negated"),
        (own_experts, "experts run on mine"),
        (quantised, "quantised"),
        (stray_window, "sliding window"),
        (patched, "model.norm, a LlamaRMSNorm"),
        (foreign, "model.norm, a Counting"),
        (dynamic_rope, "rotary"),
    ],
)
def test_what_cannot_be_trusted_runs_eagerly_with_one_warning(model, change, cause):
    change(model)
    with pytest.warns(UserWarning, match=f"without a CUDA graph, because .*{cause}"):
        assert_same(generate(model), plain(model))
    with no_fallback():
        generate(model)


@pytest.mark.parametrize("kind", ["bart", "whisper", "gpt2"])
def test_a_decoder_without_its_encoder(torch_device, kind):
    config = copy.deepcopy(tiny(kind).config)
    config.add_cross_attention = kind == "gpt2"
    model = enable(transformers.AutoModelForCausalLM.from_config(config).eval().to(torch_device))
    options = tiny_batch(tiny("gpt2", torch_device)) | {"max_new_tokens": 9}
    with pytest.warns(UserWarning, match="without its encoder"):
        ours = model.generate(**options, prompt_lookup_num_tokens=3)
    disable(model)
    assert_same(ours, model.generate(**options))


def test_an_unknown_model_type(torch_device):
    model = enable(build("bloom", torch_device))
    with pytest.warns(UserWarning, match="model type bloom"):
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
        hooked(model)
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
    assert captures  # the copy is enabled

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


@pytest.mark.parametrize("own_streams", [False, True])
def test_threads(torch_device, own_streams):
    def work(job):
        stream = torch.cuda.Stream() if own_streams else None
        with torch.cuda.stream(stream):
            return [generate(model, **job).tolist() for _ in range(3)]

    if own_streams and torch_device == "cpu":
        pytest.skip("no streams")
    model = enable(build("llama", torch_device))
    jobs = [{}, {"repetition_penalty": 2.0}, {"num_beams": 2}, {"suppress_tokens": [*range(9, 30)]}]
    expected = [[plain(model, **job).tolist()] * 3 for job in jobs]
    with no_fallback(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, jobs)) == expected


def test_an_interrupt_leaves_the_model_usable(model, monkeypatch):
    class Impatient(Streamer):
        def put(self, ids):
            super().put(ids)
            if len(self.seen) == 5:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(model, streamer=Impatient())
    assert_same(generate(model), plain(model))


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_failed_capture(monkeypatch, fault):
    def spoiled(work, device):
        def spoil():
            work()
            if fault is KeyboardInterrupt:
                raise KeyboardInterrupt
            torch.zeros(1, device=device).item()

        return capture(spoil, device)

    require("torch_cuda")
    monkeypatch.undo()
    model, capture = enable(build("llama", "cuda")), _graphs.capture
    monkeypatch.setattr(_graphs, "capture", spoiled)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            generate(model)
    else:
        with pytest.warns(UserWarning, match="its capture failed"):
            for _ in range(3):
                assert_same(generate(model), plain(model))
    monkeypatch.undo()
    assert torch.randn(9, device="cuda").std() > 0
    torch.empty(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30
    with no_fallback():
        assert_same(generate(enable(model)), plain(model))


def test_nan_from_an_earlier_call_does_not_linger(model):
    for space in idle(model):
        for stage in space.stages.values():
            for tensor in stage.cache.tensors:
                tensor.fill_(torch.nan)
    assert_same(generate(model), plain(model))


def test_a_generous_limit_costs_a_short_answer_nothing(model):
    end = generate(model)[:, 8].tolist()
    options = {"max_new_tokens": 32768, "min_new_tokens": None, "eos_token_id": end}
    assert_same(generate(model, **options), plain(model, **options))
    assert max(idle(model)[-1].stages) <= 16


def test_what_is_kept_is_bounded(model, monkeypatch):
    def vary():
        for rows in range(4, 10):
            model.generate(torch.full((rows, 3), 5, device=model.device), max_new_tokens=3)

    monkeypatch.setattr(_static, "MOST_CACHES", 4)
    vary()
    assert [space.shape.rows for space in idle(model)] == [6, 7, 8, 9]
    limit = idle(model)[-2].nbytes
    monkeypatch.setattr(_static.Replays, "budget", lambda *_: limit)
    vary()
    assert [space.shape.rows for space in idle(model)] == [8]


def test_a_large_cache_moves_in_pieces(model, monkeypatch):
    monkeypatch.setattr(_static.Replays, "budget", lambda *_: 0)
    monkeypatch.setattr("cupydecode.hf._cache.SLAB_BYTES", 1)
    options = {"num_beams": 3, "max_new_tokens": 22, "min_new_tokens": 22} | DICT
    assert_same(generate(model, **options), plain(model, **options))


def test_a_newer_transformers_gets_one_warning(monkeypatch):
    monkeypatch.setattr(_versions, "NEWEST_TESTED", (5, 0))
    _versions.warn_if_untested.cache_clear()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        enable(enable(build("gpt2")))
    assert sum("tested up to transformers 5.0" in str(each.message) for each in seen) == 1
