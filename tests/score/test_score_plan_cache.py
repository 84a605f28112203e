"""`score` never reuses the cached launch plan of an earlier call whose arguments differed.

Each test makes many calls in one process. They differ from a base call in one thing, such as an
array's strides or dtype, so two of them share a plan if that thing is missing from the cache's key.
"""

import numpy as np

from cupydecode import Score, score

from ..support.backends import Backend
from ..support.layouts import (
    FLOATS,
    OUTPUT_LAYOUTS,
    Argument,
    assert_call_matches_numpy,
    both_orders,
    input_variants,
    mask_variants,
    output,
)
from ..support.scoring import assert_gradient

ROWS, IDS = 4, 3
EVERYTHING = {"ranks": True, "entropy": True, "top_logprobs": 2}


def inputs(rng, rows, size, ids=(IDS,), layout="dense"):
    return {
        "logits": Argument(rng.standard_normal((*rows, size), np.float32), layout),
        "tokens": Argument(rng.integers(30, size=(*rows, *ids)), layout),
    }


def input_changes(rng, size):
    base = inputs(rng, [ROWS], size)
    changes = [{"logits": each} for each in input_variants(base["logits"].values, FLOATS)]
    for tokens in base["tokens"].values, base["tokens"].values[:, 0]:
        variants = input_variants(tokens, ["int64", "int32", "uint8"])
        changes += [{"tokens": each} for each in (*variants, tokens.tolist())]
    for rows in (1,), (2,), (9,), (), (ROWS,), (ROWS, 1), (ROWS, 2), (2, 2), (2, 3, 2), (3, 3, 2):
        changes += [inputs(rng, rows, size, layout=layout) for layout in ("dense", "padded")]
    changes.append(inputs(rng, [ROWS], size - 10, layout="padded"))
    changes.append(inputs(rng, [ROWS], size, [IDS - 1], "padded"))
    changes += [{"vocab_size": each} for each in (size - 20, 33, size)]
    changes += [{"bitmask": each} for each in mask_variants(rng, [ROWS], size)]
    temperatures = np.float32([3, 1, 2, 4])
    variants = input_variants(temperatures, ["float32", "float64", "float16", "int32"])
    variants += [Argument(temperatures[:1]), Argument(temperatures[2]), [3, 1, 2, 4], 0.5, 2]
    return changes + [{"temperature": each} for each in variants]


def score_out(**layouts):
    """A field whose layout is None is left out."""
    fields = {
        "logprobs": ((ROWS, IDS), "float32"),
        "status": (ROWS, "int32"),
        "ranks": ((ROWS, IDS), "int32"),
        "entropy": (ROWS, "float32"),
        "top_tokens": ((ROWS, 2), "int64"),
        "top_logprobs": ((ROWS, 2), "float32"),
    }
    layouts = dict.fromkeys(fields, "dense") | layouts
    return Score(
        **{name: layouts[name] and output(*fields[name], layouts[name]) for name in fields}
    )


@both_orders(75)
def test_score(device, order, size):
    rng = np.random.default_rng(size)
    changes = input_changes(rng, size)
    changes += [{"ranks": False}, {"entropy": False}, {"top_logprobs": 0}, {"top_logprobs": 5}]
    changes += [{"tokens": None, "ranks": False}, {"out": score_out(status=None)}]
    for name in vars(score_out()):
        changes += [{"out": score_out(**{name: layout})} for layout in OUTPUT_LAYOUTS]
    for change in changes[::order]:
        arguments = inputs(rng, [ROWS], size) | EVERYTHING | change
        assert_call_matches_numpy(device, score, score, arguments)


@both_orders(33_001)
def test_sizes_that_split_a_row_over_different_numbers_of_blocks(device, order, size):
    rng = np.random.default_rng(size)
    for rows, vocab_size in [(1, 40), (1, size), (2, size), (5, size), (17, size)][::order]:
        arguments = inputs(rng, [rows], size) | {"vocab_size": vocab_size, "entropy": True}
        assert_call_matches_numpy(device, score, score, arguments)


@both_orders(77)
def test_the_gradient(torch_device, order, size):
    """On the CPU, where nothing is planned, this checks only that the strides are followed."""
    rng = np.random.default_rng(size)
    backend, host = Backend(f"torch_{torch_device}"), Backend("torch_cpu")

    def gradient(backend, arguments):
        import torch

        given = {n: v.on(backend)[0] if type(v) is Argument else v for n, v in arguments.items()}
        weights = given.pop("weights"), given.pop("entropy_weights")
        logits = given.pop("logits").detach().requires_grad_()
        result = score(logits, entropy=True, **given)
        return backend.get(*torch.autograd.grad((result.logprobs, result.entropy), logits, weights))

    changes = input_changes(rng, size)
    for name, shape in ("weights", (ROWS, IDS)), ("entropy_weights", ROWS):
        changes += [{name: each} for each in input_variants(rng.random(shape), ["float32"])]
    for change in changes[::order]:
        arguments = inputs(rng, [ROWS], size) | change
        tokens = arguments["tokens"]
        shapes = {
            "weights": np.shape(tokens.values if type(tokens) is Argument else tokens),
            "entropy_weights": arguments["logits"].values.shape[:-1],
        }
        for name, shape in shapes.items():
            arguments.setdefault(name, Argument(rng.random(shape, np.float32)))
        dense = {n: Argument(v.on_host()) for n, v in arguments.items() if type(v) is Argument}
        expected = gradient(host, arguments | dense).astype(float)
        assert_gradient(gradient(backend, arguments), expected, size=10)
