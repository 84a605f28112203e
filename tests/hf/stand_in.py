"""Lets the graphs' path run on the CPU, and with caches that are small enough to grow."""

import functools

from cupydecode.hf import _loop
from cupydecode.hf._replay import graph_runner, graphs, memory, workspace

from .tape import Tape


def list_captures(monkeypatch, device, taped=False):
    """Returns a list that gets an item for each capture.

    On the CPU a graph is the function that it would have captured, which later calls run again.
    With `taped`, the model's part of it is a `Tape`, which is as strict as a real graph. The loop
    also learns of an end one step late, as it does on a GPU.
    """
    seen, capture = [], graphs.GraphRecorder.capture

    def listed(recorder, work):
        seen.append(None)
        if device == "cuda":
            return capture(recorder, work)
        return functools.partial(_run_taped, Tape(), work) if taped else work

    monkeypatch.setattr(graphs.GraphRecorder, "capture", listed)
    monkeypatch.setattr(memory, "GROWTH_STEP", 8)
    monkeypatch.setattr(graph_runner, "HEADROOM", 2)
    if device == "cpu":
        monkeypatch.setattr(graphs, "available", lambda device: True)
        monkeypatch.setattr(_loop.Readback, "is_async", True)
    return seen


def _run_taped(tape, work):
    """Only the forward pass is taped, since the sampler runs in NumPy on the CPU."""
    forward = workspace.Workspace.forward
    workspace.Workspace.forward = lambda self, ids: tape.run(functools.partial(forward, self), ids)
    try:
        work()
    finally:
        workspace.Workspace.forward = forward
