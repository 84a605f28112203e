"""The table of `benchmarks.generation` that times TRL's GRPOTrainer, plain and enabled."""

import argparse
import importlib.util
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import tokenizers
import torch
import transformers as tf

from cupydecode import hf

from .models import LAYER_SHAPES, build, now

SHAPE = "Qwen3 0.6B"
CASES = [(8, False), (32, False), (32, True)]  # Each has its completions, and whether it has LoRA.
PROMPT_LENGTH = 64


def word_tokenizer(vocab_size: int) -> Any:
    """Makes a tokenizer in which the word of each id is its number."""
    words = {"<unk>": 0, "<pad>": 1, "<end>": 2} | {str(i): i for i in range(3, vocab_size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<end>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=inner, padding_side="left", **special)


def grpo_trainer(model: Any, prompts: list[str], reward: Any, lora: Any, **settings: Any) -> Any:
    """Makes a trainer that saves and prints nothing, and whose completions never end early."""
    import datasets
    import trl

    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    lengths = {"min_new_tokens": settings["max_completion_length"]}
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=reward,
        args=trl.GRPOConfig(
            **quiet, **settings, generation_kwargs=lengths, use_cpu=model.device.type == "cpu"
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=word_tokenizer(model.config.vocab_size),
        peft_config=lora,
    )
    trainer.remove_callback(tf.PrinterCallback)
    return trainer


class _Clock(tf.TrainerCallback):
    """Times each step and its rollouts, and disables the model after `enabled_steps`."""

    def __init__(self, model: Any, enabled_steps: int) -> None:
        self.rollouts: list[float] = []
        self.steps: list[float] = []
        self._model, self._enabled_steps = hf.enable(model), enabled_steps
        model.generate = self._generate

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        start = now()
        output = type(self._model).generate(self._model, *args, **kwargs)
        self.rollouts.append(now() - start)
        return output

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(now() - self._start)
        if len(self.steps) == self._enabled_steps:
            self.info = hf.info(self._model)
            hf.disable(self._model)


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def _train(run: argparse.Namespace, completions: int, has_lora: bool) -> _Clock:
    import peft

    model = build(LAYER_SHAPES[SHAPE]())
    ids = torch.randint(3, model.config.vocab_size, (64, PROMPT_LENGTH)).tolist()
    lora = peft.LoraConfig(task_type="CAUSAL_LM") if has_lora else None
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        trainer = grpo_trainer(
            model,
            [" ".join(map(str, row)) for row in ids],
            _reward,
            lora,
            output_dir=folder,
            per_device_train_batch_size=completions,
            max_completion_length=run.new_tokens,
            max_steps=1 + run.repeats + run.plain_repeats,  # The first step warms up.
        )
        trainer.add_callback(clock := _Clock(model, 1 + run.repeats))
        trainer.train()
    return clock


def rollouts(run: argparse.Namespace) -> Iterator[list[str]]:
    """Keeps TRL's defaults, which include mixed precision and gradient checkpointing."""
    compared = ["Enabled", "Speed-up"]
    yield [f"{SHAPE} in GRPO, seconds", "Rollouts", *compared, "Step", *compared, "Captures"]
    if not all(map(importlib.util.find_spec, ("trl", "peft"))):
        yield ["This table needs trl and peft."]
        return
    for completions, has_lora in CASES:
        clock = _train(run, completions, has_lora)
        cells = [f"{completions} completions" + ", LoRA" * has_lora]
        for times in clock.rollouts, clock.steps:
            enabled = statistics.median(times[1 : 1 + run.repeats])
            plain = statistics.median(times[1 + run.repeats :])
            cells += f"{plain:.2f}", f"{enabled:.2f}", f"{plain / enabled:.1f}"
        yield [*cells, str(clock.info.captures)]
