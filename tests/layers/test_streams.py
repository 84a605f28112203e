"""The layers in graphs and on several streams, where their launches overlap."""

import numpy as np
import pytest

import cupydecode
from cupydecode import layers

from ..support.graphs import capture, other_stream, synchronize
from .operands import DTYPES, Operands


def new_layer(gpu, dtype, seed, wait=lambda: None):
    """Returns a step in which each call reads what the last one wrote, even as its weights."""
    make = Operands(gpu, np.random.default_rng(seed), dtype)
    x, norm, cos, keys, values = (
        make.normal(*shape)[0]
        for shape in [(64, 1, 1024), (1024,), (1, 1, 64), *[(1, 2, 3000, 64)] * 2]
    )
    weight, lengths = make.normal(1024, 1024, scale=1 / 32)[0], gpu.put([2900])

    def then(result):
        wait()
        return result

    def step():
        h = then(layers.linear(x, weight, norm=norm, constant_weights=True))
        h = then(layers.rms_norm(h, norm, residual=x))
        heads = h[:1].reshape(1, 1, 16, 64)
        new = heads[:, :, :12], heads[:, :, 12:14], heads[:, :, 14:]
        query = then(layers.rotate_and_store(*new, cos, cos, keys, values, lengths))
        seen = then(layers.attend(query, keys, values, lengths, scale=0.02))
        rows = then(layers.rms_norm(h[:, 0, :768], seen.reshape(768)))
        return then(layers.linear(seen.reshape(1, 768), rows))

    return step, x


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_graph_gives_what_calls_with_waits_between_them_do(gpu, dtype):
    (step, x), (slow_step, slow_x) = new_layer(gpu, dtype, 0), new_layer(gpu, dtype, 0, synchronize)
    step()
    result, replay = capture(gpu, step)
    for seed in range(8):
        x[...] = slow_x[...] = gpu.put(np.random.default_rng(seed).normal(size=x.shape), dtype)
        replay()
        assert np.array_equal(gpu.get(result), gpu.get(slow_step()))


def test_streams_share_nothing(gpu):
    steps = [new_layer(gpu, "bfloat16", seed)[0] for seed in range(4)]
    expected = [gpu.get(step()) for step in steps]
    if gpu.name == "cupy":  # Each of these graphs has a memory pool of its own.
        graphs = [(graph(), graph) for graph in map(cupydecode.capture, steps)]
    else:
        graphs = [capture(gpu, step) for step in steps]
    streams = [other_stream(gpu) for _ in steps]
    for _ in range(10):
        synchronize()
        for stream, (_, replay) in list(zip(streams, graphs, strict=True)) * 3:
            with stream():
                replay()
        synchronize()
        assert all(map(np.array_equal, [gpu.get(result) for result, _ in graphs], expected))
