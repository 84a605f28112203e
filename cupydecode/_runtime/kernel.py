"""A kernel in kernels/, compiled on first use."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from .._constants import MACROS
from .layout import Layout, layout
from .places import Gpu, Place
from .sources import DIRECTORY, all_sources

_MAX_BLOCKS = 2**31 - 1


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
    def arguments(self) -> Layout:
        text = (DIRECTORY / self.file).read_text("utf-8")
        (type_name,) = re.findall(rf"\b{self.name}\(\s*const GRID_CONSTANT (\w+) \w+\)", text)
        return layout(type_name)

    def source(self) -> str:
        """The file, after the shared constants and before a check of the arguments' size."""
        return "\n".join(
            [
                *(f"#define {name} {value}" for name, value in MACROS.items()),
                # CuPy's disk cache does not look into included files.
                f"// {hashlib.sha256(all_sources().encode()).hexdigest()}",
                f'#include "{self.file}"',
                f"static_assert(sizeof({self.arguments.name}) == {self.arguments.size});\n",
            ]
        )

    def options(self) -> tuple[str, ...]:
        return "-std=c++17", f"-I{DIRECTORY}"

    def launch(
        self,
        gpu: Place,
        blocks: int,
        threads: int,
        /,
        *,
        instance: str = "",
        cluster: int = 1,
        **fields: Any,
    ) -> None:
        """Queue the kernel on the current stream, with `fields` as in `layout.pack`."""
        assert isinstance(gpu, Gpu)
        args = self.arguments.pack(fields)
        if blocks > _MAX_BLOCKS:
            raise ValueError(f"{self.name} needs {blocks} blocks; CUDA's limit is {_MAX_BLOCKS}")
        if blocks:
            gpu.run(self, self.entries[instance], blocks, threads, cluster, args)
