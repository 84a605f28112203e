"""The notebook runs from top to bottom."""

import json
from pathlib import Path

import pytest

pyplot = pytest.importorskip("matplotlib.pyplot")

ROOT = Path(__file__).parents[2]
TOUR = ROOT / "examples" / "tour.ipynb"
CODE = [cell for cell in json.loads(TOUR.read_bytes())["cells"] if cell["cell_type"] == "code"]


def test_it_is_stored_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in CODE)


def test_as_plain_python():
    pyplot.switch_backend("agg")
    names = {}
    for cell in CODE:
        exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
    pyplot.close("all")


def test_in_a_kernel(monkeypatch):
    nbclient, nbformat, _ = map(pytest.importorskip, ["nbclient", "nbformat", "ipykernel"])
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel then draws inline
    notebook = nbformat.read(TOUR, as_version=4)
    nbclient.execute(notebook, cwd=str(ROOT), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
