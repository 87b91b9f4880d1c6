"""`compile` and `build`. The compiler, and torch with it, is imported only when one is called."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fuseline.errors import FuselineError
from fuseline.program.file import write
from fuseline.runtime import Program, cpu_arch, resolve_device

if TYPE_CHECKING:
    import torch

    from fuseline.backends.backend import Backend
    from fuseline.program.flat import FlatProgram

# Tilings for a card that is not at hand assume the largest of its generation.
_MULTIPROCESSORS = {"sm_80": 108, "sm_86": 84, "sm_89": 142, "sm_90": 132}
_OLDEST_CUDA = 80


def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | torch.device = "auto",
    dtype: torch.dtype | None = None,
    dynamic_shapes: Any = None,
    fallback: str = "torch",
    keep_float32: Sequence[str] = (),
) -> Program:
    """Compile a model for inference, and load it onto a device.

    Args:
        model: An `nn.Module`, a function, an `ExportedProgram` or the path of a `.pt2` file.
        args: Example arguments. They fix the shapes and types that the program takes.
        kwargs: Example keyword arguments.
        device: "cuda", "cuda:1", "cpu", or "auto" for the first of these that is present.
        dtype: `torch.float16` or `torch.bfloat16`, for float weights and compute. Inputs and
            outputs keep their types.
        dynamic_shapes: As `torch.export` takes it, each `Dim` with a max.
        fallback: "torch" lets PyTorch run an operator that has no kernel; "error" refuses it.
        keep_float32: Paths of modules that `dtype` leaves alone.

    Raises:
        FuselineError: The model, an option or the device is not usable. The message says why.
    """
    found = resolve_device(str(device))
    backend = _backend(found.target, found.arch, found.units)
    flat = _compile([backend], model, args, kwargs, dtype, dynamic_shapes, fallback, keep_float32)
    return Program.from_flat(flat, found.name)


class Built:
    """A compiled program that is on no device."""

    def __init__(self, flat: FlatProgram) -> None:
        self._flat = flat

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.fuse` file, which `fuseline.load` opens on any of its targets."""
        write(self._flat, path)


def build(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    targets: Sequence[str],
    dtype: torch.dtype | None = None,
    dynamic_shapes: Any = None,
    fallback: str = "torch",
    keep_float32: Sequence[str] = (),
) -> Built:
    """Compile with no device at hand, for targets such as "cuda:sm_90" and "cpu".

    The other arguments are those of `compile`.
    """
    if isinstance(targets, str) or not targets:
        raise FuselineError(
            f'targets must be a list such as ["cuda:sm_90", "cpu"], not {targets!r}.'
        )
    backends = []
    for target in dict.fromkeys(targets):
        if target == "cpu":
            backends.append(_backend("cpu", cpu_arch(), 0))
        elif found := re.fullmatch(r"cuda:(sm_\d+)", str(target)):
            backends.append(_backend("cuda", found[1], _MULTIPROCESSORS.get(found[1], 132)))
        else:
            raise FuselineError(
                f'cannot build for {target!r}: a target is "cpu" or like "cuda:sm_90".'
            )
    return Built(
        _compile(backends, model, args, kwargs, dtype, dynamic_shapes, fallback, keep_float32)
    )


def _backend(target: str, arch: str, units: int) -> Backend:
    from fuseline.backends.cpu.backend import CpuBackend
    from fuseline.backends.cuda.backend import CudaBackend

    if target == "cpu":
        return CpuBackend(arch)
    if int(arch.removeprefix("sm_")) < _OLDEST_CUDA:
        raise FuselineError(
            f'the kernels need sm_{_OLDEST_CUDA} or later, not {arch}. Use device="cpu".'
        )
    return CudaBackend(arch, units)


def _compile(
    backends: list[Backend],
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    dtype: torch.dtype | None,
    dynamic_shapes: Any,
    fallback: str,
    keep_float32: Sequence[str],
) -> FlatProgram:
    import torch

    from fuseline.frontend.capture import capture
    from fuseline.pipeline import compile_methods, review_fallbacks

    if not isinstance(args, tuple | list):
        raise FuselineError(
            f"args must be a tuple, not a {type(args).__name__}. For one input: (x,)."
        )
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise FuselineError(f"dtype must be torch.float16, torch.bfloat16 or None, not {dtype!r}.")
    if fallback not in ("torch", "error"):
        raise FuselineError(f'fallback must be "torch" or "error", not {fallback!r}.')
    if isinstance(keep_float32, str):
        raise FuselineError(f"keep_float32 must be a list of module paths: [{keep_float32!r}].")
    captured = capture(model, tuple(args), dict(kwargs or {}), dynamic_shapes, dtype, keep_float32)
    review_fallbacks(captured.graph, allowed=fallback == "torch")
    return compile_methods({"forward": captured}, backends)
