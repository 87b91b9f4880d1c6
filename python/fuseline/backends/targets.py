"""The backend for a device, or for the name of a target."""

import re
from collections.abc import Sequence

from fuseline.backends.backend import Backend
from fuseline.backends.cpu.backend import CpuBackend
from fuseline.backends.cuda.backend import CudaBackend
from fuseline.backends.cuda.tiling import generation
from fuseline.backends.metal.backend import MetalBackend
from fuseline.errors import FuselineError
from fuseline.runtime import Device, cpu_arch, devices, resolve_device

# Tilings for a card that is not at hand assume the largest of its generation.
_MULTIPROCESSORS = {
    "sm_80": 108,
    "sm_86": 84,
    "sm_89": 142,
    "sm_90": 132,
    "sm_120": 188,
    "sm_121": 48,
}
_OLDEST_CUDA = 80
_METAL_LANGUAGE = "metal3.1"


def _cuda(arch: str, multiprocessors: int) -> Backend:
    if generation(arch) < _OLDEST_CUDA:
        raise FuselineError(f'the kernels need sm_{_OLDEST_CUDA} or later, not {arch}. Use "cpu".')
    return CudaBackend(arch, multiprocessors)


def backend_for(device: Device) -> Backend:
    if device.target == "metal":
        return MetalBackend(device.arch)
    return CpuBackend(device.arch) if device.target == "cpu" else _cuda(device.arch, device.units)


def device_like(backend: Backend) -> Device:
    """One that is present, to tune on."""
    present = (resolve_device(x) for x in devices() if x.partition(":")[0] == backend.target)
    for device in present:
        if device.arch == backend.arch:
            return device
    raise FuselineError(
        f"tuning needs a {backend.target} device ({backend.arch}), and there is none."
    )


def backends_named(targets: Sequence[str]) -> list[Backend]:
    def named(target: str) -> Backend:
        if target == "cpu":
            return CpuBackend(cpu_arch())
        if target == "metal":
            return MetalBackend(_METAL_LANGUAGE)
        if found := re.fullmatch(r"cuda:(sm_\d+)", str(target)):
            return _cuda(found[1], _MULTIPROCESSORS.get(found[1], _MULTIPROCESSORS["sm_90"]))
        raise FuselineError(
            f'cannot build for {target!r}: a target is "cpu", "metal" or like "cuda:sm_90".'
        )

    if isinstance(targets, str) or not targets:
        raise FuselineError(
            f'targets must be a list such as ["cuda:sm_90", "cpu"], not {targets!r}.'
        )
    return [named(target) for target in dict.fromkeys(targets)]
