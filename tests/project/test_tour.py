"""The notebook runs from top to bottom, and prints what its text says."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

pyplot = pytest.importorskip("matplotlib.pyplot")

ROOT = Path(__file__).parents[2]
TOUR = ROOT / "examples" / "tour.ipynb"
CODE = [cell for cell in json.loads(TOUR.read_bytes())["cells"] if cell["cell_type"] == "code"]
OPTIONAL = ["hypothesis", "llguidance", "torch", "transformers"]


def test_it_is_stored_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in CODE)


def test_as_plain_python(capsys):
    pyplot.switch_backend("agg")
    names, printed = {}, {}
    for cell in CODE:
        exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
        printed[cell["id"]] = capsys.readouterr().out
    pyplot.close("all")

    assert "sat has the logit 1.39, and -0.11 after" in printed["why"]
    assert "It keeps 0 of" in printed["test"] and printed["fix"] == "No fault was found.\n"
    assert "1.0, the draws are right" in printed["draws"] and "0.2, the sampler" in printed["draws"]
    assert "finish_reason='end'" in printed["loop"]
    assert ("4 ended" if find_spec("llguidance") else "needs llguidance") in printed["grammar"]
    has_hf = find_spec("torch") and find_spec("transformers")
    assert ("The same tokens: True" if has_hf else "This cell needs") in printed["hf"]


def test_in_a_kernel_without_the_optional_packages(monkeypatch):
    nbclient, nbformat, _ = map(pytest.importorskip, ["nbclient", "nbformat", "ipykernel"])
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel then draws inline
    notebook = nbformat.read(TOUR, as_version=4)
    hide = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL}))"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(hide))
    nbclient.execute(notebook, cwd=str(ROOT), timeout=300)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (5, 2)
    assert sum("This cell needs" in output.get("text", "") for output in outputs) == 4
