"""An enabled model holds little, and a call that fits under plain generate fits with it."""

import contextlib
import copy
import functools
import gc
import itertools
import random
import warnings
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ..support.backends import require
from ..support.models import build, tiny_batch, torch, transformers
from .compare import (
    CACHE,
    DICT,
    Streamer,
    _replay,
    assert_same,
    generate,
    hf,
    keys_and_values,
    no_fallback,
    pair,
    plain,
    pool_of,
)

enable, disable = hf.enable, hf.disable
MIB = 2**20


def kept_cache(model):
    bucket = pool_of(model).idle[0].bucket
    if model.device.type == "cpu":  # Unlike a graph, the CPU's stand-in keeps the call alive.
        for each in pool_of(model).idle[0].buckets.values():
            each.graphs.clear()
    return weakref.ref(bucket.cache)


def test_disable_restores_the_model_and_frees_its_caches(model):
    cache = kept_cache(model)
    disable(enable(enable(model)))
    disable(model)
    assert type(model) is transformers.LlamaForCausalLM and cache() is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_dropped_model_takes_its_caches_along(torch_device, captures, wrapped):
    model = enable(build("llama", torch_device))
    if wrapped:
        model.generate = functools.partial(model.generate, use_cache=True)
        model.lm_head.owners = [model]
    generate(model)
    held = kept_cache(model), weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert [each() for each in held] == [None, None]


@pytest.mark.parametrize("part", ["", "model.norm"])
def test_a_model_whose_weights_move_holds_nothing(model, part):
    cache = kept_cache(model)
    model.get_submodule(part).to(model.device)
    assert hf.info(model).bytes_held
    model.get_submodule(part).to("cpu", torch.float64)
    assert cache() is None and not hf.info(model).bytes_held


def test_nan_from_an_earlier_call_does_not_linger(model):
    for workspace in pool_of(model).idle:
        for bucket in workspace.buckets.values():
            for tensor in bucket.cache.tensors:
                tensor.fill_(torch.nan)
    assert_same(generate(model), plain(model))


def test_a_generous_limit_costs_a_short_answer_nothing(model):
    end = generate(model)[:, 8].tolist()
    options = {"max_new_tokens": 2**20 - 8, "min_new_tokens": None, "eos_token_id": end}
    assert_same(generate(model, **options), plain(model, **options))
    workspace = pool_of(model).idle[-1]
    assert max(workspace.buckets) <= 16 and workspace.sampler.nbytes < 2**21


def test_what_is_kept_is_bounded(model, monkeypatch):
    def vary():
        for rows in (2, 4, 6, 8, 12, 16):
            model.generate(torch.full((rows, 3), 5, device=model.device), max_new_tokens=3)

    monkeypatch.setattr(_replay.pool, "MAX_CACHES", 4)
    vary()
    assert [workspace.key.rows for workspace in pool_of(model).idle] == [6, 8, 12, 16]
    limit = pool_of(model).idle[-2].nbytes + pool_of(model).idle[-2].sampler.nbytes
    enable(model, max_memory=limit)
    vary()
    assert [workspace.key.rows for workspace in pool_of(model).idle] == [12]
    assert hf.info(model).bytes_held == limit


def test_a_large_cache_moves_in_pieces(model, monkeypatch):
    enable(model, max_memory=0)
    monkeypatch.setattr("cupydecode.hf._replay.cache.MAX_BUFFER_BYTES", 1)
    options = {"num_beams": 3, "max_new_tokens": 22, "min_new_tokens": 22} | DICT
    assert_same(generate(model, **options), plain(model, **options))


@pytest.mark.parametrize("max_memory", [0, 1])
def test_graphs_that_are_not_kept_are_made_only_where_they_pay(model, captures, max_memory):
    enable(model, max_memory=max_memory)
    short = {"max_new_tokens": 6, "min_new_tokens": None, "eos_token_id": 0}
    for _ in range(2):
        generate(model, **short)
    captures.clear()
    with no_fallback():
        assert_same(generate(model, **short), plain(model, **short))
        assert not captures and "before a capture would have paid" in hf.info(model).reason
        for more in (DICT, {"num_beams": 3}, {"num_beams": 3}, {"num_beams": 3}):
            options = short | more | {"max_new_tokens": 40, "suppress_tokens": [0]}
            assert_same(generate(model, **options), plain(model, **options))
            assert hf.info(model).graph
    assert not hf.info(model).bytes_held


