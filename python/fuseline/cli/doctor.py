"""`fuseline doctor`: what was found on this machine, and how to get the rest."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from fuseline.errors import FuselineError
from fuseline.native.device import (
    WHEEL_DIRECTORIES,
    build_module,
    cpu_arch,
    devices,
    resolve_device,
)

_CUBLAS = "libcublasLt.so.13", "libcublasLt.so.12"
_CUDNN = ("libcudnn.so.9",)


class Part(NamedTuple):
    name: str
    needed_for: str
    found: bool
    detail: str  # what it is, or else how to get it


def _device(name: str) -> str:
    device = resolve_device(name)
    units = {"cpu": f", {device.units} threads", "cuda": f", {device.units} multiprocessors"}
    return f"{device.name}, {device.arch}{units.get(device.target, '')}"


def _cpu_compiler() -> str:
    build_module("cpu", cpu_arch(), "int x;")
    return f"builds for {cpu_arch()}"


def _cuda_compiler() -> str:
    """Builds a 16-bit product, which takes the card's newest instructions."""
    _package("torch", "torch>=2.11")
    import torch

    from fuseline.api import build

    best = devices()[0]
    arch = resolve_device(best).arch if best.startswith("cuda") else "sm_90"
    layer, x = torch.nn.Linear(4096, 64).half(), torch.zeros(64, 4096).half()
    build(layer, (x,), targets=[f"cuda:{arch}"])
    return f"builds a matrix product for {arch}"


def _library(names: tuple[str, ...], extra: str) -> str:
    for name in names:
        wheels = (Path(root, folder, name) for root in sys.path for folder in WHEEL_DIRECTORIES)
        path = next((str(path) for path in wheels if path.is_file()), name)
        with suppress(OSError):
            ctypes.CDLL(path)
            return path
    raise FuselineError(
        f'{names[0]} does not load. Install it with pip install "fuseline[{extra}]".'
    )


def _package(name: str, requirement: str) -> str:
    try:
        return version(name)
    except ImportError:
        raise FuselineError(f'Install it with pip install "{requirement}".') from None


def examine() -> Iterator[Part]:
    checks: list[tuple[str, str, Callable[[], str]]] = [
        ("CPU", "running", partial(_device, "cpu")),
        ("C++ compiler", "compiling for the CPU", _cpu_compiler),
        ("CUDA device", "running on CUDA", partial(_device, "cuda")),
        ("NVRTC", "compiling for CUDA", _cuda_compiler),
        ("cuBLASLt", "large products on CUDA", partial(_library, _CUBLAS, "cuda")),
        ("cuDNN", "large convolutions on CUDA", partial(_library, _CUDNN, "cudnn")),
        ("Metal device", "running on Metal", partial(_device, "metal")),
        ("torch", "compiling, and fallbacks", partial(_package, "torch", "torch>=2.11")),
        ("transformers", "models by name", partial(_package, "transformers", "fuseline[llm]")),
    ]
    for name, needed_for, look in checks:
        try:
            yield Part(name, needed_for, True, look())
        except FuselineError as error:
            yield Part(name, needed_for, False, " ".join(str(error).split()))
