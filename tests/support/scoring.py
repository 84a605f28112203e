"""Arguments that reach every path of `score`, and its definition in float64."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from .layouts import generators
from .logits import SIZES, batches, pack_mask


@st.composite
def score_cases(draw, sizes=SIZES):
    """Draws logits, tokens, the other arguments, and the ids that the mask and vocab_size allow."""
    logits, rng = draw(batches(sizes)), draw(generators)
    rows, size = logits.shape
    options = {"temperature": draw(st.sampled_from([1.0, 1.0, 0.6, 30.0, 0.01, None]))}
    if options["temperature"] is None:
        options["temperature"] = rng.uniform(0.3, 2, rows)
    if draw(st.booleans()):
        size = options["vocab_size"] = int(rng.integers(1, size + 1))
    allowed = np.ones((rows, size), bool)
    if masked_fraction := draw(st.sampled_from([0, 0, 0.5, 0.99])):
        allowed[:, 1:] = rng.random((rows, size - 1)) > masked_fraction
        options["bitmask"] = pack_mask(allowed)

    ids_shape = draw(st.sampled_from([(), (), (1,), (3,), (40,), (600,)]))
    tokens = rng.integers(0, size, (rows, *ids_shape))
    likely = np.argsort(-logits[:, :size].astype(np.float32))[:, :4]
    picks = np.take_along_axis(likely, tokens.reshape(rows, -1) % likely.shape[1], 1)
    tokens = np.where(rng.random(tokens.shape) < 0.3, picks.reshape(tokens.shape), tokens)
    tokens[rng.random(tokens.shape) < 0.15] = -100
    return logits, tokens, options, allowed


def put_arrays(backend, options):
    return {k: backend.put(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}


def definition(logits, tokens, options, allowed, top=0):
    """Computes each field of a Score by a full sort."""
    x = logits[:, : allowed.shape[1]].astype(np.float32).astype(np.float64)
    x = np.where(allowed, x, -np.inf)
    best, temperature = x.max(1, keepdims=True), np.reshape(options["temperature"], (-1, 1))
    with np.errstate(invalid="ignore"):
        logs = np.where(x == best, 0, (x - best) / temperature)
    logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    order = np.argsort(-x, axis=1, kind="stable")
    possible = (x > -np.inf).sum(1, keepdims=True)
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, 1 + np.minimum(np.arange(x.shape[1]), possible), 1)

    ids = tokens.reshape(len(x), -1)
    is_scored = (ids >= 0).any(1)
    top_tokens = np.pad(order, [(0, 0), (0, top)])[:, :top]
    listed = (np.arange(top) < possible) & is_scored[:, None]

    def pick(values):
        return np.where(ids < 0, 0, np.take_along_axis(values, ids.clip(0), 1)).reshape(
            tokens.shape
        )

    return {
        "logprobs": pick(logs),
        "status": np.zeros(len(x), int),
        "ranks": pick(ranks),
        "entropy": -(np.exp(logs) * np.where(logs > -np.inf, logs, 0)).sum(1) * is_scored,
        "top_tokens": np.where(listed, top_tokens, -1),
        "top_logprobs": np.where(listed, np.take_along_axis(logs, top_tokens, 1), -np.inf),
    }


def assert_matches(backend, result, expected):
    for name, array in vars(result).items():
        if array is not None:
            got = backend.get(array)
            assert got.shape == expected[name].shape
            with np.errstate(invalid="ignore"):
                error = np.abs(got - expected[name]) / np.maximum(1, np.abs(expected[name]))
            close = (got == expected[name]) | (error <= (1e-5 if got.dtype.kind == "f" else 0))
            assert close.all(), (name, got[~close], expected[name][~close])


def expected_gradient(logits, tokens, options, allowed, weights, entropy_weights):
    """The gradient by torch's autograd in float64, and the magnitude of each row's terms."""
    import torch

    given = torch.from_numpy(logits.astype(np.float32)).double().requires_grad_()
    temperature = np.reshape(options["temperature"], (-1, 1)).astype(np.float32)
    x = given[:, : allowed.shape[1]].masked_fill(torch.from_numpy(~allowed), -np.inf)
    logs = (x / torch.from_numpy(temperature)).log_softmax(1)
    ids = tokens.reshape(len(x), -1)
    g = (ids >= 0) * (0.0 if weights is None else weights.reshape(ids.shape).astype(float))
    h = (ids >= 0).any(1) * (0.0 if entropy_weights is None else entropy_weights.astype(float))
    entropy = -(logs.exp() * logs.clamp(min=-1e300)).sum(1)
    outputs = logs.gather(1, torch.from_numpy(ids.clip(0))), entropy
    (result,) = torch.autograd.grad(outputs, given, (torch.from_numpy(g), torch.from_numpy(h)))
    return result.numpy(), (np.abs(g).sum(1) + np.abs(h))[:, None] / temperature


def assert_gradient(got, expected, size):
    """Allows for the dtype's rounding, and for float32's error where terms of `size` cancel."""
    info = ml_dtypes.finfo(got.dtype)
    allowed = max(float(info.eps), 2e-5) * np.abs(expected) + float(info.smallest_subnormal)
    wrong = ~(np.abs(got.astype(float) - expected) <= allowed + 2e-6 * size)
    assert not wrong.any(), (got[wrong], expected[wrong])