def test_a_model_that_keeps_nothing_is_checked_before_its_late_capture(model):
    def add_hook(ids, scores):
        if ids.shape[1] == 9:
            hooks.append(model.model.norm.register_forward_hook(lambda _, inputs, out: -out))
        return scores

    def run():
        options = {"max_new_tokens": 40, "min_new_tokens": None, "eos_token_id": 0}
        output = generate(model, **options, suppress_tokens=[0], logits_processor=[add_hook])
        hooks.pop().remove()
        return output

    hooks = []
    enable(model, max_memory=0)
    with pytest.warns(UserWarning, match="hook"):
        ours = run()
    disable(model)
    assert_same(ours, run())


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 3, "forced_eos_token_id": 2},
        {"do_sample": True, "temperature": 3.0},
        {"prompt_lookup_num_tokens": 2, "suppress_tokens": [*range(9, 37)]},
        {"stopping_criteria": [lambda ids, scores: ids[:, -1] == 9]},
    ],
    ids=["rules", "sampling", "lookup", "criterion"],
)
@pytest.mark.parametrize("graph", [False, True])
def test_a_long_answer_moves_to_a_larger_decoder(model, monkeypatch, options, graph):
    def run():
        torch.manual_seed(0)
        streamer, lengths = Streamer(), {"max_new_tokens": 70, "min_new_tokens": 20}
        with no_fallback():
            enable(model, graph=graph)
            return generate(model, **options, **lengths, streamer=streamer), streamer.seen

    expected, rooms, start = run(), [], hf._strategies.SamplingStrategy._start_decoder
    for module, name in (
        (hf._strategies, "_FIRST_IDS"),
        (_replay.workspace, "_USUAL_LENGTH"),
    ):
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(hf._strategies, "_MIN_FIRST_IDS_PER_ROW", 2)
    monkeypatch.setattr(
        hf._strategies.SamplingStrategy,
        "_start_decoder",
        lambda *a, **k: rooms.append(start(*a, **k)),
    )
    assert_same(run(), expected)
    assert len(rooms) > 1


def fails_at(patching, owner, name, numbers):
    """Makes a method run out of memory in the calls with these numbers, counted from 0."""

    def method(*args, **kwargs):
        if next(calls) in numbers:
            raise torch.OutOfMemoryError
        return usual(*args, **kwargs)

    calls, usual = itertools.count(), getattr(owner, name)
    patching.setattr(owner, name, method)


@given(
    kind=st.sampled_from(["llama", "gemma3_text", "t5"]),
    mode=st.sampled_from([{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}]),
    where=st.sampled_from(["_tensor", "forward", "capture", "free_bytes"]),
    number=st.integers(0, 9),
    through_host=st.sets(st.integers(0, 4), max_size=1),
    is_given=st.booleans(),
)
def test_memory_runs_out_at_any_point(
    torch_device, captures, kind, mode, where, number, through_host, is_given
):
    """The caller's processor or cache has seen steps, so the call cannot simply start again."""

    def run(model, **options):
        batch = {name: rows[:1] for name, rows in tiny_batch(model).items()}
        if is_given and kind != "t5":
            options["past_key_values"] = transformers.DynamicCache(config=model.config)
        if "num_beams" in options:
            same = [lambda ids, scores: scores]
            return generate(model, **batch, **options, logits_processor=same, max_new_tokens=24)
        streamer = Streamer()
        output = generate(model, **batch, **options, **DICT, max_new_tokens=24, streamer=streamer)
        return output.sequences, keys_and_values(output[CACHE]), streamer.seen

    model, ours = pair(kind, torch_device)
    expected = run(model, **mode if "num_beams" in mode else {})
    with pytest.MonkeyPatch.context() as patching, warnings.catch_warnings():
        warnings.filterwarnings("error", "cupydecode.hf runs")
        warnings.filterwarnings("ignore", "cupydecode.hf runs.*too little free memory")
        if where == "free_bytes":
            left = itertools.chain([2**40] * number, itertools.repeat(0))
            patching.setattr(_replay.memory, "free_bytes", lambda device: next(left))
        else:
            owners = {
                "_tensor": _replay.cache.FixedCache,
                "forward": _replay.workspace.Workspace,
                "capture": _replay.pool.WorkspacePool,
            }
            fails_at(patching, owners[where], where, {number, number + 1})
        fails_at(patching, _replay.cache.CacheTensor, "read", through_host)
        if where == "forward" and torch_device == "cpu":  # A real replay runs no Python.
            patching.setattr(
                _replay.graph_runner.GraphRunner, "can_run_ahead", lambda runner: False
            )
        assert_same(run(enable(copy.deepcopy(ours)), **mode), expected, 1e-3)


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "t5"])
def test_a_prompt_that_does_not_fit_beside_idle_caches(model, kind, is_given):
    def run():
        streamer, options = Streamer(), {}
        if is_given and kind != "t5":
            options["past_key_values"] = cache = transformers.DynamicCache(config=other.config)
            other(**{k: v[:, :3] for k, v in tiny_batch(other).items()}, past_key_values=cache)
        return generate(other, **options, streamer=streamer), streamer.seen

    def crowded(module, inputs, logits):
        if hf.info(model).bytes_held and not torch.is_grad_enabled():  # generate turns it off.
            raise torch.OutOfMemoryError

    other = build(kind, model.device)
    expected = run()
    enable(other).lm_head.register_forward_hook(crowded)
    with pytest.warns(UserWarning, match="hook"):
        assert_same(run(), expected)
    assert not hf.info(model).bytes_held


