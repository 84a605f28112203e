"""A model replays inside trainers, and keeps its graphs while it goes between a few states."""

import argparse
import copy
import functools
import gc
import os
import weakref
from unittest import mock

import pytest

from ..support import hub_kernels
from ..support.models import HAS_HUB_KERNELS, VOCAB, build, tiny_batch, torch, transformers
from .compare import _replay, assert_same, generate, hf, no_fallback, pool_of
from .loaded import distance, forced_logits, plain_in_place, replayed_logits

accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("captures")
BFLOAT16 = 0.03  # Two ways of rounding in bfloat16 stay within this `distance`.


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its settings for the whole process."""
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def lora(**settings):
    return peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=64, **settings)


def with_adapters(model, count):
    adapted = peft.get_peft_model(model, lora(init_lora_weights=False), adapter_name="0")
    for number in range(1, count):
        adapted.add_adapter(str(number), lora(init_lora_weights=False))
    return adapted.eval()


def checked(model):
    with no_fallback():
        sequences = generate(model)
    assert hf.info(model).graph
    assert_same(sequences, plain_in_place(model))
    return sequences.tolist()


def train_one_step(model):
    batch = tiny_batch(model)
    model.train()(**batch, labels=batch["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.2).step()
    model.zero_grad()


def test_training_between_calls(model, captures):
    for round_ in range(3):
        captures.clear()
        before = checked(model.eval())
        model.gradient_checkpointing_enable()  # Each call adds a hook and makes new functions.
        train_one_step(model)
        assert checked(model.eval()) != before
        model.gradient_checkpointing_disable()
        checked(model.train())
        assert not (captures and round_ == 2)


@pytest.mark.filterwarnings("ignore:cupydecode.hf runs.*dropout")
def test_a_call_that_is_refused_leaves_the_other_graphs(torch_device, captures):
    model = hf.enable(build("llama", torch_device, from_hub=False, attention_dropout=0.5))
    for _ in range(3):
        generate(model.train())
        captures.clear()
        generate(model.eval())
    assert hf.info(model).graph and not captures


@pytest.mark.skipif(not HAS_HUB_KERNELS, reason="from_pretrained takes no kernels by default")
def test_kernels_from_the_hub_that_are_chosen_anew(model, captures):
    """On a GPU, transformers chooses them again whenever the mode changes."""
    checked(model)
    before = model.model.norm.forward
    model.train().eval()
    if model.device.type == "cpu":
        hub_kernels.use_on_the_cpu(model)
    captures.clear()
    checked(model)
    assert model.model.norm.forward is not before and not captures


def test_going_between_adapters(model, captures):
    def visit_all():
        found = []
        for number in range(2):
            adapted.set_adapter(str(number))
            found.append(checked(adapted))
            with adapted.disable_adapter():
                found.append(checked(adapted))
        return found

    adapted = with_adapters(model, 2)
    first = visit_all()
    assert first[0] != first[2] != first[1] == first[3]
    captures.clear()
    assert visit_all() == first
    model.model.layers[0].self_attn.v_proj.lora_B["0"].weight.data.neg_()
    second = visit_all()
    assert second[0] != first[0] and second[1:] == first[1:] and not captures


def test_versions_share_the_limits(model, monkeypatch):
    def visit_all():
        for number in range(4):
            adapted.set_adapter(str(number))
            generate(adapted, max_new_tokens=3, min_new_tokens=3)
        return [len(version.idle) for version in pool_of(model).versions]

    adapted = with_adapters(model, 4)
    monkeypatch.setattr(_replay.pool, "MAX_VERSIONS", 3)
    monkeypatch.setattr(_replay.pool, "MAX_CACHES", 2)
    assert visit_all() == [0, 1, 1]
    limit = hf.info(model).bytes_held - 1
    hf.enable(model, max_memory=limit)
    assert visit_all() == [0, 0, 1] and 0 < hf.info(model).bytes_held <= limit


def test_no_version_keeps_weights_that_the_model_has_lost(model):
    generate(model.train())
    assert len(pool_of(model).versions) == 2
    old = weakref.ref(model.lm_head.weight.untyped_storage())
    model.lm_head = torch.nn.Linear(32, VOCAB, device=model.device)
    checked(model)
    gc.collect()
    assert old() is None and len(pool_of(model).versions) == 1
    generate(model.eval())
    model.to("cpu", torch.float64)
    assert not pool_of(model).versions and not hf.info(model).bytes_held


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(torch_device, captures, precision):
    if precision == "fp16" and torch_device == "cpu":
        pytest.skip("accelerate has no fp16 on the CPU")

    def is_rounded(logits):
        dtype = torch.bfloat16 if precision == "bf16" else torch.float16
        return torch.equal(logits[-1], logits[-1].to(dtype).float())

    accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=torch_device == "cpu")
    model = hf.enable(build("llama", torch_device, initializer_range=0.1))
    for round_ in range(2):  # Each round makes the wrappers anew.
        captures.clear()
        before = replayed_logits(accelerator.prepare(model), BFLOAT16)
        model.lm_head.weight.data.neg_()
        assert is_rounded(before) and distance(replayed_logits(model, BFLOAT16), before) > 1
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        model._is_accelerate_prepared = False
        assert not is_rounded(replayed_logits(model))
        assert bool(captures) == (round_ == 0)


def test_a_copy_whose_fused_head_runs_the_first_model(model):
    pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    checked(model)
    clone = copy.deepcopy(model)
    clone.lm_head.weight.data.neg_()
    with pytest.warns(UserWarning, match="forward is replaced"):
        assert_same(forced_logits(clone), plain_in_place(clone, forced_logits))


@pytest.mark.parametrize(
    ("has_lora", "checkpointing", "enable_first"),
    [(False, True, True), (False, False, False), (True, True, False), (True, False, True)],
)
def test_grpo(torch_device, tmp_path, has_lora, checkpointing, enable_first):
    """Each token is drawn from the best two, so it shows which weights the rollout has read."""
    pytest.importorskip("trl")
    from benchmarks.rollouts import grpo_trainer

    @torch.no_grad()
    def shortfall(model, prompts, completions):
        """Says how far the worst token's logit lies below the second best."""
        ids = [
            [*map(int, text.split()), *new] for text, new in zip(prompts, completions, strict=True)
        ]
        ids = torch.tensor(ids, device=torch_device)
        logits = model(ids[:, :-1]).logits[:, 2:]
        logits[..., model.config.eos_token_id] = -torch.inf  # No completion may end early.
        return (logits.topk(2).values[..., 1:] - logits.gather(2, ids[:, 3:, None])).max().item()

    def reward(prompts, completion_ids, **_):
        shortfalls.append([shortfall(each, prompts, completion_ids) for each in (model, first)])
        infos.append(hf.info(model))
        return [float(sum(ids)) for ids in completion_ids]

    model, shortfalls, infos = build("qwen3", torch_device, initializer_range=0.1), [], []
    first = copy.deepcopy(model)
    if enable_first:
        hf.enable(model)
    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 8}
    settings |= {"max_steps": 3, "learning_rate": 0.1, "top_k": 2, "bf16": True}
    settings |= {"gradient_checkpointing": checkpointing, "beta": 0.01 * has_lora}
    prompts, adapter = ["5 9 7", "11 4 30", "8 21 6"], lora() if has_lora else None
    trainer = grpo_trainer(model, prompts, reward, adapter, output_dir=tmp_path, **settings)
    if not enable_first:
        hf.enable(trainer.model)
    with no_fallback():
        trainer.train()
    assert [info.graph for info in infos] == [True] * 3
    assert infos[0].captures == infos[-1].captures
    assert max(now for now, _ in shortfalls) < 0.05 and shortfalls[-1][1] > 0.3


def test_the_table_of_rollouts(torch_device, monkeypatch):
    pytest.importorskip("trl")
    from benchmarks import rollouts

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = functools.partial(transformers.Qwen3Config, **sizes, vocab_size=VOCAB)
    monkeypatch.setitem(rollouts.LAYER_SHAPES, rollouts.SHAPE, config)
    monkeypatch.setattr(rollouts, "CASES", [(8, True)])
    monkeypatch.setattr("benchmarks.models.DEVICE", torch_device)
    with no_fallback():
        header, row = rollouts.rollouts(
            argparse.Namespace(new_tokens=4, repeats=1, plain_repeats=1)
        )
    assert len(row) == len(header) and int(row[-1]) > 0
