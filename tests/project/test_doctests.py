"""The examples in the package's docstrings run, and print what they show."""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import cupydecode

MODULES = [each.name for each in pkgutil.walk_packages(cupydecode.__path__, "cupydecode.")]
PUBLIC = {name: getattr(cupydecode, name) for name in cupydecode.__all__}
OPTIONAL = {"cupy", "matplotlib", "torch", "transformers"}


def run(doctests):
    runner = doctest.DocTestRunner(verbose=False)
    # Those that need llguidance come last, so that a skip hides no other.
    for each in sorted(doctests, key=builds_a_grammar):
        if builds_a_grammar(each):
            pytest.importorskip("llguidance")
        assert not runner.run(each).failed


def builds_a_grammar(test):
    return any("Grammar." in example.source for example in test.examples)


@pytest.mark.parametrize("name", ["cupydecode", *MODULES])
def test_examples(name):
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        missing = getattr(error.__cause__ or error, "name", None) or ""
        if missing.partition(".")[0] not in OPTIONAL:
            raise
        pytest.skip(f"{missing} is not installed")
    run(doctest.DocTestFinder().find(module, extraglobs=PUBLIC))


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(PUBLIC[name])])
def test_examples_of_methods(name):
    """The test above misses these, since a public class names another module than its methods."""
    run(doctest.DocTestFinder().find(PUBLIC[name], module=False, extraglobs=PUBLIC))


def test_every_public_function_has_an_example():
    functions = filter(inspect.isfunction, PUBLIC.values())
    assert [each.__name__ for each in functions if ">>>" not in (each.__doc__ or "")] == []
