"""Importing `cupydecode.hf` names the true cause if a package is missing or broken."""

import importlib
import sys
import types

import pytest


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ModuleNotFoundError(name="torch"), "needs torch: install cupydecode's hf extra"),
        (ModuleNotFoundError("Could not import module 'Cache'"), "Could not import module 'Cache'"),
    ],
    ids=["missing", "broken"],
)
def test_the_import_names_its_cause(monkeypatch, error, message):
    class Failing(types.ModuleType):
        @property
        def decode(self):
            raise error

    monkeypatch.setitem(sys.modules, "cupydecode.hf._decode", Failing("_decode"))
    monkeypatch.delitem(sys.modules, "cupydecode.hf", raising=False)
    with pytest.raises(ImportError, match=message):
        importlib.import_module("cupydecode.hf")
