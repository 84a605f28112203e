"""A CUDA graph of CuPy work that owns its memory."""

from collections.abc import Callable
from typing import Any, TypeVar

from .arrays import place_like
from .tracing import untraced

T = TypeVar("T")


@untraced
def capture(work: Callable[[], T], *, like: Any = None) -> Callable[[], T]:
    """Run `work` once to warm it up, and then record it as a CUDA graph.

    The graph has a memory pool of its own for temporaries and results, and keeps alive the arrays
    that `work` refers to. Dropping the graph frees its memory.

    Parameters
    ----------
    work : callable with no arguments
        Queues CuPy operations and this library's calls, and never waits for the GPU. Its Python
        does not run in a replay, so change an input by writing into the same array.
    like : array, optional
        A CuPy array chooses the device; the default is CuPy's current one. With an array on the
        CPU nothing is recorded, and the graph calls `work`.

    Returns
    -------
    graph : callable with no arguments
        Replays on the current stream, and returns what the recorded `work` returned. Each replay
        overwrites those arrays.

    Examples
    --------
    >>> import numpy as np
    >>> logits = np.zeros((1, 3))
    >>> graph = capture(lambda: sample(logits, temperature=0).tokens, like=logits)
    >>> logits[0, 2] = 1
    >>> graph()
    array([2])
    """
    if not callable(work):
        raise TypeError(f"work must be a function with no arguments, got {type(work).__name__}")
    return place_like(like).capture(work)
