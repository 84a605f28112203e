"""The chat examples and the benchmarks of generate run, on the GPU if there is one."""

import io
import runpy
import sys

import ml_dtypes
import numpy as np
import pytest

from cupydecode import SamplingParams

from ..support.backends import require
from ..support.models import available, build, tiny, torch, transformers
from ..support.sources import ROOT
from .compare import no_fallback
from .test_checkpoints import CHAT


def test_chat_remembers_the_last_turn(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    arguments = "--model", available(CHAT), "--temperature", "0", "--max-new-tokens", "8"
    monkeypatch.setattr(sys, "argv", ["chat.py", *arguments])
    monkeypatch.setattr(sys, "stdin", io.StringIO("My name is Ottilie.\n\nWhat is my name?\n"))
    with no_fallback():
        runpy.run_path(str(ROOT / "examples/chat.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("tokens a second") == 2 and "Ottilie" in printed.split("> ")[-2]


def test_the_numpy_llama_writes_what_transformers_does(monkeypatch, capsys):
    questions, name, messages = ["Name a colour.", "And another?"], available(CHAT), []
    arguments = "--model", name, "--cpu", "--temperature", "0", "--max-new-tokens", "10"
    monkeypatch.setattr(sys, "argv", ["llama.py", *arguments])
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(questions)))
    runpy.run_path(str(ROOT / "examples/llama.py"), run_name="__main__")
    printed = capsys.readouterr().out.split("> ")[1:]

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question, found in zip(questions, printed, strict=False):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
        answer = tokenizer.decode(tokens, skip_special_tokens=True)
        assert answer and found.rpartition("\n(")[0] == answer
        messages.append({"role": "assistant", "content": answer})
    assert len(messages) == 4


def test_the_cupy_llama_replays_what_transformers_writes(tmp_path):
    require("cupy")
    import cupy

    example, model = runpy.run_path(str(ROOT / "examples/llama.py")), build("llama")
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    generators = [
        example["Generator"](example["Llama"](tmp_path, 32, cupy, dtype))
        for dtype in (np.float32, ml_dtypes.bfloat16)
    ]
    for prompt in [5, 9, 7, 5, 9, 11], [30]:
        ids = torch.tensor([prompt])
        expected = model.generate(ids, max_length=32, eos_token_id=None)[0, len(prompt) :]
        exact, rounded = ([*g.stream(prompt, SamplingParams(temperature=0))] for g in generators)
        assert exact == expected.tolist() and rounded[0] == exact[0] and len(rounded) == len(exact)


def config(kind):
    return lambda: transformers.AutoConfig.for_model(**tiny(kind).config.to_dict())


def test_the_benchmark_of_steps_fills_its_table(monkeypatch, capsys):
    from benchmarks import steps

    kinds = "gemma2", "qwen3_moe", "t5"
    monkeypatch.setattr(steps, "CONFIGS", steps.CONFIGS | {kind: config(kind) for kind in kinds})
    monkeypatch.setattr(steps, "CASES", {kind: [(2, 5)] for kind in kinds})
    monkeypatch.setattr(steps, "NEW_TOKENS", 12)
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda on: None)
    monkeypatch.setattr(sys, "argv", ["steps.py"])
    steps.main()
    assert capsys.readouterr().out.count(", 2 x 5 | ") == len(kinds)


def test_the_benchmark_of_grammars_fills_its_table(monkeypatch, capsys):
    pytest.importorskip("llguidance")
    from benchmarks import grammars

    monkeypatch.setattr(grammars, "SHAPES", {grammars.SHAPE: config("llama")})
    monkeypatch.setattr(grammars, "NEW_TOKENS", 24)
    monkeypatch.setattr(sys, "argv", ["-", "--tokenizer", available(CHAT), "--rows", "1", "2"])
    grammars.main()
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows == ["| 1", "| 2", "| 1, with 4 drafts"]


def test_the_benchmark_fills_its_tables(monkeypatch, capsys):
    from benchmarks import generation

    monkeypatch.setattr(generation, "SHAPES", {k: config(k) for k in ("llama", "t5", "mistral")})
    monkeypatch.setattr(generation, "FAMILIES", {"qwen3": config("qwen3")})
    monkeypatch.setattr(generation, "CHANGING_CALLS", 2)
    monkeypatch.setattr(generation, "BATCHES", [(2, 2)])
    monkeypatch.setattr(generation, "SHORT_ROWS", [2])
    monkeypatch.setattr(generation, "PROMPT_LENGTH", 5)
    monkeypatch.setattr(generation, "LONG_PROMPTS", [(2, 9)])
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", lambda on: None)
    arguments = ["--new-tokens=4", "--repeats=1", "--tables", "shapes", "options", "long"]
    arguments += ["families", "changing", "short", "--short-calls=2"]
    monkeypatch.setattr(sys, "argv", ["generation.py", *arguments])
    with no_fallback():
        generation.main()
    printed = capsys.readouterr().out
    assert printed.count("\n| ") == 6 + 2 + len(generation.OPTIONS) + 1 + 1 + 3 + 3
