"""CUDA graphs and streams, for CuPy and torch alike."""

import contextlib
import functools

import numpy as np


@functools.cache
def _capture_stream():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def capture(backend, fn):
    """Record `fn` without running it. Returns its result and a function that replays it.

    Replays go to the current stream. Kernels load on first use, so run `fn`, or a call with the
    same kernels, once before.
    """
    if backend.name == "cupy":
        with _capture_stream() as stream:
            stream.begin_capture()
            try:
                result = fn()
            finally:
                graph = stream.end_capture()
        return result, graph.launch

    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fn()
    return result, graph.replay


def synchronize():
    import cupy

    cupy.cuda.runtime.deviceSynchronize()


def is_busy(backend):
    """Whether the current stream has work left."""
    if backend.name == "cupy":
        import cupy

        return not cupy.cuda.get_current_stream().done

    import torch

    return not torch.cuda.current_stream().query()


def other_stream(backend):
    """Creates a stream. Returns a function whose result is a context that makes it current."""
    if backend.name == "cupy":
        import cupy

        stream = cupy.cuda.Stream(non_blocking=True)
        return lambda: stream

    import torch

    return functools.partial(torch.cuda.stream, torch.cuda.Stream())


@contextlib.contextmanager
def side_stream(backend):
    """Makes a new stream current, which does not synchronize with the default stream."""
    context = other_stream(backend)()
    synchronize()
    with context:
        yield
    synchronize()


def allocated_bytes(backend):
    """The bytes in use in CuPy's memory pool, plus torch's if the backend is torch_cuda."""
    import cupy

    used = cupy.get_default_memory_pool().used_bytes()
    if backend.name == "torch_cuda":
        import torch

        used += torch.cuda.memory_allocated()
    return used


def delayed_array(gpu, values):
    """An array that is NaN until the current stream has done a millisecond or more of work."""
    array, ready = gpu.put(np.full_like(values, np.nan)), gpu.put(values)
    filler = gpu.place.zeros((2**25,), "float32")
    for _ in range(20):
        filler += 1
    array[...] = ready
    return array


def bystanders(gpu):
    """Canary arrays of many sizes, filled with 7, which reuse any memory that was just freed."""
    sizes = [4**power for power in range(3, 10) for _ in range(4)] + [1] * 64
    arrays = [gpu.put(np.full(size, 7, np.int32)) for size in sizes]
    if gpu.name == "cupy":
        with _capture_stream():  # CuPy's pool has a separate free list for each stream.
            arrays += [gpu.put(np.full(size, 7, np.int32)) for size in sizes]
    synchronize()
    return arrays
