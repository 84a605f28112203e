"""What `sample` accepts, what it refuses, and how it behaves in streams and graphs."""

import numpy as np
import pytest

from cupydecode import Sample, Status, probabilities, sample
from cupydecode._runtime.plans import PLANS

from ..support.graphs import bystanders, capture, delayed_array, side_stream, synchronize
from ..support.layouts import FLOATS, INTEGERS, StridedArray
from ..support.logits import make_rows

LOGITS = make_rows(np.random.default_rng(0), 3, 50, "gaussian")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature"),
        ({"temperature": np.inf}, ValueError, "temperature"),
        ({"temperature": [1, np.nan, 1]}, ValueError, "temperature"),
        ({"temperature": "1"}, TypeError, "temperature"),
        ({"top_p": 1.5}, ValueError, "top_p must be from 0 to 1, got 1.5"),
        ({"top_p": [0.5, None, "1"]}, TypeError, "top_p"),
        ({"min_p": np.float32(-0.1)}, ValueError, "min_p"),
        ({"top_k": 2.5}, TypeError, "top_k"),
        ({"top_k": [1.5, 2, 3]}, TypeError, "top_k"),
        ({"top_k": [1, 2]}, ValueError, r"top_k has shape \[2\].*\[3\]"),
        ({"top_k": [[1, 2]] * 3}, ValueError, "top_k has shape"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"step": -1}, ValueError, "step"),
        ({"vocab_size": 51}, ValueError, "vocab_size must be from 1 to 50"),
        ({"vocab_size": 2.0}, TypeError, "vocab_size"),
        ({"logprobs": 5}, ValueError, "logprobs must be one of.*top_logprobs=n"),
        ({"top_logprobs": 2}, ValueError, "top_logprobs needs logprobs"),
        ({"top_logprobs": 129, "logprobs": "raw"}, ValueError, "top_logprobs"),
        ({"bitmask": [[1], [1]]}, ValueError, "bitmask has shape"),
        ({"bitmask": np.ones((3, 2), np.int64)}, TypeError, "bitmask must be int32"),
        ({"out": np.empty(3, np.int64)}, TypeError, "out must be a Sample"),
    ],
)
def test_bad_arguments(backend, options, error, message):
    with pytest.raises(error, match=message):
        sample(backend.put(LOGITS), **options)


@pytest.mark.parametrize("call", [sample, probabilities])
def test_bad_logits(backend, call):
    with pytest.raises(TypeError, match="logits must be float32"):
        call(backend.put([[1, 2]]))
    with pytest.raises(ValueError, match="V at least 1"):
        call(backend.put(np.zeros((2, 0))))
    with pytest.raises(ValueError, match="the limit is 2097152"):
        call(backend.put(np.zeros(2**21 + 1, np.float16)))


def test_a_host_mask_with_gpu_logits_is_refused(device):
    with pytest.raises(ValueError, match="bitmask is on cpu"):
        sample(device.put(LOGITS), bitmask=np.ones((3, 2), np.int32))


@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p"])
def test_a_bad_value_on_the_gpu_fails_its_row(device, name):
    logits = device.put(np.zeros((4, 5)))
    options = {name: device.put([-1, 0.5, np.nan, np.inf])}
    result = sample(logits, **options)
    assert device.get(result.status).tolist() == [3, 0, 3, Status.BAD_PARAMETER]
    assert (device.get(result.tokens) == -1).tolist() == [True, False, True, True]
    assert device.get(probabilities(logits, **options)).any(axis=1).tolist() == [0, 1, 0, 0]


def test_a_negative_step_on_the_gpu_fails_its_row(device):
    logits = device.put(np.zeros((2, 5)))
    for dtype, status in [("int8", 3), ("int64", 3), ("uint64", 0)]:
        step = device.put(np.array([-1, 0]).astype(dtype))
        assert device.get(sample(logits, step=step).status).tolist() == [status, 0]


@pytest.mark.parametrize(("integer", "real"), list(zip(INTEGERS, FLOATS * 2, strict=True)))
def test_parameter_arrays_of_any_dtype_and_strides(backend, integer, real):
    plain = {"top_k": [0, 3, 9], "seed": [7, 8, 9], "step": [0, 1, 2], "top_p": [1, 0.5, 0.75]}
    expected = sample(LOGITS, temperature=2, **plain).tokens
    arrays = {
        name: StridedArray(
            backend, np.array(v, real if name == "top_p" else integer)[:, None], "spaced"
        ).array
        for name, v in plain.items()
    }
    result = sample(backend.put(LOGITS), temperature=backend.put(2, real), **arrays)
    assert (backend.get(result.tokens) == expected).all()


def test_lists_are_sampled_on_the_cpu():
    assert sample([[0.0, 9.0]], top_k=np.int8(1)).tokens.tolist() == [1]


