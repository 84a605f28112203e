"""Compile kernels for the CPU, with a cache on disk."""

import ctypes
import fcntl
import functools
import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
COMPILER = shutil.which("g++")
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# Misaligned vector loads and overruns of shared arrays stop the process.
CHECKS = ["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]


def obstacle():
    """Say why the emulator cannot run here, or return None if it can."""
    if platform.machine() != "x86_64" or platform.system() != "Linux":
        return "the kernel emulator needs x86-64 Linux"
    return None if COMPILER else "the kernel emulator needs g++"


def _library(source, flags):
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*.h")))
    path = CACHE / f"{hashlib.sha256(f'{source}{flags}{headers}'.encode()).hexdigest()[:24]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:  # test workers share the cache
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            command = [COMPILER, *FLAGS, *flags, f"-I{HERE}", "-xc++", "-", "-o", partial]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr[:6000])
            partial.rename(path)
    return path


@functools.cache
def scheduler():
    source = (HERE / "scheduler.cpp").read_text()
    launch = ctypes.CDLL(_library(source, ["-O2"]), ctypes.RTLD_GLOBAL).launch
    launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_uint] * 5]
    launch.restype = ctypes.c_char_p
    return launch


@functools.cache
def entry_point(kernel, entry):
    scheduler()  # defines the symbols that the kernel needs
    source = f"""#include "intrinsics.h"
{kernel.source()}
extern "C" __attribute__((visibility("default"))) void run(const void* bytes) {{
  {kernel.arguments.name} args;
  memcpy(&args, bytes, sizeof args);
  {entry}(args);
}}
"""
    flags = [*CHECKS, *kernel.options(), "-fvisibility=hidden"]
    return ctypes.CDLL(_library(source, flags)).run
