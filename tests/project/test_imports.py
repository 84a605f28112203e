"""Includes and imports run one way, down the layers of docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re

from ..support.sources import ROOT

KERNEL_LAYERS = [
    "core",
    "row",
    "sampling",
    "scoring",
    "shards",
    "rules",
    "decoder",
    "beam",
    "blocks",
    "layers",
]


PYTHON_LAYERS = [
    "_constants",
    "_runtime",
    "_grammar",
    "_params",
    "reference",
    "_arguments",
    "_requests",
    "_sample _score _decoder _beam_search _blocks layers",
    "_shards",
    "_torch _pickles",
    "hf plot distributed testing __main__",
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in (ROOT / "cupydecode").rglob("*.py")}


def imports(name):
    """The package's own modules, also those imported in a function or only for their types."""
    path, found = MODULES[name], set()
    package = name if path.stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            named = (f"{source}.{alias.name}" for alias in node.names)
            found |= {each if each in MODULES else source for each in named}
    # These two load the custom ops from above on first use, because torch is optional.
    if name in ("cupydecode._runtime.tracing", "cupydecode._score.score"):
        found = {each for each in found if not each.startswith("cupydecode._torch")}
    return found & MODULES.keys()


IMPORTS = {name: imports(name) for name in MODULES}


def test_a_kernel_includes_only_its_own_layer_and_lower_ones():
    includes = {
        path.relative_to(ROOT / "kernels").as_posix(): re.findall(
            r'#include "(.*)"', path.read_text(encoding="utf-8")
        )
        for path in (ROOT / "kernels").rglob("*.cu*")
    }
    graphlib.TopologicalSorter(includes).prepare()  # This raises on a cycle.
    for file, headers in includes.items():
        own, *used = (KERNEL_LAYERS.index(each.partition("/")[0]) for each in (file, *headers))
        assert max(used, default=0) <= own, file


def test_no_imports_form_a_cycle():
    # The package's root loads its extras on first use, and names them for type checkers.
    graph = {name: used for name, used in IMPORTS.items() if name != "cupydecode"}
    graphlib.TopologicalSorter(graph).prepare()


def test_a_package_imports_only_itself_and_lower_ones():
    def layer(name):
        (found,) = [i for i, row in enumerate(PYTHON_LAYERS) if name.split(".")[1] in row.split()]
        return found

    for name, used in IMPORTS.items():
        if name != "cupydecode":
            lower = [each for each in used if each != "cupydecode"]
            assert max(map(layer, lower), default=0) <= layer(name), name
            assert "cupydecode" not in used or layer(name) == len(PYTHON_LAYERS) - 1, name


def test_the_replay_package_knows_nothing_of_the_loop_above_it():
    inside = {name for name in MODULES if name.split(".")[1:3] == ["hf", "_replay"]}
    used = set().union(*map(IMPORTS.get, inside)) - inside
    assert [name for name in used if name.startswith("cupydecode.hf")] == []
