"""The array libraries and devices that one test body runs on."""

import functools
import importlib.util
import os

import ml_dtypes
import numpy as np
import pytest

from cupydecode._runtime import place_like, view

from .emulator import EMULATOR, EmulatedArray, build


class Backend:
    """`put` copies values to the backend, and `get` copies an array back to NumPy."""

    def __init__(self, name):
        self.name = name
        self.runs_kernels = name not in ("numpy", "torch_cpu")

    def __repr__(self):
        return self.name

    @property
    def like(self):
        return self.put(np.zeros(1))

    @property
    def place(self):
        return view(self.like, "like").place

    def put(self, values, dtype=None):
        values = np.array(values, dtype, order="C")
        if self.name == "numpy":
            return values
        if self.name == "emulator":
            return EMULATOR.upload(values)
        if self.name == "cupy":
            import cupy

            return cupy.asarray(values)
        import torch

        device = "cuda" if self.name == "torch_cuda" else "cpu"
        if values.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(values).to(device)

    def get(self, array):
        """Copies `array` to NumPy, and checks that it is of this backend's library and device."""
        seen = view(array, "array")
        assert seen.array is array and seen.place is self.place
        assert isinstance(array, EmulatedArray) == (self.name == "emulator")
        return np.array(seen.place.download(array)).view(seen.dtype)


@functools.cache
def obstacle(name):
    """Says why a backend cannot run here, or returns None if it can."""
    if name == "emulator":
        return build.obstacle()
    if name in ("cupy", "torch_cuda"):
        try:
            place_like(None)
        except RuntimeError as error:
            return f"no GPU: {error.__cause__}"
    if name.startswith("torch") and not importlib.util.find_spec("torch"):
        return "torch is not installed"
    if name == "torch_cuda" and not importlib.import_module("torch").cuda.is_available():
        return "torch has no CUDA"
    return None


def require(name):
    """Returns the backend, or skips the test. In CI, a missing emulator fails it instead."""
    if reason := obstacle(name):
        if name == "emulator" and os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return Backend(name)
