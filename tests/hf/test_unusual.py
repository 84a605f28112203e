"""Unusual models, settings and cards work as they do under plain generate."""

import contextlib
import copy
import warnings

import pytest

from ..support.models import build, tiny, torch, transformers
from ..support.tiny_inputs import tiny_inputs
from ..support.tiny_models import tiny_model
from .compare import CACHE, DICT, _replay, assert_same, generate, hf, no_fallback, plain

pytestmark = pytest.mark.usefixtures("captures")
enable = hf.enable


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_an_unknown_argument_of_attention_is_never_ignored(model, monkeypatch, options):
    monkeypatch.setattr(
        _replay.attention, "_NO_EFFECT", _replay.attention._NO_EFFECT - {"use_cache"}
    )
    expected = plain(model, num_beams=options.get("num_beams", 1))
    with pytest.warns(UserWarning, match="its attention takes use_cache"):
        assert_same(generate(enable(model), **options), expected)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 1, "attn_implementation": "eager"}),
        ("mistral", {"sliding_window": None, "attention_chunk_size": 4}),
        ("phi3", {"attention_chunk_size": 4}),
    ],
)
def test_a_cache_that_drops_what_the_mask_shows(torch_device, kind, changes):
    model = enable(build(kind, torch_device, **changes))
    options = {"input_ids": torch.tensor([[5, 9, 7]], device=torch_device), "attention_mask": None}
    with pytest.warns(UserWarning, match="sliding window of [14], and its mask"):
        assert_same(generate(model, **options), plain(model, **options))


class Streaming(transformers.LlamaForCausalLM):
    """Ends when its input does, as Voxtral Realtime does."""

    def _has_unfinished_sequences(self, *args, **kwargs):
        self.left -= 1
        return self.left > 0 and super()._has_unfinished_sequences(*args, **kwargs)


class Recording(transformers.LlamaForCausalLM):
    """Records each step, as Parakeet does for its durations."""

    def _update_model_kwargs_for_generation(self, outputs, *args, **kwargs):
        self.durations.append(outputs[CACHE].get_seq_length())
        return super()._update_model_kwargs_for_generation(outputs, *args, **kwargs)


@pytest.mark.parametrize("kind", [Streaming, Recording])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_model_with_hooks_in_the_loop(torch_device, kind, num_beams):
    def run():
        model.left, model.durations = 4, []
        options = {"min_new_tokens": 3, "eos_token_id": [*range(12, 37)], "num_beams": num_beams}
        return generate(model, **options), model.durations

    model = copy.deepcopy(tiny("llama", torch_device))
    model.__class__ = kind
    expected = run()
    enable(model)
    with pytest.warns(UserWarning, match="has its own _(has_unfinished|update_model)"):
        assert_same(run(), expected)
    if kind is Streaming:
        with pytest.raises(ValueError, match="does not support a model that has its own _has_unf"):
            generate(model, custom_generate=hf.decode)


def test_seeds_follow_the_generator_of_the_models_device(model):
    def draw(host_seed, gpu_seed):
        torch.default_generator.manual_seed(host_seed)
        torch.cuda.manual_seed(gpu_seed)
        return generate(model, do_sample=True, temperature=20.0).tolist()

    same, other = draw(1, 0), draw(0, 1)
    if model.device.type == "cpu":
        same, other = other, same
    assert draw(0, 0) == same != other


@pytest.mark.parametrize("limit", [5.0, 4.5])
def test_a_limit_that_is_a_float(model, limit):
    options = {"max_new_tokens": limit, "min_new_tokens": None, "forced_eos_token_id": 2}
    assert_same(generate(model, **options), plain(model, **options))
    assert_same(generate(model, **options, custom_generate=hf.decode), plain(model, **options))


@contextlib.contextmanager
def accumulating_in_float16():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@contextlib.contextmanager
def on_a_t4():
    """Imitates a T4, whose products of bfloat16 cannot give float32."""

    def bmm(left, right, **options):
        assert not options
        return usual(left, right)

    usual = torch.bmm
    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
        patching.setattr(torch, "bmm", bmm)
        patching.setattr(
            _replay.reachable_code,
            "_TRUSTED_PACKAGES",
            _replay.reachable_code._TRUSTED_PACKAGES | {"tests"},
        )
        yield


def only_flash():
    return torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    ("setting", "dtype"),
    [
        (accumulating_in_float16, torch.float16),
        (on_a_t4, torch.bfloat16),
        (only_flash, torch.float16),
    ],
)
@pytest.mark.parametrize("length", [20, 600])
def test_settings_and_cards(torch_device, kind, setting, dtype, length):
    """Fed the same tokens, the graph is about as near to float32 as plain generate is."""

    def logits(model):
        same_tokens = {"sequence_bias": [[[5], 1e3]], "max_new_tokens": 6}
        return torch.stack(
            model.generate(ids, **same_tokens, **DICT, output_logits=True).logits[1:]
        )

    model = build(kind, torch_device, dtype=dtype, head_dim=32, initializer_range=0.1)
    ids = torch.randint(4, 30, (2, length), generator=torch.Generator().manual_seed(0))
    ids = ids.to(torch_device)
    exact = logits(copy.deepcopy(model).float())
    with setting(), no_fallback():
        theirs, ours = (
            (logits(each(model)) - exact).abs().median() for each in (copy.copy, enable)
        )
    assert hf.info(model).graph and ours < 3 * theirs


