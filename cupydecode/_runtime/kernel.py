"""A kernel in kernels/, compiled on first use."""

from __future__ import annotations

import array
import functools
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from .._constants import MACROS
from .layout import Layout, layout
from .places import Gpu, Place
from .sources import DIRECTORY, source_with_headers
from .views import Form, View

_MAX_BLOCKS = 2**31 - 1
_WORD_MASK = 2**64 - 1


class Grid(NamedTuple):
    blocks: int
    threads: int
    cluster: int = 1  # blocks
    shared: int = 0  # bytes, for `launch_shared`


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
                f"// {hashlib.sha256(source_with_headers(self.file).encode()).hexdigest()}",
                f'#include "{self.file}"',
                f"static_assert(sizeof({self.arguments.name}) == {self.arguments.size});\n",
            ]
        )

    def options(self) -> tuple[str, ...]:
        return "-std=c++17", f"-I{DIRECTORY}"

    def launch(
        self, gpu: Place, blocks: int, threads: int, /, *, instance: str = "", **fields: Any
    ) -> None:
        """Queue the kernel on the current stream, with `fields` as in `layout.pack`."""
        Launch(self, gpu, Grid(blocks, threads), instance, fields)()


class Launch:
    """A launch that is checked and packed once, to be queued many times at little host cost.

    `varying` names 64-bit fields, such as "batch.logits"; for an `Array` that is its address. Each
    call gives a number for each, which is added to the packed one.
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
        self._args = kernel.arguments.pack(fields)
        if grid.blocks > _MAX_BLOCKS:
            raise ValueError(
                f"{kernel.name} needs {grid.blocks} blocks; CUDA's limit is {_MAX_BLOCKS}"
            )
        self._words = [kernel.arguments.word(path) for path in varying]
        self._run = functools.partial(gpu.run, kernel, kernel.entries[instance], grid)
        self._empty = not grid.blocks

    def __call__(self, *values: int) -> None:
        args = self._args
        if self._words:
            words = array.array("Q", args)
            for word, value in zip(self._words, values, strict=True):
                words[word] = (words[word] + value) & _WORD_MASK
            args = words.tobytes()
        if not self._empty:
            self._run(args)


def planned(plan: Callable[..., Sequence[Launch]]) -> Callable[..., None]:
    """A function of arrays or None that queues `plan`'s launches, planning once for each form.

    `plan` gets the arrays at address 0, and its launches vary in the address of each.
    """

    @functools.lru_cache(maxsize=64)
    def launches(*forms: Form | None) -> Sequence[Launch]:
        return plan(*[form and View.of_form(form) for form in forms])

    def run(*arrays: View | None) -> None:
        pointers = [each.pointer if each else 0 for each in arrays]
        for launch in launches(*[each and each.form for each in arrays]):
            launch(*pointers)

    return run