def test_an_encoder_that_does_not_fit_beside_idle_caches(model):
    def crowded(*_):
        if hf.info(model).bytes_held:
            raise torch.OutOfMemoryError

    other = build("t5", model.device)
    expected = generate(other)
    enable(other).encoder.register_forward_hook(crowded)
    with pytest.warns(UserWarning, match="hook"):
        assert_same(generate(other, streamer=Streamer()), expected)


def test_a_call_that_nobody_has_seen_starts_again(model, monkeypatch):
    def draw(run):
        torch.manual_seed(0)
        return run(model, do_sample=model.device.type == "cuda")

    fails_at(monkeypatch, hf._strategies.SamplingStrategy, "results", {0, 1})
    with pytest.warns(UserWarning, match="own loop for this call, because .* too little free"):
        assert_same(draw(generate), draw(plain))
    with pytest.raises(torch.OutOfMemoryError):
        generate(model, streamer=Streamer())


def test_a_call_starts_again_with_the_encoders_output(torch_device, captures, monkeypatch):
    def run():
        encoded = model.get_encoder()(**tiny_batch(model))
        return generate(model, encoder_outputs=encoded, num_beams=2)

    model = build("t5", torch_device)
    expected = run()
    fails_at(monkeypatch, hf._strategies.BeamStrategy, "results", {0})
    enable(model)
    with pytest.warns(UserWarning, match="too little free"):
        assert_same(run(), expected)


def test_a_given_cache_keeps_its_prompt_through_an_interrupt(torch_device, captures):
    def interrupt(ids, scores):
        if ids.shape[1] == 16:
            raise KeyboardInterrupt
        return scores

    model, ours = pair("gemma3_text", torch_device)
    cache = transformers.DynamicCache(config=model.config)
    with pytest.raises(KeyboardInterrupt):
        generate(ours, past_key_values=cache, logits_processor=[interrupt], max_new_tokens=20)
    generate(ours, max_new_tokens=20)
    prompt = generate(model, max_new_tokens=1, min_new_tokens=1, **DICT)[CACHE]
    assert_same(keys_and_values(cache), keys_and_values(prompt))


@pytest.fixture(scope="module", params=["cuda"])
def wide(request):
    """Returns a model whose cache takes 32 KiB a token, and whose other needs are small."""
    require("torch_cuda")
    sizes = {"hidden_size": 256, "num_hidden_layers": 8, "head_dim": 128, "vocab_size": 4096}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "initializer_range": 0.05}
    return build("llama", request.param, **sizes, dtype=torch.bfloat16)


