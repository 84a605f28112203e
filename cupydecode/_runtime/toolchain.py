"""Which drivers, cards and versions of NVRTC can run the kernels, and what to tell the others.

An architecture is a compute capability as one number, such as 75 for sm_75. A CUDA version is a
number as the driver gives it, such as 12080 for CUDA 12.8.
"""

from collections.abc import Sequence

_OLDEST_ARCH = 70  # Every kernel's parameter is a `__grid_constant__`, which older cards lack.
_CLUSTER_ARCH = 90
_CLUSTER_NVRTC = (12, 8)  # Older ones lack the PTX with which a cluster's blocks send results.
_OLDEST_DRIVERS = {12: 525, 13: 580}  # These run all that the same major version of CUDA compiles.

# Even CuPy for CUDA 12 loads CUDA 13's NVRTC if that is installed, so both must go.
_TO_CUDA_12 = (
    "uninstall cupy-cuda13x and nvidia-cuda-nvrtc and install cupydecode's cuda12 extra, beside a "
    "torch that is built for CUDA 12 if you use torch"
)
_TO_CUDA_13 = "uninstall cupy-cuda12x and install cupydecode's cuda13 extra"


def check_driver(driver_cuda: int, library_cuda: int) -> None:
    """Raises if the driver is too old for the CUDA of CuPy or NVRTC. With no driver, it is 0."""
    has, needs = driver_cuda // 1000, library_cuda // 1000
    if not 0 < has < needs:
        return
    release = f" to release {_OLDEST_DRIVERS[needs]} or later" if needs in _OLDEST_DRIVERS else ""
    other_way = f", or {_TO_CUDA_12}" if has == 12 else ""
    raise RuntimeError(
        f"The NVIDIA driver supports CUDA {has}.{driver_cuda % 1000 // 10}, but CuPy or NVRTC is "
        f"built for CUDA {needs}: update the driver{release}{other_way}."
    )


def check_card(name: str, arch: int, nvrtc: tuple[int, int], nvrtc_archs: Sequence[int]) -> None:
    """Raises unless this NVRTC, which knows `nvrtc_archs`, compiles the kernels for the card."""
    card, version = f"{name} (sm_{arch})", f"NVRTC {nvrtc[0]}.{nvrtc[1]}"
    if arch < _OLDEST_ARCH:
        raise RuntimeError(
            f"cupydecode needs a card of sm_{_OLDEST_ARCH} or later, such as a V100 or a T4, but "
            f"this one is {card}: use a newer card, or arrays on the CPU."
        )
    if arch < min(nvrtc_archs):
        raise RuntimeError(f"{version} no longer compiles for {card}: {_TO_CUDA_12}.")
    if arch >= _CLUSTER_ARCH and nvrtc < _CLUSTER_NVRTC:
        raise RuntimeError(
            f"cupydecode needs NVRTC {_CLUSTER_NVRTC[0]}.{_CLUSTER_NVRTC[1]} or later for {card}, "
            f"but found {version}: {_upgrade(nvrtc[0])}."
        )
    # CuPy compiles for the newest architecture that NVRTC knows if the card is newer still, and
    # that code runs on later cards of the same generation.
    newest = max(nvrtc_archs)
    if arch not in nvrtc_archs and not (arch > newest and arch // 10 == newest // 10):
        other_way = f" If none knows the card, {_TO_CUDA_13}." if nvrtc[0] == 12 else ""
        raise RuntimeError(f"{card} is newer than {version}: {_upgrade(nvrtc[0])}.{other_way}")


def _upgrade(major: int) -> str:
    package = "nvidia-cuda-nvrtc-cu12" if major == 12 else "nvidia-cuda-nvrtc"
    return (
        f"upgrade cupy-cuda{major}x and {package}, or, if torch brought that NVRTC, install a "
        "torch that is built for a newer CUDA"
    )
