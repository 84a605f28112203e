"""The chat example and the generation benchmark run, on the GPU if there is one."""

import io
import runpy
import sys

from ..support.models import available, tiny, torch, transformers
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


def test_the_benchmark_fills_its_tables(monkeypatch, capsys):
    from benchmarks import generation

    def config(kind):
        return lambda: transformers.AutoConfig.for_model(**tiny(kind).config.to_dict())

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
