"""Plain generate beside ours."""

import contextlib
import copy
import functools
import warnings

import cupydecode

from ..support.models import tiny, tiny_batch, torch

hf = cupydecode.hf  # only now, so that a file which needs it skips without torch
ENDS = [2, 6, 12, 14, 17, 20, 25, 33]  # so many that rows end early, at different steps
DICT = {"return_dict_in_generate": True}


@functools.cache
def enabled(model):
    """A copy, whose graphs serve every test that asks for it."""
    return hf.enable(copy.deepcopy(model))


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
    assert_same(model.generate(**options, custom_generate=hf.decode), plain)
    with no_fallback():
        assert_same(enabled(model).generate(**options), plain)
    return plain


def replays(model):
    return vars(model)["_cupydecode"].replays


def generate(model, **options):
    return model.generate(
        **tiny_batch(model) | {"max_new_tokens": 9, "min_new_tokens": 9} | options
    )


def plain(model, **options):
    twin = copy.deepcopy(model)
    hf.disable(twin)
    return generate(twin, **options)


def entries(cache):
    """Its keys and values."""
    halves = [cache]
    if hasattr(cache, "cross_attention_cache"):
        halves = [cache.self_attention_cache, cache.cross_attention_cache]
    return [(layer.keys, layer.values) for half in halves for layer in half.layers]


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(ids)

    def end(self):
        self.seen.append("end")
