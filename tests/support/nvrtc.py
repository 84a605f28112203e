"""Compile a kernel with NVRTC for any card. This needs no GPU."""

from typing import NamedTuple

import pytest


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes  # This is empty for a virtual architecture, such as compute_75.
    symbol: str  # This is the entry's mangled name.
    log: str


def compile_kernel(kernel, entry, *options):
    """Compiles `entry` with `options`, besides the kernel's own and those that CuPy adds."""
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    as_cupy = ["-ftz=true", "--device-as-default-execution-space"]
    program = nvrtc.createProgram(kernel.source(), "kernel.cu", [], [])
    try:
        nvrtc.addNameExpression(program, entry)
        nvrtc.compileProgram(program, [*kernel.options(), *as_cupy, *options])
        is_real = any(option.startswith("-arch=sm_") for option in options)
        return Compiled(
            nvrtc.getPTX(program).decode(),
            nvrtc.getCUBIN(program) if is_real else b"",
            nvrtc.getLoweredName(program, entry),
            nvrtc.getProgramLog(program),
        )
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)
