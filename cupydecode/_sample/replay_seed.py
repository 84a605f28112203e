"""The seed of a compiled `sample(seed=None)`, which must differ in each replay of a CUDA graph."""

from typing import Any

from .._runtime import Kernel, View

_KERNEL = Kernel("sampling/replay_seed.cu", "replay_seed")


def replay_seed(seed: View) -> Any:
    """A copy of an int64 seed, to which each replay adds a number of its own."""
    place = seed.place
    out = place.new_array((), "int64", "seed")
    if place.on_gpu:  # It is launched outside a capture too, so that a warm-up loads the kernel.
        _KERNEL.launch(place, 1, 32, seed=seed, out=out, captured=place.capturing())
    else:
        out.numpy()[...] = seed.numpy()
    return out.array
