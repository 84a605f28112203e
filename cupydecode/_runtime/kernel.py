"""A kernel in kernels/, compiled on first use."""

from __future__ import annotations

import abc
import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .._constants import MACROS
from .references import Opaque
from .sources import DIRECTORY, source_with_headers
from .structs import Packed, StructLayout, Template, layout_of, pack
from .views import Place, View

_MAX_BLOCKS = 2**31 - 1


class Grid(NamedTuple):
    blocks: int
    threads: int
    cluster: int = 1  # The blocks in a cluster. The kernel reads this from a field named `blocks`.
    shared: int = 0  # The bytes of dynamic shared memory.


class ClusterRefused(Exception):
    """The stream runs on a partition of the card that has no room for such a cluster."""


class Event(Protocol):
    """Is done once all that was queued before it is."""

    def is_done(self) -> bool: ...

    def wait(self) -> None: ...


class SideStream(Protocol):
    def read(self, array: View) -> NDArray[Any]:
        """Copies a contiguous array to the host as it is now, without waiting for queued work."""


class Gpu(Place):
    """A device that runs kernels."""

    on_gpu = True
    multiprocessors: int
    has_clusters: bool

    @abc.abstractmethod
    def run(self, kernel: Kernel, entry: str, grid: Grid, args: bytes) -> None:
        """Queues `entry`, an instance of `kernel`, on the current stream.

        Raises ClusterRefused if the grid's cluster does not fit.
        """

    def precompile(self, kernels: Sequence[Instance]) -> None:
        """Starts compiling these side by side, without waiting for them."""

    @abc.abstractmethod
    def pinned(self, count: int) -> NDArray[np.int32]:
        """New host memory, which kernels can read and write at the same address."""

    @abc.abstractmethod
    def event(self) -> Event:
        """Records an event on the current stream."""

    @abc.abstractmethod
    def side_stream(self) -> SideStream: ...


class Kernel:
    """The `__global__` function `name` in kernels/`file`. Its one parameter is a struct.

    `instances` lists the template arguments that it may be launched with, if it has any.
    """

    registry: ClassVar[list[Kernel]] = []

    def __init__(self, file: str, name: str, instances: Sequence[str] = ()) -> None:
        self.file = file
        self.name = name
        self.entries = {each: f"{name}<{each}>" for each in instances} or {"": name}
        self.registry.append(self)

    @functools.cached_property
    def arguments(self) -> StructLayout:
        text = (DIRECTORY / self.file).read_text("utf-8")
        (type_name,) = re.findall(rf"\b{self.name}\(\s*const GRID_CONSTANT (\w+) \w+\)", text)
        return layout_of(type_name)

    def source(self) -> str:
        """The file, after the shared constants and before a check of the arguments' size."""
        return "\n".join(
            [
                *(f"#define {name} {value}" for name, value in MACROS.items()),
                # CuPy's disk cache does not look into included files.
                f"// {hashlib.sha256(source_with_headers(self.file).encode()).hexdigest()}",
                f'#include "{self.file}"',
                f"static_assert(sizeof({self.arguments.name}) == {self.arguments.size});\n",
            ]
        )

    def options(self) -> tuple[str, ...]:
        return "-std=c++20", f"-I{DIRECTORY}"

    def launch(
        self, gpu: Place, blocks: int, threads: int, /, *, instance: str = "", **fields: Any
    ) -> None:
        """Queue the kernel on the current stream, with `fields` as in `pack`."""
        launch = Launch(self, gpu, Grid(blocks, threads), instance, fields)
        launch.queue(launch.grid, ())


Instance = tuple[Kernel, str]  # The second is one of the kernel's `instances`, or empty.


class Launch(Opaque):
    """A launch that is checked and packed once, to be queued many times at little host cost.

    `varying` names the fields, such as "batch.logits", that are left open. `queue` takes a value
    for each, as `Template.fill` does.
    """

    def __init__(
        self,
        kernel: Kernel,
        gpu: Place,
        grid: Grid,
        instance: str,
        fields: Mapping[str, Any],
        varying: Sequence[str] = (),
    ) -> None:
        assert isinstance(gpu, Gpu)
        self._kernel, self._gpu, self._entry = kernel, gpu, kernel.entries[instance]
        self._template = Template(pack(kernel.arguments.name, **fields), varying)
        self.grid = grid

    def queue(self, grid: Grid, values: Sequence[Any]) -> None:
        """Queues it on `self.grid`, or on another grid that suits the fields."""
        if (blocks := grid[0]) > _MAX_BLOCKS:
            raise ValueError(
                f"{self._kernel.name} needs {blocks} blocks; CUDA's limit is {_MAX_BLOCKS}"
            )
        args = self._template.fill(values)
        while blocks:
            try:
                return self._gpu.run(self._kernel, self._entry, grid, args)
            except ClusterRefused:  # Try half the size, which changes no result.
                grid = grid._replace(blocks=grid.blocks // 2, cluster=grid.cluster // 2)
                struct = self._kernel.arguments
                args = Template(Packed(struct.name, args), struct.paths("blocks")).fill(
                    [-grid.cluster]
                )
