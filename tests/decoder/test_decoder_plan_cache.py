"""A `Decoder` never reuses the cached launch plan of an earlier call whose arguments differed.

Each test makes many calls on one decoder. They differ from a base call in one thing, such as an
array's strides or dtype, so two of them share a plan if that thing is missing from the cache's key.
"""

import numpy as np

from cupydecode import Decoder, SamplingParams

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

SLOTS, DRAFTS = 4, 2
INDEX_TYPES = ["int64", "int32", "int8"]


class DecoderPair:
    """A decoder on a backend and one on NumPy, which get the same calls."""

    def __init__(self, backend, size, seed=0):
        self.backend = backend
        options = {"vocab_size": size, "max_length": 600, "max_drafts": DRAFTS, "pad_id": -1}
        self.actual = Decoder(SLOTS, like=backend.like, **options)
        self.expected = Decoder(SLOTS, like=HOST.like, **options)
        prompts = np.random.default_rng(seed).integers(3, size=(SLOTS, 60))
        for slot, prompt in enumerate(prompts):
            params = SamplingParams(seed=seed + slot, frequency_penalty=0.05, logprobs="raw")
            self.actual.start(slot, prompt, params)
            self.expected.start(slot, prompt, params)

    def check(self, method, arguments):
        calls = getattr(self.actual, method), getattr(self.expected, method)
        assert_call_matches_numpy(self.backend, *calls, arguments)
        for name, array in vars(self.expected.state).items():
            assert_close(self.backend.get(getattr(self.actual.state, name)), array)
        assert self.expected.state.running.all()


def random_logits(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def slot_variants():
    slots = np.array([2, 0, -1, 1])
    variants = [each for each in input_variants(slots, INDEX_TYPES) if each.layout != "broadcast"]
    return [*variants, Argument(slots[:, None]), slots.tolist(), None]


def step_calls(rng, size):
    """The keyword arguments of calls that both `step` and `draft` take."""
    changes = [{"logits": each} for each in input_variants(random_logits(rng, SLOTS, size), FLOATS)]
    for shape in (SLOTS, 1, size), (SLOTS, size + 9):
        changes += [
            {"logits": Argument(random_logits(rng, *shape), x)} for x in ("dense", "padded")
        ]
    changes += [{"slots": each} for each in slot_variants()]
    for slots in [3], [1, 2], [3, -1, 0, -1, 2, 1]:
        logits = Argument(random_logits(rng, len(slots), size))
        changes.append({"logits": logits, "slots": Argument(np.array(slots))})
    changes += [{"bitmask": each} for each in mask_variants(rng, [SLOTS], size)]
    changes += [{"out": output(SLOTS, "int64", layout)} for layout in OUTPUT_LAYOUTS]
    changes.append({"out": output((SLOTS, 1), "int64")})
    return [{"logits": Argument(random_logits(rng, SLOTS, size))} | each for each in changes]


def verify_inputs(rng, size, rows=SLOTS, count=DRAFTS, layout="dense"):
    """The logits favour the drafts, so that most are accepted."""
    drafts, logits = (
        rng.integers(size, size=(rows, count)),
        random_logits(rng, rows, count + 1, size),
    )
    np.put_along_axis(logits[:, :count], drafts[..., None], 7, axis=2)
    return {"logits": Argument(logits, layout), "drafts": Argument(drafts, layout)}


def verify_calls(rng, size):
    base = verify_inputs(rng, size)
    logits, drafts = base["logits"].values, base["drafts"].values
    changes = [{"logits": each} for each in input_variants(logits, FLOATS)]
    changes += [
        {"drafts": each} for each in (*input_variants(drafts, INDEX_TYPES), drafts.tolist())
    ]
    changes += [verify_inputs(rng, size, SLOTS, count, "padded") for count in range(DRAFTS + 1)]
    changes += [{"slots": each} for each in slot_variants()]
    for slots in [3], [1, 2], [3, -1, 0, -1, 2, 1]:
        changes.append(verify_inputs(rng, size, len(slots)) | {"slots": Argument(np.array(slots))})
    changes += [{"bitmask": each} for each in mask_variants(rng, [SLOTS, DRAFTS + 1], size)]
    for layout in OUTPUT_LAYOUTS:
        for first, second in (layout, "dense"), ("dense", layout):
            tokens = output((SLOTS, DRAFTS + 1), "int64", first)
            changes.append({"out": (tokens, output(SLOTS, "int32", second))})

    for lengths in [3, 1, 0, 2], [3, 3, 2, 3]:
        packed, offsets = logits[np.arange(DRAFTS + 1) < np.c_[lengths]], np.cumsum([0, *lengths])
        ragged = {"logits": Argument(packed), "offsets": Argument(offsets)}
        changes.append(ragged)
    changes += [ragged | {"logits": each} for each in input_variants(packed, ["float32"])]
    changes += [ragged | {"offsets": each} for each in input_variants(offsets, INDEX_TYPES)]
    changes += [ragged | {"bitmask": each} for each in mask_variants(rng, [len(packed)], size)[:3]]
    return [base | each for each in changes]


@both_orders(75)
def test_step(device, order, size):
    pair = DecoderPair(device, size)
    for arguments in step_calls(np.random.default_rng(size), size)[::order]:
        pair.check("step", arguments)


@both_orders(77)
def test_verify_and_draft(device, order, size):
    """The two launch the same kernel, so they are tested on one decoder."""
    pair, rng = DecoderPair(device, size), np.random.default_rng(size)
    calls = [("verify", each) for each in verify_calls(rng, size)]
    calls += [("draft", each) for each in step_calls(rng, size)]
    base = verify_inputs(rng, size)
    drafts, logits = base["drafts"].values, Argument(random_logits(rng, SLOTS, size))
    variants = [*input_variants(drafts, INDEX_TYPES), Argument(drafts[:, :1], "padded"), None]
    calls += [("draft", {"logits": logits, "drafts": each}) for each in variants]
    for method, arguments in calls[::order]:
        pair.check(method, arguments)


@both_orders(79)
def test_lookup(device, order, size):
    changes = [{"n": 2}, {"min_match": 5}, {"max_match": 2}, {"slots": Argument(np.array([1, 2]))}]
    changes += [{"slots": each} for each in slot_variants()]
    changes += [{"out": output((SLOTS, 3), "int64", layout)} for layout in OUTPUT_LAYOUTS]
    changes.append({"n": 2, "out": output((SLOTS, 2), "int64", "padded")})
    pair = DecoderPair(device, size)
    for change in changes[::order]:
        pair.check("lookup", {"n": 3} | change)


def test_decoders_of_one_shape_keep_their_own_state(device):
    rng, size = np.random.default_rng(0), 81
    pairs = [DecoderPair(device, size, seed) for seed in (0, 10)]
    for pair in pairs * 2:
        pair.check("lookup", {"n": 3})
        pair.check("draft", {"logits": Argument(random_logits(rng, SLOTS, size))})
        pair.check("step", {"logits": Argument(random_logits(rng, SLOTS, size))})
        pair.check("verify", verify_inputs(rng, size))


@both_orders(33_001)
def test_batch_sizes_that_split_a_row_over_different_numbers_of_blocks(device, order, size):
    pair, rng = DecoderPair(device, size), np.random.default_rng(size)
    for slots in [[3], [1, 2], [3, -1, 0, -1, 2, 1]][::order]:
        rows, named = len(slots), {"slots": Argument(np.array(slots))}
        pair.check("step", named | {"logits": Argument(random_logits(rng, rows, size))})
        pair.check("verify", named | verify_inputs(rng, size, rows, count=1))
