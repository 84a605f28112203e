"""The manual's Python blocks run, and its links lead somewhere."""

import re
import sys

import pytest

from ..support.backends import obstacle, require
from ..support.sources import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
LINKING_PAGES = [*PAGES, "CONTRIBUTING.md", "kernels/README.md"]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# A block that contains one of these strings needs that package or backend.
PACKAGES = {
    "import torch": "torch",
    "from transformers": "transformers",
    ".plot.": "matplotlib",
    "import jax": "jax",
    "Grammar": "llguidance",
}
BACKENDS = {"cp.cuda.": "cupy", "torch.cuda.": "torch_cuda"}


def python_blocks(page):
    """Each block, padded with blank lines so that a traceback gives the page's line numbers."""
    text = (ROOT / page).read_text(encoding="utf-8")
    found = [block for block in FENCED.finditer(text) if block[1] == "python"]
    assert len(found) == text.count("```python"), f"{page} has an indented or unclosed block"
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in found]


def prose(path):
    return FENCED.sub("", path.read_text(encoding="utf-8"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    path = ROOT / page
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(path)):
        file, _, anchor = target.partition("#")
        yield (path.parent / file).resolve() if file else path, anchor


@pytest.fixture
def _closing_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.mark.usefixtures("_closing_figures")
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)])
def test_blocks_run(page, monkeypatch):
    """A page's blocks run in order in one namespace, until one needs something that is missing."""
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # JAX would take most of a GPU's memory.
    namespace = {}
    for code in python_blocks(page):
        for marker, package in PACKAGES.items():
            if marker in code:
                pytest.importorskip(package)
        for marker, backend in BACKENDS.items():
            if marker in code:
                require(backend)
        if obstacle("cupy"):
            code = code.replace("import cupy as cp", "import numpy as cp")
        exec(compile(code, str(ROOT / page), "exec"), namespace)


@pytest.mark.parametrize("page", LINKING_PAGES)
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert {(ROOT / page).resolve() for page in PAGES[1:]} <= {path for path, _ in links(PAGES[0])}
