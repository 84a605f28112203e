"""A driver, card or NVRTC that cannot run the kernels gets an error that says what to do.

These tests need no GPU: they replace what CuPy reports about one.
"""

import pytest

from cupydecode import BeamHypotheses
from cupydecode._runtime.toolchain import check_card, check_driver

# These are the architectures that each version of NVRTC reports.
_UP_TO_HOPPER = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90]
ARCHS = {
    (12, 0): _UP_TO_HOPPER,
    (12, 6): _UP_TO_HOPPER,
    (12, 8): [*_UP_TO_HOPPER, 100, 101, 120],
    (12, 9): [*_UP_TO_HOPPER, 100, 101, 103, 120, 121],
    (13, 0): [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
}


def accepted(nvrtc):
    """Which of the known architectures, and of one still to come, pass the check."""
    for arch in sorted({130}.union(*ARCHS.values())):
        try:
            check_card("Card", arch, nvrtc, ARCHS[nvrtc])
        except RuntimeError:
            continue
        yield arch


@pytest.mark.parametrize(
    ("nvrtc", "archs"),
    [
        ((12, 0), [70, 72, 75, 80, 86, 87, 89]),
        ((12, 6), [70, 72, 75, 80, 86, 87, 89]),
        ((12, 8), [70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120, 121]),
        ((12, 9), [70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121]),
        ((13, 0), [75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121]),
    ],
)
def test_the_cards_that_each_nvrtc_serves(nvrtc, archs):
    assert list(accepted(nvrtc)) == archs


@pytest.mark.parametrize(
    ("arch", "nvrtc", "message"),
    [
        (60, (12, 9), r"needs a card of sm_70 or later.* Card \(sm_60\).*on the CPU"),
        (60, (13, 0), "needs a card of sm_70 or later"),
        (70, (13, 0), "NVRTC 13.0 no longer .*uninstall cupy-cuda13x .* cuda12 extra"),
        (90, (12, 6), "needs NVRTC 12.8 or later.*found NVRTC 12.6.*nvidia-cuda-nvrtc-cu12.*torch"),
        (120, (12, 6), "needs NVRTC 12.8 or later"),
        (103, (12, 8), r"\(sm_103\) is newer than NVRTC 12.8: upgrade .* cuda13 extra"),
        (130, (13, 0), "newer than NVRTC 13.0: upgrade cupy-cuda13x and nvidia-cuda-nvrtc,"),
    ],
)
def test_a_refusal_names_what_is_needed(arch, nvrtc, message):
    with pytest.raises(RuntimeError, match=message):
        check_card("Card", arch, nvrtc, ARCHS[nvrtc])


def test_a_driver_must_reach_only_the_major_version_of_cupys_cuda():
    for driver, cupy in [(12000, 12090), (13000, 12090), (13000, 13020)]:
        check_driver(driver, cupy)
    with pytest.raises(RuntimeError, match=r"CUDA 12\.4.*release 580 or later, or .* cuda12 extra"):
        check_driver(12040, 13000)
    with pytest.raises(RuntimeError, match=r"CUDA 11\.8.*release 525 or later\.$"):
        check_driver(11080, 12090)


@pytest.fixture
def cuda(monkeypatch):
    """`cupy.cuda`, whose current device is one that no earlier call has checked."""
    cuda = pytest.importorskip("cupy").cuda
    monkeypatch.setattr(cuda.runtime, "getDevice", lambda: 99)
    return cuda


def report_card(monkeypatch, cuda, name, major):
    properties = {"name": name, "major": major, "minor": 0}
    monkeypatch.setattr(cuda.runtime, "getDeviceProperties", lambda index: properties)


def test_the_first_call_refuses_an_old_card(cuda, monkeypatch):
    report_card(monkeypatch, cuda, b"Tesla P100", 6)
    with pytest.raises(RuntimeError, match=r"sm_70 or later.*Tesla P100 \(sm_60\).*like=numpy"):
        BeamHypotheses.empty()


def test_the_first_call_refuses_an_old_nvrtc(cuda, monkeypatch):
    report_card(monkeypatch, cuda, b"NVIDIA H100", 9)
    monkeypatch.setattr(cuda.nvrtc, "getVersion", lambda: (12, 6))
    with pytest.raises(RuntimeError, match=r"NVRTC 12\.8 or later for NVIDIA H100 \(sm_90\)"):
        BeamHypotheses.empty()


def test_the_first_call_names_a_missing_nvrtc(cuda, monkeypatch):
    def fail():
        raise OSError("libnvrtc was not found")

    report_card(monkeypatch, cuda, b"NVIDIA H100", 9)
    monkeypatch.setattr(cuda.nvrtc, "getVersion", fail)
    with pytest.raises(RuntimeError, match=r"needs NVRTC to compile.*cuda12 extra"):
        BeamHypotheses.empty()


@pytest.mark.parametrize("first_to_fail", ["getDevice", "getDeviceProperties"])
@pytest.mark.parametrize(
    ("driver", "message"), [(11080, r"driver supports CUDA 11\.8"), (0, "no usable GPU")]
)
def test_the_first_call_names_an_old_or_missing_driver(
    cuda, monkeypatch, first_to_fail, driver, message
):
    def fail(*index):
        raise cuda.runtime.CUDARuntimeError(35)  # This is cudaErrorInsufficientDriver.

    monkeypatch.setattr(cuda.runtime, first_to_fail, fail)
    monkeypatch.setattr(cuda.runtime, "driverGetVersion", lambda: driver)
    with pytest.raises(RuntimeError, match=message):
        BeamHypotheses.empty()
