"""The counter that gives each replay of a compiled `sample(seed=None)` a seed of its own."""

import numpy as np

from cupydecode._runtime import view
from cupydecode._sample.replay_seed import replay_seed

from ..support.graphs import capture, other_stream, synchronize


def test_a_seed_stays_as_it_is_outside_a_graph(backend):
    seed = view(backend.put(2**63 - 2, np.int64), "seed")
    assert [backend.get(replay_seed(seed)) for _ in range(2)] == [2**63 - 2] * 2


def test_each_run_of_a_captured_launch_changes_the_seed(emulator, monkeypatch):
    seed = view(emulator.put(2**63 - 2, np.int64), "seed")
    monkeypatch.setattr(emulator.place, "in_capture", True)
    assert len({2**63 - 2, *(replay_seed(seed).item() for _ in range(5))}) == 6


def test_concurrent_graph_replays_get_different_seeds(gpu):
    seed, seen = view(gpu.put(7, np.int64), "seed"), {7}
    replay_seed(seed)
    synchronize()
    graphs = [capture(gpu, lambda: [replay_seed(seed) for _ in range(50)]) for _ in range(4)]
    streams = [other_stream(gpu) for _ in graphs]
    for _ in range(3):
        for (_, replay), stream in zip(graphs, streams, strict=True):
            with stream():
                replay()
        synchronize()
        seen |= {each.item() for seeds, _ in graphs for each in seeds}
    assert len(seen) == 1 + 3 * 4 * 50
