"""Builds the emulator under build/, and puts it in the place of NVIDIA's libraries."""

import ctypes
import fcntl
import functools
import os
import platform
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"
ARCH = "FUSELINE_EMULATED_ARCH"
CARDS = "sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "sm_121"  # and sm_75, which is too old

# Each is empty, and needs the emulator. A process that loads only that has no CUDA device.
_NAMES = "libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13", "libcudnn.so.9"
_FLAGS = """
    -std=c++20 -O2 -fvect-cost-model=dynamic -march=x86-64-v3 -fPIC -fvisibility=hidden -fwrapv
    -fno-strict-aliasing -ffp-contract=off -fno-math-errno -fno-trapping-math -Wall -Werror
"""
# Precompiled, because they take longer to read than most of the sources.
_COMMON = "algorithm cmath functional immintrin.h map memory mutex optional span sstream vector"


def _gcc(*arguments):
    done = subprocess.run(["g++", *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"The CUDA emulator does not build:\n{done.stderr}")


def _nvrtc(pattern):
    found = [path for root in sys.path for path in Path(root, "nvidia/cu13/lib").glob(pattern)]
    if not found:
        raise ModuleNotFoundError("Emulating CUDA needs NVRTC, which is in the dev extra.")
    return found[0].resolve()


def _key(*parts):
    return f"{zlib.crc32(repr(parts).encode()):08x}"


@functools.cache
def library():
    """The emulator's shared library. A change to a source or a header builds it again."""
    flags = [*_FLAGS.split(), f"-I{HERE}", f"-I{ROOT / 'csrc'}"]
    flags += [f'-DREAL_NVRTC="{_nvrtc("libnvrtc.so.13")}"']
    flags += [f'-DREAL_BUILTINS="{_nvrtc("libnvrtc-builtins.so.*")}"']
    headers = [*HERE.glob("*/*.h"), *ROOT.glob("csrc/cuda/api/*.h"), ROOT / "csrc/core/error.h"]
    common = _key(flags, [path.read_bytes() for path in sorted(headers)])
    build = ROOT / "build" / "cuda"
    objects = {
        source: build / f"{source.stem}-{_key(common, source.read_bytes())}.o"
        for source in sorted(HERE.glob("*/*.cpp"))
    }
    folder = build / _key(*objects.values())
    folder.mkdir(parents=True, exist_ok=True)
    emulator, common_header = folder / "libemulator.so", folder / "common.h"

    def compile_one(source):
        if not objects[source].exists():
            partial = objects[source].with_suffix(".partial")
            _gcc(*flags, "-include", common_header, "-c", source, "-o", partial)
            partial.rename(objects[source])

    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            common_header.write_text("".join(f"#include <{x}>\n" for x in _COMMON.split()))
            _gcc(*flags, common_header)
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                list(pool.map(compile_one, objects))
            common_header.with_suffix(".h.gch").unlink()
            _gcc("-shared", "-Wl,-zdefs,-Bsymbolic", *objects.values(), "-o", emulator)
            for name in _NAMES:
                _gcc("-shared", f"-Wl,--no-as-needed,-soname,{name}", emulator, "-o", folder / name)
            (folder / "ready").touch()
    return emulator


def environment(arch, driver=13000):
    """The variables that give a new process an emulated GPU. CUDA 12.3's driver is 12030."""
    paths = [str(library().with_name(name)) for name in _NAMES]
    preloaded = dict.fromkeys(os.getenv("LD_PRELOAD", "").split() + paths)
    return {ARCH: arch, "FUSELINE_EMULATED_DRIVER": str(driver), "LD_PRELOAD": " ".join(preloaded)}


def install(arch):
    """From now on this process, and those that it starts, have an emulated GPU."""
    os.environ.update(environment(arch))
    for name in _NAMES:
        ctypes.CDLL(str(library().with_name(name)))


def installed():
    return ARCH in os.environ
