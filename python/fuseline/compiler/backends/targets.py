"""The target for a device, or for a name."""

import re
from collections.abc import Sequence

import torch

from fuseline.compiler.backends.cpu.target import CpuTarget
from fuseline.compiler.backends.cuda.target import CudaTarget
from fuseline.compiler.backends.cuda.tiling import generation
from fuseline.compiler.backends.metal.target import MetalTarget
from fuseline.compiler.backends.target import Target
from fuseline.errors import FuselineError
from fuseline.native.device import Device, cpu_arch, devices, resolve_device

# Tilings for a card that is not at hand assume the largest of its generation.
_MULTIPROCESSORS = {
    "sm_80": 108,
    "sm_86": 84,
    "sm_89": 142,
    "sm_90": 132,
    "sm_120": 188,
    "sm_121": 48,
}
TARGET_TYPES = CpuTarget, CudaTarget, MetalTarget
_OLDEST_CUDA = 80
_METAL_LANGUAGE = "metal3.1"


def _cuda(arch: str, multiprocessors: int, gpu: str | None = None) -> Target:
    if generation(arch) < _OLDEST_CUDA:
        raise FuselineError(f'the kernels need sm_{_OLDEST_CUDA} or later, not {arch}. Use "cpu".')
    return CudaTarget(arch, multiprocessors, gpu)


def target_for(device: Device) -> Target:
    if device.target == "metal":
        return MetalTarget(device.arch)
    if device.target == "cpu":
        return CpuTarget(device.arch)
    return _cuda(device.arch, device.units, device.name if torch.cuda.is_available() else None)


def device_like(target: Target) -> Device:
    """One that is present, to tune on."""
    present = (resolve_device(x) for x in devices() if x.partition(":")[0] == target.name)
    for device in present:
        if device.arch == target.arch:
            return device
    raise FuselineError(f"tuning needs a {target.name} device ({target.arch}), and there is none.")


def targets_named(targets: Sequence[str]) -> list[Target]:
    def named(target: str) -> Target:
        if target == "cpu":
            return CpuTarget(cpu_arch())
        if target == "metal":
            return MetalTarget(_METAL_LANGUAGE)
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
