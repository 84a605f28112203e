"""Seeded draws and stored objects stay what they were when they were released."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path
from typing import get_type_hints

import numpy as np
import pytest

import cupydecode as cd

from ..support.backends import require
from . import draws, objects

FOLDER = Path(draws.__file__).parent
# No pickle here has these fields, and they cannot be worked out from the others.
NEWER_FIELDS = {cd.Completion: ["seed"], cd.DecoderState: ["history", "prompt_lengths"]}
DRAWS = json.loads((FOLDER / "draws.json").read_text())


@pytest.mark.parametrize("size", draws.SIZES)
@pytest.mark.parametrize("path", draws.PATHS)
@pytest.mark.parametrize("call", draws.CALLS)
def test_a_seed_draws_what_it_always_has(backend, call, path, size):
    assert draws.CALLS[call](backend, size, path) == DRAWS[f"{call}, {path}, {size}"]


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


@pytest.fixture(params=[1, 2])
def version(request):
    return request.param


@pytest.fixture
def stored(version):
    return load(f"objects_{version}")


@pytest.fixture
def rebuilt(version):
    return getattr(objects, f"version_{version}")()


def assert_alike(old, new):
    """Floats may differ in their last bit from one CPU to another."""
    if isinstance(new, (list, dict)):
        assert len(old) == len(new)
        for key in new if isinstance(new, dict) else range(len(new)):
            assert_alike(old[key], new[key])
    elif isinstance(new, (float, np.ndarray)):
        np.testing.assert_allclose(old, new, rtol=1e-6, strict=True)
    else:
        assert old == new


def test_stored_objects_equal_new_ones(stored, rebuilt):
    assert stored.keys() == rebuilt.keys()
    for name, new in rebuilt.items():
        old = stored[name]
        if newer := NEWER_FIELDS.get(type(new)):
            new = dataclasses.replace(new, **dict.fromkeys(newer))
        assert type(old) is type(new) and repr(old) == repr(new), name
        if dataclasses.is_dataclass(new):
            for field in dataclasses.fields(new):
                assert_alike(getattr(old, field.name), getattr(new, field.name))


def test_stored_parameters_work(stored, rebuilt):
    new = rebuilt
    for name in (name for name in new if name.endswith("Params")):
        old = stored[name]
        assert old == new[name] == dataclasses.replace(old) == copy.deepcopy(old)
        assert hash(old) == hash(new[name])
    assert objects.decoded(stored["SamplingParams"]).result(0).tokens == stored["Completion"].tokens
    search = objects.searched(stored["BeamParams"], stored["TokenTrie"])
    assert search.result(0)[0].tokens == stored["Hypothesis"].tokens
    stored["BeamHypotheses"].reshape(2, 3, 20)
    stored["Sample"].raise_for_status()


def test_a_stored_pool_of_tensors_works(version):
    torch = pytest.importorskip("torch")
    pool = load(f"torch_pool_{version}")
    assert repr(pool) == repr(objects.pool(torch.empty(0)))
    assert (pool.output_ids_tgt == 7).all()
    pool.reshape(4, 2, 9)
    pool.init(5)
    assert torch.equal(pool.output_ids_tgt, torch.full((4, 4, 9), 5, dtype=torch.int32))


def test_a_stored_pool_of_cupy_arrays_works(version):
    like = require("cupy").put([0])
    pool = load(f"cupy_pool_{version}")
    assert repr(pool) == repr(objects.pool(like)) and (pool.output_ids_tgt == 7).all()
    pool.reshape(4, 2, 9)
    pool.init(5)
    assert pool.output_ids_tgt.shape == (4, 4, 9) and (pool.output_ids_tgt == 5).all()


def test_a_pool_can_be_stored_wherever_it_is(backend):
    pool = pickle.loads(pickle.dumps(objects.pool(backend.put([0]))))
    assert (backend.get(pool.output_ids_tgt) == 7).all()
    pool.init(5)
    assert (backend.get(pool.output_ids_tgt) == 5).all()


def test_every_class_is_stored_and_names_only_the_public_module():
    new = objects.version_2() | {"TokenBytes": cd.TokenBytes([b"", b"a"], {0: b"<s>"})}
    new["Grammar"] = cd.Grammar.__new__(cd.Grammar)  # Building one needs llguidance.
    vars(new["Grammar"]).update(kind="regex", source="a", lenient=False)
    assert pickle.loads(pickle.dumps(new["TokenBytes"])).special == {0: b"<s>"}
    classes = {each for each in map(vars(cd).get, cd.__all__) if isinstance(each, type)}
    assert classes - set(map(type, new.values())) == {cd.Decoder, cd.BeamSearch}
    assert {each.__module__ for each in classes} == {"cupydecode"}
    assert b"cupydecode." not in pickle.dumps(new)
    for each in classes:  # Argument parsers read these hints, which name types in private modules.
        assert getattr(each, "__annotations__", {}).keys() <= get_type_hints(each).keys()
