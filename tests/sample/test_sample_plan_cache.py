"""A call never reuses the cached launch plan of an earlier call whose arguments differed.

Each test makes many calls in one process. They differ from a base call in one thing, such as an
array's strides or dtype, so two of them share a plan if that thing is missing from the cache's key.
"""

import numpy as np

from cupydecode import Sample, probabilities, sample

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

ROWS = 4
SCALARS = {"temperature": 1.5, "top_k": 30, "top_p": 0.95, "min_p": 0.01}
PER_ROW = {
    "temperature": ([3, 1, 2, 0], ["float32", "float64", "float16", "int32"]),
    "top_k": ([2, 40, 5, 9], ["int32", "int64", "uint8"]),
    "top_p": ([0.3, 0.9, 0.5, 0.7], ["float32", "float64", "float16", "bfloat16"]),
    "min_p": ([0.6, 0.02, 0.3, 0.2], ["float32", "float64"]),
    "seed": ([5, 6, 7, 8], ["int64", "uint64", "int32"]),
    "step": ([9, 2, 4, 1], ["int32", "int64"]),
}


def random_logits(rng, *shape):
    """Row 2 has no candidate, so that `status` and `invalid_token` show."""
    logits = rng.normal(0, 1, shape).astype(np.float32)
    logits.reshape(-1, shape[-1])[2:3] = -np.inf
    return logits


def calls(size, scalars):
    """The keyword arguments of calls that both `sample` and `probabilities` take."""
    rng = np.random.default_rng(size)
    changes = [{"logits": each} for each in input_variants(random_logits(rng, ROWS, size), FLOATS)]
    for rows in (1,), (2,), (9,), (), (ROWS, 1), (ROWS, 2), (2, 2), (2, 3, 2), (3, 3, 2):
        logits = random_logits(rng, *rows, size)
        changes += [{"logits": Argument(logits, layout)} for layout in ("dense", "padded")]
    changes.append({"logits": Argument(random_logits(rng, ROWS, size - 10), "padded")})
    changes += [{"vocab_size": each} for each in (size - 20, 33, size)]
    changes += [{"bitmask": each} for each in mask_variants(rng, [ROWS], size)]
    for name in scalars:
        values, dtypes = PER_ROW[name]
        array = np.array(values, dtypes[0])
        variants = [*input_variants(array, dtypes), Argument(array[:1]), Argument(array[1])]
        changes += [{name: each} for each in (*variants, values, values[0], values[1])]
        for rows in 1, 2:
            logits = Argument(random_logits(rng, rows, size))
            changes.append({"logits": logits, name: Argument(array[:rows])})
        for shape in (2,), (2, 1), (1, 2), (2, 2):
            given = Argument(np.resize(array, shape))
            changes.append({"logits": Argument(random_logits(rng, 2, 2, size)), name: given})
    return [{"logits": Argument(random_logits(rng, ROWS, size))} | scalars | c for c in changes]


def sample_out(rows=ROWS, top=3, **layouts):
    """A field whose layout is None is left out."""
    dtypes = {"tokens": "int64", "status": "int32", "logprobs": "float32", "ranks": "int32"}
    dtypes |= {"top_tokens": "int64", "top_logprobs": "float32"}
    fields = {}
    for name, dtype in dtypes.items():
        if layout := layouts.get(name, "dense"):
            fields[name] = output((rows, top) if "top" in name else rows, dtype, layout)
    return Sample(**fields)


@both_orders(75)
def test_sample(device, order, size):
    for arguments in calls(size, SCALARS | {"seed": 1, "step": 3})[::order]:
        assert_call_matches_numpy(device, sample, sample, arguments | {"logprobs": "filtered"})


@both_orders(77)
def test_sample_with_out(device, order, size):
    for arguments in calls(size, SCALARS | {"seed": 1, "step": 3})[::order]:
        rows = arguments["logits"].values.shape[:-1]
        out = Sample(output(rows, "int64"), output(rows, "int32"), output(rows, "float32"))
        arguments |= {"logprobs": "filtered", "out": out}
        assert_call_matches_numpy(device, sample, sample, arguments)


@both_orders(79)
def test_probabilities(device, order, size):
    for arguments in calls(size, SCALARS)[::order]:
        assert_call_matches_numpy(device, probabilities, probabilities, arguments)


@both_orders(81)
def test_the_results_that_sample_is_asked_for(device, order, size):
    rng = np.random.default_rng(size)
    changes = [{}, {"logprobs": "filtered"}, {"invalid_token": 7}]
    changes += [each | {"out": sample_out()} for each in changes]
    changes += [{"top_logprobs": 0}, {"top_logprobs": 2}, {"logprobs": None, "top_logprobs": 0}]
    changes += [{"out": sample_out(status=None)}, {"out": sample_out(ranks=None)}]
    for name in vars(sample_out()):
        changes += [{"out": sample_out(**{name: layout})} for layout in OUTPUT_LAYOUTS[1:]]
    for top in 2, 3:
        out = sample_out(top=top, top_tokens="padded", top_logprobs="padded")
        changes.append({"top_logprobs": top, "out": out})
    for change in changes[::order]:
        arguments = {"logits": Argument(random_logits(rng, ROWS, size)), "seed": 1, **SCALARS}
        arguments |= {"logprobs": "raw", "top_logprobs": 3} | change
        assert_call_matches_numpy(device, sample, sample, arguments)


@both_orders(33_001)
def test_batch_sizes_that_split_a_row_over_different_numbers_of_blocks(device, order, size):
    rng = np.random.default_rng(size)
    for rows in [1, 2, 3, 5, 17][::order]:
        arguments = {"logits": Argument(random_logits(rng, rows, size)), "top_k": 20}
        assert_call_matches_numpy(device, probabilities, probabilities, arguments)
        for out in None, Sample(output(rows, "int64")):
            assert_call_matches_numpy(device, sample, sample, arguments | {"seed": 1, "out": out})
