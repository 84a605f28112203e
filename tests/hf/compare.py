"""Plain generate beside ours."""

import contextlib
import copy
import functools
import warnings

import cupydecode

from ..models import tiny, torch

ENDS = [2, 6, 12, 14, 17, 20, 25, 33]  # so many that rows end early, at different steps
DICT = {"return_dict_in_generate": True}


@functools.cache
def enabled(model):
    """A copy, whose graphs serve every test that asks for it."""
    return cupydecode.hf.enable(copy.deepcopy(model))


def pair(kind, device):
    return tiny(kind, device), enabled(tiny(kind, device))


@contextlib.contextmanager
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cupydecode.hf runs")
        yield


def assert_same(ours, theirs, tolerance=2e-4):
    """For tensors, caches and transformers' outputs."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for name in theirs:
            assert_same(ours[name], theirs[name], tolerance)
    elif hasattr(theirs, "get_seq_length"):
        assert ours.get_seq_length() == theirs.get_seq_length()
    elif isinstance(theirs, (tuple, list)):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other, tolerance)
    elif torch.is_tensor(theirs):
        tolerance *= theirs.is_floating_point()
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    else:
        assert ours == theirs


def same_as_generate(model, **options):
    """Checks `decode` and `enable` against plain generate, and returns the sequences."""
    plain = model.generate(**options)
    assert_same(model.generate(**options, custom_generate=cupydecode.hf.decode), plain)
    with no_fallback():
        assert_same(enabled(model).generate(**options), plain)
    return plain


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(ids)

    def end(self):
        self.seen.append("end")
