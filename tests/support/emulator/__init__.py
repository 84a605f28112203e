"""A device that runs the unchanged kernels on the CPU, under the real wrappers."""

import ctypes
import dataclasses
import math
import mmap
from types import SimpleNamespace

import numpy as np

from cupydecode._runtime import ClusterRefused, Gpu, View
from cupydecode._runtime.arrays import VIEWERS
from cupydecode._runtime.numpy_arrays import NUMPY, view_numpy

from . import build

_libc = ctypes.CDLL(None)


class EmulatedArray(np.ndarray):
    """A NumPy array that cupydecode takes for GPU memory."""


class Emulator(Gpu):
    device = "emulator"
    multiprocessors = 8  # few, so that small batches reach every launch shape
    has_clusters = True

    def __init__(self):
        self.seed = 0  # seeds the order in which warps run
        self.launches = []  # the latest entries launched
        self.in_capture = False  # what `capturing` answers; nothing is recorded
        self.largest_cluster = 8  # a test lowers this to imitate a partition of a card

    def empty(self, shape, dtype):
        """Allocate memory that is filled with garbage and ends at a guard page."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        page = mmap.PAGESIZE
        usable = -(-size // page) * page
        memory = np.frombuffer(mmap.mmap(-1, usable + 2 * page), np.uint8)
        for guard in (0, page + usable):
            assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
        data = memory[page + usable - size : page + usable]
        data[:] = 0xA5
        return data.view(dtype).reshape(shape).view(EmulatedArray)

    address = NUMPY.address

    def pinned(self, count):
        """Like CUDA's, it starts at a multiple of 16 bytes."""
        return self.empty((count + -count % 4,), "int32").view(np.ndarray)[:count]

    def event(self):
        """Every kernel has ended when its launch returns."""
        return SimpleNamespace(is_done=lambda: True, wait=lambda: None)

    def side_stream(self):
        return SimpleNamespace(read=View.values)

    def protect(self, array, may_read=True):
        """Make whole pages read-only, so that a kernel which writes them ends the process."""
        address = ctypes.c_void_p(array.ctypes.data)
        assert _libc.mprotect(address, array.nbytes, mmap.PROT_READ * may_read) == 0

    def upload(self, values):
        array = self.empty(values.shape, values.dtype)
        array[...] = values
        return array

    def download(self, array):
        self.refuse_capture("reading an array waits for the GPU")
        return NUMPY.download(np.array(array))

    def capturing(self):
        return self.in_capture

    def run(self, kernel, entry, grid, args):
        assert grid.cluster == 1 or self.has_clusters
        if grid.cluster > self.largest_cluster:
            raise ClusterRefused
        self.launches = [*self.launches[-15:], entry]
        function = build.entry_point(kernel, entry)
        seed = (self.seed + grid.blocks) % 2**32  # fixed, so that a failure can be repeated
        if failure := build.scheduler()(function, args, *grid, seed):
            raise RuntimeError(f"{entry}: {failure.decode()}")


EMULATOR = Emulator()
VIEWERS[EmulatedArray] = lambda *args: dataclasses.replace(view_numpy(*args), place=EMULATOR)
