"""CUDA graphs and streams, for CuPy and torch alike."""

import contextlib


def capture(backend, fn):
    """Record `fn` without running it. Returns its result and a function that replays it.

    Replays go to the current stream. Kernels load on first use, so call `fn` or its like once
    before.
    """
    if backend.name == "cupy":
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as stream:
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


@contextlib.contextmanager
def side_stream(backend):
    """Make current a stream that the default stream does not order."""
    if backend.name == "cupy":
        import cupy

        context = cupy.cuda.Stream(non_blocking=True)
    else:
        import torch

        context = torch.cuda.stream(torch.cuda.Stream())
    synchronize()
    with context:
        yield
    synchronize()


def allocated_bytes(backend):
    """What live arrays hold in CuPy's pool and, for that backend, in torch's."""
    import cupy

    used = cupy.get_default_memory_pool().used_bytes()
    if backend.name == "torch_cuda":
        import torch

        used += torch.cuda.memory_allocated()
    return used
