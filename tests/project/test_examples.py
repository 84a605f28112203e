"""The example scripts, on the GPU if there is one."""

import contextlib
import copy
import functools
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from cupydecode import SamplingParams

from ..support.models import TEST_MODEL, available, torch

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def _beside_the_examples():
    """Loads the model once, which is slow. Each script gets a copy, since it may train it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        import models

        def load_copy(name, dtype=None):
            return copy.deepcopy(load(name)[0]), load(name)[1]

        load = functools.cache(models.load)
        load(available(TEST_MODEL))  # Loading prints a line, which no test should capture.
        patch.setattr(models, "load", load_copy)
        yield


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which has already spent seconds importing transformers."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, "--model", available(TEST_MODEL), *arguments])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@contextlib.contextmanager
def never_waiting(device):
    """On a GPU, torch raises at any of its own calls that would wait for the GPU."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")


def example(name):
    """A script's globals, and the model and tokenizer that it would load."""
    names = runpy.run_path(str(ROOT / "examples" / name))
    return names, *names["load"](available(TEST_MODEL))


def test_generate_samples(run):
    arguments = "examples/generate.py", "Once", "Twice upon a", "--max-new-tokens", "9"
    printed = run(*arguments)
    assert "[Once]" in printed and "[Twice upon a]" in printed
    assert printed == run(*arguments) != run(*arguments, "--seed", "1")


def test_generate_equals_transformers(run):
    printed = run("examples/generate.py", "--compare", "--max-new-tokens", "16")
    assert "equals transformers'" in printed


def test_serve(run):
    printed = run("examples/serve.py", "--max-new-tokens", "14", "--turn", "4")
    assert all(printed.count(f"request {number} (") == 1 for number in range(8))
    assert printed.count("; the same as") == 8 and "(stop)" in printed
    assert printed.count("preemptions: 0") < 8


def test_a_served_request_equals_the_same_one_alone():
    names, model, tokenizer = example("serve.py")
    limits = [12, 1, 6, 3, 9]  # A slot is reused while the other one is still running.
    requests = [
        names["Request"](0, tokenizer.encode(text), SamplingParams(temperature=0, max_new_tokens=n))
        for text, n in zip(names["PROMPTS"], limits, strict=False)
    ]
    with torch.no_grad():
        server = names["Server"](model, tokenizer, 2, 24)
        with never_waiting(model.device):
            assert len(list(server.stream(requests, turn=4))) > len(limits)
    for request, limit in zip(requests, limits, strict=True):
        ids = torch.tensor([request.prompt], device=model.device)
        alone = model.generate(ids, max_new_tokens=limit, do_sample=False, eos_token_id=None)
        assert request.output == alone[0, -limit:].tolist()
        assert request.text == tokenizer.decode(request.output, skip_special_tokens=True)


def test_speculate(run):
    """A model that drafts for itself is always accepted."""
    printed = run(
        "examples/speculate.py", "--drafter", available(TEST_MODEL), "--max-new-tokens", "10"
    )
    assert printed.count("the text equals") == 2 and "draft model: 5.00 tokens" in printed


def test_policy_gradient(run):
    printed = run("examples/policy_gradient.py", "--group", "3", "--max-new-tokens", "8")
    before, after = re.search(r"objective from (\S+) to (\S+)\.", printed).groups()
    assert "equals torch's" in printed and float(after) > float(before)


def test_sharded():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master-port", port
    script = ROOT / "examples/sharded.py", "--model", available(TEST_MODEL), "--max-new-tokens", "6"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", *script],
        env=os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert "On 2 ranks, the text equals one process's" in done.stdout, done.stderr[-3000:]


def test_catalogue(run):
    assert "New York" in run("examples/catalogue.py")


def test_catalogue_scores_are_the_models_own():
    """The scores would be wrong if the cache were not reordered to follow the beams."""
    names, model, tokenizer = example("catalogue.py")
    entries = [tokenizer.encode(f" {n}.", add_special_tokens=False) for n in names["CATALOGUE"]]
    batch = tokenizer(names["PROMPTS"], padding=True, return_tensors="pt").to(model.device)
    for text, ranking in zip(
        names["PROMPTS"], names["rank"](model, batch, entries, 4), strict=True
    ):
        assert len(ranking) == 4
        for found in ranking:
            ids = torch.tensor([tokenizer.encode(text) + found.tokens], device=model.device)
            logprobs = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
            expected = logprobs[-len(found.tokens) :].sum().item()
            assert found.tokens in entries
            assert found.cum_logprob == pytest.approx(expected, abs=0.05)


def test_extract(run):
    pytest.importorskip("llguidance")
    pytest.importorskip("pydantic")
    script = "examples/extract.py", "--model", available("HuggingFaceTB/SmolLM2-135M-Instruct")
    printed = run(*script, "Ida is a 52-year-old judge who lives in Oslo.", "Hello.")
    assert "Person(name='Ida', age=52, job='judge', city='Oslo')" in printed
    assert printed.count("Person(") == 2
    assert "cut short" in run(*script, "Hello.", "--max-new-tokens", "2")


@pytest.mark.parametrize("arguments", [[""], ["--slots", "0"]])
def test_bad_arguments(run, capsys, arguments):
    with pytest.raises(SystemExit):
        run("examples/serve.py", *arguments)
    assert "error: argument" in capsys.readouterr().err