def test_out(backend):
    logits, options = backend.put(LOGITS), {"logprobs": "raw", "top_logprobs": 2}
    result = sample(logits, seed=0, **options)
    assert sample(logits, seed=1, out=result, **options) is result
    expected = sample(LOGITS, seed=1, **options)
    assert (backend.get(result.ranks) == expected.ranks).all()

    column = StridedArray(backend, np.zeros((3, 1), np.int64), "offset")
    sample(logits, seed=1, out=Sample(column.array))
    column.assert_holds(expected.tokens[:, None])
    for out, message in [
        (Sample(column.array), "out.logprobs is None"),
        (Sample(column.array, logprobs=backend.put([0, 0], "float32")), "must have shape"),
        (Sample(column.array, logprobs=backend.put([0, 0, 0], "float64")), "must be float32"),
        (Sample(column.array, result.ranks, result.logprobs, result.ranks), "shares memory"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            sample(logits, seed=2, logprobs="raw", out=out)
    column.assert_holds(expected.tokens[:, None])


def test_repr(backend):
    result = sample(backend.put(np.eye(17)), temperature=0)
    assert repr(result).startswith(f"Sample(tokens=<int64 [17] on {backend.place.device}>")


def test_one_launch(emulator):
    logits, emulator.place.launches = emulator.put(LOGITS), []
    sample(logits, top_k=[1, 0, 5], top_p=0.5, logprobs="filtered", top_logprobs=3)
    assert emulator.place.launches == ["sample<float32>"]


def test_graph_capture_refuses_fixed_seeds_and_host_arrays(emulator, monkeypatch):
    logits, step = emulator.put(LOGITS), emulator.put([0])
    monkeypatch.setattr(emulator.place, "in_capture", True)
    for options in ({}, {"seed": 1, "step": 2}):
        with pytest.raises(RuntimeError, match="every replay"):
            sample(logits, **options)
    with pytest.raises(RuntimeError, match="top_k is a host array"):
        sample(logits, top_k=[1, 2, 3], step=step)
    for options in ({"temperature": 0}, {"top_k": 1}, {"step": step}, {"seed": step}):
        sample(logits, **options)


def test_graph_replays_follow_the_step_and_own_their_results(gpu):
    logits, step = gpu.put(LOGITS), gpu.put([0])
    sample(logits)
    tokens, replay = capture(gpu, lambda: sample(logits, seed=3, step=step, logprobs="raw").tokens)
    others = bystanders(gpu)
    for n in range(5):
        replay()
        synchronize()
        assert (gpu.get(tokens) == sample(LOGITS, seed=3, step=n).tokens).all()
        step += 1
    assert all((gpu.get(array) == 7).all() for array in others)


def test_a_side_stream(gpu):
    with side_stream(gpu):
        result = sample(delayed_array(gpu, LOGITS), seed=0)
    assert (gpu.get(result.tokens) == sample(LOGITS, seed=0).tokens).all()


def test_out_may_alias_only_a_parameter_of_the_same_row(backend):
    logits, arrays = backend.put(LOGITS), backend.put([4, 5, 6, 7])
    spare = backend.put([0, 0, 0], "float32")
    for name, given, out in [
        ("seed", arrays[1:], Sample(arrays[:3], logprobs=spare)),
        ("step", arrays[:1], Sample(arrays[:3], logprobs=spare)),
        ("logits", logits, Sample(arrays[:3], logprobs=logits[:, 0])),
    ]:
        with pytest.raises(ValueError, match=f"shares memory with {name}"):
            sample(**{"logits": logits, name: given}, logprobs="raw", out=out)
    sample(logits, seed=arrays[:3, None], out=Sample(arrays[:3]))
    assert backend.get(arrays).tolist() == [*sample(LOGITS, seed=[4, 5, 6]).tokens, 7]


@pytest.mark.parametrize("inner", [(), (1,), (2, 3), (2, 2, 2)])
def test_one_plan_serves_every_batch_size_and_number(device, inner):
    rows = np.random.default_rng(0).normal(size=(40, *inner, 64)).astype(np.float32)
    logits, top_k = StridedArray(device, rows, "spaced").array, np.arange(40) % 5
    mask, counts = np.array([-2, 77], np.int32), []
    for size in (2, 40, 3, 17):
        options = {"temperature": 9 / size, "top_p": 1 - 1 / size, "seed": size}
        for k, device_k in [(size, size), (top_k[:size], device.put(top_k[:size]))]:
            actual = sample(logits[:size], top_k=device_k, bitmask=device.put(mask), **options)
            expected = sample(rows[:size], top_k=k, bitmask=mask, **options)
            assert (device.get(actual.tokens) == expected.tokens).all()
        counts.append(len(PLANS))
    assert len(inner) == 3 or counts[1] == counts[-1]
    with pytest.raises(ValueError, match="top_k has shape"):
        sample(logits[:5], top_k=device_k, bitmask=device.put(mask))


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        ({"temperature": -1.0}, ValueError),
        ({"top_p": 1.5}, ValueError),
        ({"min_p": float("nan")}, ValueError),
        ({"step": -1}, ValueError),
        ({"seed": 2**64}, ValueError),
        ({"top_k": 2.5}, TypeError),
    ],
    ids=str,
)
def test_a_call_with_a_cached_plan_is_still_checked(device, bad, error):
    logits, good = device.put(LOGITS), {"temperature": 1.0, "top_k": 2, "seed": 0}
    sample(logits, **good)
    with pytest.raises(error, match=next(iter(bad))):
        sample(logits, **good | bad)
