"""``python -m cupydecode``, and what importing the package loads."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ..support.backends import obstacle


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def without(module, code):
    return python("-c", f"import sys; sys.modules[{module!r}] = None; {code}")


def test_demo():
    run = python("-m", "cupydecode", "--sentences", "3", "--seed", "1")
    assert run.returncode == 0, run.stderr
    text, report = run.stdout.split("\n\n")
    assert len(re.findall(r"^\* [A-Z][^.*]+\.$", text, re.MULTILINE)) == 3
    assert re.search(r"took [\d,]+ us a step", report)
    assert ("on the CPU" if obstacle("cupy") else "on the GPU") in report


@pytest.mark.parametrize(("system", "reason"), [("linux", "cuda12"), ("darwin", "macOS")])
def test_demo_without_cupy(system, reason):
    code = f"from cupydecode.__main__ import main; sys.platform = {system!r}; main()"
    run = without("cupy", code)
    assert run.returncode == 0, run.stderr
    assert "CPU with NumPy" in run.stdout and reason in run.stdout


def test_demo_refuses_a_bad_count():
    assert "--sentences must be from 1" in python("-m", "cupydecode", "--sentences", "0").stderr


@pytest.mark.parametrize("package", ["cupy", "matplotlib", "torch", "transformers"])
def test_import_loads_no_optional_package(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    loaded = python("-c", "import sys, cupydecode; print(*sys.modules)").stdout.split()
    assert "cupydecode" in loaded
    assert package not in loaded


@pytest.mark.parametrize(("extra", "needed"), [("hf", "torch"), ("plot", "matplotlib")])
def test_a_missing_extra_is_named(extra, needed):
    run = without(needed, f"import cupydecode; cupydecode.{extra}")
    assert f"install cupydecode's {extra} extra" in run.stderr
