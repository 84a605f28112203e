"""`BeamSearch.step` never reuses the cached launch plan of a call whose arguments differed.

The calls differ from a base call in one thing, such as an array's strides or dtype, so two of them
share a plan if that thing is missing from the cache's key.
"""

import numpy as np

from cupydecode import BeamParams, BeamSearch

from ..support.decoding import HOST, assert_close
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

SLOTS, WIDTH = 2, 3
BEAMS = SLOTS * WIDTH


def started(backend, size, prompt=()):
    search = BeamSearch(SLOTS, beam_width=WIDTH, vocab_size=size, max_length=99, like=backend.like)
    # Without a log-softmax the scores are exact, so that every backend sees the same ties.
    params = BeamParams(normalize="never", repetition_penalty=2)
    search.start_many(range(SLOTS), [prompt] * SLOTS, params)
    return search


def random_logits(rng, *shape):
    return -rng.random(shape, np.float32)


def check_step(backend, actual, expected, arguments):
    assert_call_matches_numpy(backend, actual.step, expected.step, arguments)
    assert_close(backend.get(actual.results().cum_logprobs), expected.results().cum_logprobs)
    assert not expected.finished()


@both_orders(75)
def test_step(device, order, size):
    rng = np.random.default_rng(size)
    changes = [{"logits": each} for each in input_variants(random_logits(rng, BEAMS, size), FLOATS)]
    for shape in (BEAMS, 1, size), (BEAMS, size + 9), (SLOTS, size):
        changes += [
            {"logits": Argument(random_logits(rng, *shape), x)} for x in ("dense", "padded")
        ]
    changes += [{"bitmask": each} for each in mask_variants(rng, [BEAMS], size)]
    for mask in mask_variants(rng, [SLOTS], size)[:2]:
        changes.append({"logits": Argument(random_logits(rng, SLOTS, size)), "bitmask": mask})
    for layout in OUTPUT_LAYOUTS:
        dense, strided = output(BEAMS, "int64"), output(BEAMS, "int64", layout)
        changes += [{"out": (strided, dense)}, {"out": (dense, strided)}]
    changes.append({"out": (output((BEAMS, 1), "int64"),) * 2})

    actual, expected = started(device, size), started(HOST, size)
    for change in [{}, *changes[::order]]:  # The first step makes all the beams live.
        arguments = {"logits": Argument(random_logits(rng, BEAMS, size))} | change
        check_step(device, actual, expected, arguments)


def test_searches_of_one_shape_keep_their_own_state(device):
    rng, size = np.random.default_rng(0), 77
    pairs = [(started(device, size, ids), started(HOST, size, ids)) for ids in ([], range(40))]
    for pair in pairs * 2:
        check_step(device, *pair, {"logits": Argument(random_logits(rng, BEAMS, size))})
