"""Helpers that compare an enabled model's results with plain generate's."""

import contextlib
import copy
import functools
import warnings

import cupydecode

from ..support.models import tiny, tiny_batch, torch

hf = cupydecode.hf  # This loads only now, so that a test file skips if torch is missing.
_replay = hf._replay
CACHE = _replay.call.CACHE
ENDS = [2, 6, 12, 14, 17, 20, 25, 33]  # With so many end ids, rows end early and unevenly.
DICT = {"return_dict_in_generate": True}


@functools.cache
def enabled(model):
    """Returns an enabled copy of the model, which all tests share, with its graphs."""
    return hf.enable(copy.deepcopy(model))


def pair(kind, device):
    return tiny(kind, device), enabled(tiny(kind, device))


@contextlib.contextmanager
def no_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cupydecode.hf runs")
        yield


def assert_same(ours, theirs, tolerance=2e-4):
    """Compares tensors, caches and transformers' outputs by value."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for name in theirs:
            if name == CACHE and "beam_indices" in theirs:
                assert_same_beam_caches(ours[name], theirs, tolerance)
            else:
                assert_same(ours[name], theirs[name], tolerance)
    elif hasattr(theirs, "get_seq_length"):
        assert ours.get_seq_length() == theirs.get_seq_length()
        assert_same(keys_and_values(ours), keys_and_values(theirs), tolerance)
        assert_same(states(ours), states(theirs), tolerance)
    elif isinstance(theirs, (tuple, list)):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other, tolerance)
    elif torch.is_tensor(theirs):
        tolerance *= theirs.is_floating_point()
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    else:
        assert ours == theirs


def assert_same_beam_caches(cache, plain_output, tolerance):
    """Checks that each beam of plain generate's cache is among the same request's beams in ours.

    The order may differ, as the manual says. Plain generate also goes on with a request that has
    ended, so a request's positions are compared only as far as its longest sequence reaches.
    """
    theirs, indices = plain_output[CACHE], plain_output.beam_indices
    assert type(cache) is type(theirs) and cache.get_seq_length() == theirs.get_seq_length()
    if hasattr(theirs, "cross_attention_cache"):
        assert_same(cache.cross_attention_cache, theirs.cross_attention_cache, tolerance)
        cache, theirs = cache.self_attention_cache, theirs.self_attention_cache
    steps = theirs.get_seq_length() + 1 - (plain_output.sequences.shape[1] - indices.shape[1])
    requests = len(indices[:, 0].unique())  # Each sequence starts at its request's first beam.
    lengths = (indices >= 0).sum(1).view(requests, -1).amax(1).tolist()
    for pairs in zip(keys_and_values(cache), keys_and_values(theirs), strict=True):
        mine, other = (torch.stack(each, 1).unflatten(0, (requests, -1)) for each in pairs)
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        for request, length in enumerate(lengths):
            end = max(other.shape[-2] - (steps - length), 0)
            found, expected = mine[request, ..., :end, :], other[request, ..., :end, :]
            close = torch.isclose(found[None], expected[:, None], rtol=tolerance, atol=tolerance)
            assert close.flatten(2).all(2).any(1).all(), f"request {request} lacks a beam"


def same_as_generate(model, **options):
    """Checks `decode` and `enable` against plain generate, and returns the sequences."""
    plain = model.generate(**options)
    assert_same(model.generate(**options, custom_generate=hf.decode), plain)
    with no_fallback():
        assert_same(enabled(model).generate(**options), plain)
    return plain


def pool_of(model):
    return vars(model)["_cupydecode"].pool


def generate(model, **options):
    return model.generate(
        **tiny_batch(model) | {"max_new_tokens": 9, "min_new_tokens": 9} | options
    )


def plain(model, **options):
    clone = copy.deepcopy(model)
    hf.disable(clone)
    return generate(clone, **options)


def keys_and_values(cache):
    parts = [cache]
    if hasattr(cache, "cross_attention_cache"):
        parts = [cache.self_attention_cache, cache.cross_attention_cache]
    layers = [layer for part in parts for layer in part.layers]
    return [(each.keys, each.values) for each in layers if getattr(each, "keys", None) is not None]


def states(cache):
    """Returns all else that the layers hold, flags and counts included."""
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [{k: v for k, v in vars(each).items() if k not in ("keys", "values")} for each in layers]


class Streamer:
    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(ids)

    def end(self):
        self.seen.append("end")
