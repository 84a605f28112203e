"""The examples in the package's docstrings run, and print what they show."""

import doctest
import importlib
import inspect
import pkgutil

import pytest

import cupydecode

MODULES = [each.name for each in pkgutil.walk_packages(cupydecode.__path__, "cupydecode.")]
OPTIONAL = {"cupy", "matplotlib", "torch", "transformers"}


@pytest.mark.parametrize("name", ["cupydecode", *MODULES])
def test_examples(name):
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        missing = getattr(error.__cause__ or error, "name", None) or ""
        if missing.partition(".")[0] not in OPTIONAL:
            raise
        pytest.skip(f"{missing} is not installed")
    public = {each: getattr(cupydecode, each) for each in cupydecode.__all__}
    assert not doctest.testmod(module, extraglobs=public, verbose=False).failed


def test_every_public_function_has_an_example():
    functions = filter(inspect.isfunction, (getattr(cupydecode, n) for n in cupydecode.__all__))
    assert [each.__name__ for each in functions if ">>>" not in (each.__doc__ or "")] == []
