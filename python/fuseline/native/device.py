"""Which devices this machine has, and building kernels for them."""

import re
import sys
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fuseline.errors import FuselineError, FuselineWarning
from fuseline.native import _native

# Where NVIDIA's wheels keep their libraries, under site-packages. The last two are CUDA 12's.
WHEEL_DIRECTORIES = (
    "nvidia/cu13/lib",
    "nvidia/cudnn/lib",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cublas/lib",
)


@dataclass(frozen=True)
class Device:
    """A device that is present and works."""

    name: str  # "cpu", "cuda:0", "metal"
    target: str  # "cpu", "cuda", "metal"
    arch: str  # "x86-64-v4", "sm_90", "metal3.1"
    units: int  # Threads, or streaming multiprocessors.
    native: _native.Device = field(repr=False, compare=False)

    @property
    def torch_name(self) -> str:
        """Where a torch tensor has to be for the runtime to read it. Metal shares the host's."""
        return "cpu" if self.target == "metal" else self.name


def devices() -> list[str]:
    """The names of the devices that are present, best first.

    Emulated Metal is not one, nor is a card that is too old, or whose driver is.
    """
    _find_libraries()
    cuda, _ = _native.cuda_devices()
    return [*cuda, *["metal"] * _native.metal_is_present(), "cpu"]


def best_device(bundle: _native.Bundle) -> Device:
    """The first of `devices` that the bundle has a variant for."""
    _find_libraries()
    name, passed_over = _native.best_device(bundle)
    if passed_over:
        warnings.warn(passed_over, FuselineWarning, stacklevel=1)
    return resolve_device(name)


def resolve_device(name: object = "auto") -> Device:
    """Opens a device, given its name or a torch.device.

    "auto" is the first of `devices`. If that one does not work, this raises: running on the CPU
    instead would hide the fault.
    """
    text = devices()[0] if name == "auto" else str(name)
    if name == "auto" and not text.startswith("cuda") and (why := _native.cuda_devices()[1]):
        warnings.warn(why, FuselineWarning, stacklevel=1)
    match = re.fullmatch(r"(cpu|metal)(?::0)?|cuda(?::([0-9]{1,4}))?", text)
    if not match:
        raise FuselineError(
            f"Unknown device {name!r}. Use 'auto' or one of those present: {', '.join(devices())}."
        )
    return _open(match[1] or "cuda", int(match[2] or 0))


def cpu_arch() -> str:
    """The instruction set that kernels for this machine's CPU are built for."""
    return _native.cpu_arch()


def metal_build() -> str:
    """What "metal" runs on in this build: "apple", "emulated", or "" if it is not built."""
    return _native.metal_build()


def build_module(target: str, arch: str, source: str) -> bytes:
    """Compiles a module, or finds it in the cache. It needs no device, and releases the GIL."""
    _find_libraries()
    return _native.build_module(target, arch, source)


@cache
def _open(target: str, ordinal: int) -> Device:
    _find_libraries()
    native = _native.Device(target, ordinal)
    return Device(native.name, target, native.arch, native.units, native)


@cache
def _find_libraries() -> None:
    folders = (Path(root, folder) for root in sys.path for folder in WHEEL_DIRECTORIES)
    _native.add_library_directories([str(path.resolve()) for path in folders if path.is_dir()])
