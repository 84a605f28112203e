"""Every kernel compiles with NVRTC for each generation of card, within its budget. Needs no GPU."""

import re
from typing import NamedTuple

import pytest

import cupydecode._sample.replay_seed
import cupydecode._score.gradient
import cupydecode._shards.draw  # noqa: F401  (defines the kernels)
from cupydecode._runtime import Kernel
from cupydecode._runtime.toolchain import check_card

from ..support.nvrtc import compile_kernel

ARCHITECTURES = [90, 75, 80, 120, 70]


class Budget(NamedTuple):
    """The most that a kernel's first instance, or its bfloat16 one, may take on sm_90."""

    registers: int = 32
    shared: int = 0  # bytes of static shared memory
    spilled: int = 0  # bytes stored to local memory by the kernel's own body, mostly at rare calls
    spilled_in_calls: int = 0  # bytes stored by all the functions that are not inlined


# A block gets 48 KiB without opting in, and a wide row's scan takes half as dynamic shared memory.
SCAN_SHARED = 24 * 1024
BUDGETS = {
    "sample": Budget(64, SCAN_SHARED, 32, 256),
    "probabilities": Budget(64, SCAN_SHARED, 16, 88),
    "replay_seed": Budget(),
    "score": Budget(64, SCAN_SHARED, 8),
    "pack_mask": Budget(64),
    "score_gradient": Budget(64, 8 * 1024),
    "merge_scores": Budget(64, SCAN_SHARED),
    "draw_from_shards": Budget(64, SCAN_SHARED),
    "decoder_start": Budget(64, 256, 8),
    "decoder_step": Budget(64, SCAN_SHARED, 48, 384),
    "draw_ahead": Budget(64, SCAN_SHARED, 48, 384),
    "decoder_edit": Budget(64, 1024),
    "accept": Budget(80, 1280),
    "load_masks": Budget(64, 1024),
    "lookup": Budget(40, 1024, 8),
    "report": Budget(64, 13 * 1024),
    "resolve_slots": Budget(),
    "cancel": Budget(),
    "beam_start": Budget(48, 256),
    "beam_scan": Budget(64, SCAN_SHARED, 8),
    "beam_select": Budget(64, 48 * 1024, 48, 480),
    "beam_results": Budget(32, 12 * 1024, 16),
    "reorder_beams": Budget(),
    "reset_hypotheses": Budget(),
    "find_pad_begin": Budget(32, 128),
    "mask_scores": Budget(),
    "index_sample": Budget(),
    "save_output_dygraph": Budget(),
    "set_stop_value_multi_ends": Budget(),
    "rms_norm": Budget(32, 256),
    "linear": Budget(128, 10 * 1024),
    "rotate_and_store": Budget(32, 256),
    "attend": Budget(128, 17 * 1024),
    "merge_splits": Budget(64),
}


def compiled(kernel, entry, arch, budgeted):
    """Return the PTX and the assembler's report."""
    nvrtc = pytest.importorskip("cupy.cuda").nvrtc
    try:
        check_card("this card", arch, nvrtc.getVersion(), nvrtc.getSupportedArchs())
    except RuntimeError as error:
        pytest.skip(str(error))
    # Without a budget to check, the assembler need not optimise, which saves time.
    assembler = "--ptxas-options=" + ("-v" if budgeted else "-O0")
    result = compile_kernel(kernel, entry, f"-arch=sm_{arch}", assembler)
    assert result.cubin.startswith(b"\x7fELF")
    # NVRTC 12.8 and 12.9 warn that sm_70 is deprecated, whatever the source.
    return result.ptx, re.sub(r"nvrtc: warning: Architectures prior to .*", "", result.log)


def check_budget(kernel, log):
    name = rf"(?:_Z\d+)?{kernel.name}"
    report = re.search(rf"Compiling entry function '{name}.*?(?=Compiling entry|\Z)", log, re.S)[0]
    own, *calls = map(int, re.findall(r"(\d+) bytes spill stores", report))
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    used = Budget(
        registers, sum(map(int, re.findall(r"(\d+) bytes smem", report))), own, sum(calls)
    )
    assert all(map(int.__le__, used, BUDGETS[kernel.name])), used


def _cases():
    # bfloat16 has instructions of its own on each architecture. Other instances differ only in
    # how they load, so they take the architectures in turn.
    for kernel in Kernel.registry:
        entries = list(kernel.entries.values())
        if first := kernel.entries.get("bfloat16"):
            entries = [first] * len(ARCHITECTURES) + [each for each in entries if each != first]
        for turn in range(max(len(entries), len(ARCHITECTURES))):
            entry, arch = entries[turn % len(entries)], ARCHITECTURES[turn % len(ARCHITECTURES)]
            yield pytest.param(kernel, entry, arch, turn == 0, id=f"{entry}-sm_{arch}")


@pytest.mark.parametrize(("kernel", "entry", "arch", "budgeted"), list(_cases()))
def test_compiles(kernel, entry, arch, budgeted):
    ptx, log = compiled(kernel, entry, arch, budgeted)
    assert "warning" not in log
    if arch >= 90:  # from sm_90, a kernel starts before the one ahead of it has ended
        # A prefetch to the L2 cache and the conversion of an address read nothing.
        body = re.sub(r".*(prefetch\S*\.L2|cvta\.).*", "", ptx.partition(".entry")[2])
        first = re.search(r"griddepcontrol\.wait|\.global|\bcall\b", body)
        assert first[0] == "griddepcontrol.wait"
    # A cluster's sends release at cluster scope, so each wait for them must acquire at that scope.
    assert ptx.count("mbarrier.try_wait") == len(re.findall(r"fence\.acquire\S*\.cluster;", ptx))
    if budgeted:
        check_budget(kernel, log)


def test_every_budget_belongs_to_a_kernel_that_is_compiled_here():
    assert {case.values[0].name for case in _cases()} == BUDGETS.keys()