def random_call(rng):
    """Returns the options of a call whose answer is short, whatever its limit."""
    rows, length = rng.choice([(1024, 8), (256, 30), (64, 130), (32, 400), (4, 2100), (1, 50)])
    count = rng.choice([2, 4, 9, 20, 40])
    options = {"inputs": torch.randint(3, 4096, (rows, length), device="cuda")}
    options |= rng.choice([{}, DICT, {"do_sample": True}, {"streamer": Streamer()}])
    if rng.random() < 0.5:
        ends = {"eos_token_id": 2, "sequence_bias": [[[2], 1e3]], "min_new_tokens": count - 1}
        return options | ends | {"max_new_tokens": 131072}
    if "streamer" not in options and "do_sample" not in options and rng.random() < 0.4:
        options |= {"inputs": options["inputs"][: max(rows // 4, 1)], "num_beams": 4}
    return options | {"max_new_tokens": count, "eos_token_id": 2}


def peak(model, calls, measure="allocated"):
    """Returns the most memory that the calls take beyond what was in use before them."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = getattr(torch.cuda, f"memory_{measure}")()
    for options in calls:
        model.generate(**options)
    return getattr(torch.cuda, f"max_memory_{measure}")() - before


@contextlib.contextmanager
def only_free(nbytes):
    """Limits the memory of this process alone, since other tests may share the card."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("seed", range(6))
def test_short_calls_take_at_most_twice_the_memory(wide, seed):
    rng = random.Random(seed)
    for _ in range(4):
        options = random_call(rng)
        disable(wide)
        theirs = peak(wide, [options])
        with no_fallback():
            assert peak(enable(wide), [options] * 2) <= 2 * theirs + 64 * MIB, options


@pytest.mark.filterwarnings("ignore:cupydecode.hf runs.*too little free memory")
@pytest.mark.parametrize("seed", range(4))
def test_what_fits_plain_fits(wide, seed):
    rng = random.Random(seed)
    calls = [random_call(rng) for _ in range(5)]
    enable(wide).generate(**calls[0])  # This makes cuBLAS's workspace for captures.
    disable(wide)
    needed = peak(wide, calls)
    while True:  # Raise the limit until plain generate fits, with and without earlier calls.
        with contextlib.suppress(torch.OutOfMemoryError), only_free(needed := needed * 1.05):
            for some in [calls, *([options] for options in calls)]:
                peak(wide, some)
            break
    with only_free(needed):
        peak(enable(wide, max_memory=rng.choice([None, 2**40])), calls)


def test_idle_caches_leave_room_for_the_user(wide):
    ids = torch.full((1, 8), 5, device="cuda")
    enable(wide).generate(ids, max_new_tokens=4, eos_token_id=None)  # cuBLAS makes its workspaces.
    disable(wide)
    before = torch.cuda.memory_allocated()
    with only_free(4096 * MIB), no_fallback():
        enable(wide)
        for rows in range(64, 52, -1):
            wide.generate(torch.full((rows, 400), 5, device="cuda"), max_new_tokens=8)
        torch.empty(3700 * MIB, dtype=torch.uint8, device="cuda")
    wide.generate(torch.full((64, 400), 5, device="cuda"), max_new_tokens=8, eos_token_id=None)
    held = torch.cuda.memory_allocated() - before
    assert 800 * MIB < hf.info(wide).bytes_held == pytest.approx(held, abs=64 * MIB)
    wide.cpu().cuda()
    assert torch.cuda.memory_allocated() - before < 40 * MIB


def test_dropped_graphs_return_their_pools(wide):
    options = {"inputs": torch.full((64, 8), 5, device="cuda"), "max_new_tokens": 9}
    enable(wide, max_memory=0)
    first = peak(wide, [options | {"eos_token_id": None}] * 2, "reserved")
    assert peak(wide, [options | {"eos_token_id": None}] * 20, "reserved") <= first + 8 * MIB


@pytest.mark.filterwarnings("ignore:cupydecode.hf runs.*would copy the weights")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loading", [{}, {"experts_implementation": "eager"}])
def test_experts_are_not_copied(wide, dtype, loading):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 1}
    sizes |= {"num_experts": 16, "num_experts_per_tok": 4, "initializer_range": 0.02}
    model = build("qwen3_moe", "cuda", **sizes, **loading, dtype=dtype)
    ids = torch.randint(3, 30, (32, 8), device="cuda")
    lookup = {"inputs": ids[:1].repeat(1, 2), "prompt_lookup_num_tokens": 16}
    for options in ({"inputs": ids, "num_beams": 4}, {"inputs": ids}, {"inputs": ids[:1]}, lookup):
        calls = [options | {"max_new_tokens": 20}]
        disable(model)
        theirs = peak(model, calls)
        assert peak(enable(model), calls) <= 2 * theirs + 64 * MIB
