"""Every kernel compiles with NVRTC for each generation of card. No GPU is needed."""

import re

import pytest

import cupydecode  # noqa: F401  (defines the kernels)
from cupydecode._runtime import Kernel

ARCHITECTURES = [75, 80, 90, 120]


def _cases():
    # Instances differ only in how they load, so each meets one architecture or more, not all.
    for kernel in Kernel.registry:
        entries = list(kernel.entries.values())
        for turn in range(max(len(entries), len(ARCHITECTURES))):
            entry, arch = entries[turn % len(entries)], ARCHITECTURES[turn % len(ARCHITECTURES)]
            yield pytest.param(kernel, entry, arch, id=f"{entry}-sm_{arch}")


@pytest.mark.parametrize(("kernel", "entry", "arch"), list(_cases()))
def test_compiles(kernel, entry, arch):
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    program = nvrtc.createProgram(kernel.source(), "kernel.cu", [], [])
    nvrtc.addNameExpression(program, entry)
    try:
        nvrtc.compileProgram(program, [*kernel.options(), "-ftz=true", f"-arch=sm_{arch}"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    assert not nvrtc.getProgramLog(program).strip("\0\n")
    assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
    if arch >= 90:  # there a kernel starts before the one ahead of it has ended
        ptx = nvrtc.getPTX(program).decode().partition(".entry")[2]
        first = re.search(r"griddepcontrol\.wait|\.global|\bcall\b", ptx)
        assert first[0] == "griddepcontrol.wait"
    nvrtc.destroyProgram(program)