def test_a_step_that_fails_is_taken_eagerly(model, monkeypatch):
    def fail(*_):
        tries.append(None)
        raise NotImplementedError("not on this card")

    tries = []
    monkeypatch.setattr(_replay.workspace.Workspace, "forward", fail)
    enable(model)
    with pytest.warns(UserWarning, match="failed .NotImplementedError: not on this card"):
        for _ in range(5):
            assert_same(generate(model), plain(model))
    assert len(tries) == 2


def test_a_capture_that_succeeds_resets_the_backoff(model, monkeypatch):
    def spoil(*_):
        raise RuntimeError("spoiled")

    enable(model, max_memory=0)
    for _ in range(3):
        with monkeypatch.context() as patching, warnings.catch_warnings(action="ignore"):
            patching.setattr(_replay.graphs.GraphRecorder, "capture", spoil)
            generate(model)
        generate(model)
        assert hf.info(model).graph


@pytest.mark.parametrize("cause", ["replaced", "experts", "output_hidden_states", "needs torch"])
def test_lookup_keeps_its_drafts_without_a_graph(torch_device, monkeypatch, cause):
    model = build("qwen3_moe", torch_device)
    options = {"inputs": torch.tensor([[5, 9, 7] * 3], device=torch_device), "max_new_tokens": 9}
    options["prompt_lookup_num_tokens"] = 3
    if cause == "replaced":
        model.model.norm.forward = lambda hidden: hidden
    elif cause == "experts":
        model.config._experts_implementation = "eager"
        monkeypatch.setattr(_replay.memory, "SPARE_BYTES", 0)
    elif cause == "output_hidden_states":
        options |= DICT | {cause: True}
    else:
        options["logits_processor"] = [lambda ids, scores: scores]
    expected = model.generate(**options)
    enable(model, graph=cause != "needs torch")
    with pytest.warns(UserWarning, match=f"own loop for prompt_lookup_num_tokens, .*{cause}"):
        assert_same(model.generate(**options), expected)


@pytest.mark.parametrize("switch", [4, 5, 9])
@pytest.mark.parametrize("options", [DICT, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
@pytest.mark.parametrize("rope", ["default", "longrope"])
def test_phi3_computes_its_cache_anew_at_a_length(torch_device, rope, options, switch):
    if rope == "longrope" and _replay.call.RELEASE < (5, 23):
        pytest.skip("longrope keeps its state in Python")
    angles = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4} if rope == "longrope" else {}
    sizes = {"original_max_position_embeddings": switch, "max_position_embeddings": 128}
    model = build("phi3", torch_device, **sizes, rope_parameters={"rope_type": rope} | angles)
    expected = generate(model, **{} if "prompt_lookup_num_tokens" in options else options)
    if _replay.call.RELEASE < (5, 27) and switch > 4:  # There the new cache lacks the past.
        with pytest.warns(UserWarning, match=f"changed its cache after {switch} tokens"):
            assert_same(generate(enable(model), **options), expected, 1e-3)
    else:
        with no_fallback():
            assert_same(generate(enable(model), **options), expected, 1e-3)
        assert hf.info(model).graph


@pytest.mark.filterwarnings("ignore:cupydecode.hf runs.*changed its cache")
@pytest.mark.parametrize("switch", [9, 21, 25])
@pytest.mark.parametrize("short_calls", [0, 3])
def test_phi3_computes_its_cache_anew_around_a_late_capture(torch_device, switch, short_calls):
    sizes = {"original_max_position_embeddings": switch, "max_position_embeddings": 128}
    model = build("phi3", torch_device, **sizes)
    options = {"max_new_tokens": 32, "min_new_tokens": None, "suppress_tokens": [2]}
    expected = generate(model, **options)
    enable(model, max_memory=0)
    for _ in range(short_calls):  # After these, the graph is known to be seldom used again.
        generate(model, **options | {"max_new_tokens": 2})
    assert_same(generate(model, **options), expected)


@pytest.mark.parametrize("name", ["M2M100ForConditionalGeneration", "XGLMForCausalLM"])
def test_a_table_of_positions_grows(torch_device, name):
    def run(model):
        for table in filter(_replay.position_tables.is_growing_table, model.modules()):
            table.weights = table.weights[:22].clone()
        lengths = {"max_new_tokens": 26, "min_new_tokens": 26}
        return model.generate(**tiny_inputs(model), **lengths, **DICT, output_logits=True)

    model = tiny_model(name, torch_device)
    expected = run(model)
    with pytest.warns(UserWarning, match="outgrown the model's table"):
        assert_same(run(enable(model)), expected, 1e-3)
    assert hf.info(model).captures


def test_a_tensor_that_each_step_is_given(torch_device):
    """GPT-2 reads its token types at each step, but not the mask of an encoder that it lacks."""
    model = enable(build("gpt2", torch_device))
    ones = torch.ones((3, 5), dtype=torch.int64, device=torch_device)
    with no_fallback():
        assert_same(generate(model, encoder_attention_mask=ones), plain(model))
    with pytest.warns(UserWarning, match="each step takes token_type_ids"):
        assert_same(generate(model, token_type_ids=ones), plain(model, token_type_ids=ones))
