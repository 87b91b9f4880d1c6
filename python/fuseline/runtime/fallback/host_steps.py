"""Runs a method's host steps: operators that have no kernel, and go to PyTorch."""

import ctypes
import math
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.errors import FuselineError, FuselineWarning
from fuseline.format.flat import Json
from fuseline.format.sizes import evaluate
from fuseline.runtime.fallback.functions import Scope, check_known
from fuseline.runtime.transfer import as_result

_NO_KERNEL = "not implemented for"
_HALVES = (torch.float16, torch.bfloat16)


class HostSteps:
    """The runtime calls this with the addresses of one step's tensors."""

    def __init__(self, method: Json, device: str) -> None:
        self._device = torch.device(device)
        self._names = [symbol["name"] for symbol in method["symbols"]]
        self._steps = {n: step for n, step in enumerate(method["steps"]) if step["kind"] == "host"}
        self._detours: dict[int, tuple[torch.device, bool]] = {}
        self._local = threading.local()  # another thread's call may start before `take_held`
        check_known(list(self._steps.values()))
        if self._device.type == "cuda" and not torch.cuda.is_available():
            names = sorted({step["operator"] for step in self._steps.values()})
            raise FuselineError(
                f"The program needs PyTorch to run {', '.join(names)} on {device}, and this "
                "PyTorch cannot use CUDA.\nInstall a build of PyTorch with CUDA."
            )

    def take_held(self, inputs: tuple[Any, ...]) -> Callable[[int], Any]:
        """What this thread's call on `inputs` left in PyTorch, by slot, as the caller gets it."""
        held = vars(self._local).pop("held", {})
        return lambda slot: as_result(held[slot], inputs)

    def __call__(
        self,
        position: int,
        values: tuple[int, ...],
        inputs: list[int],
        outputs: list[int],
        stream: int,
    ) -> None:
        step, held = self._steps[position], vars(self._local).setdefault("held", {})
        symbols = dict(zip(self._names, values, strict=True))
        try:
            # The caller's autocast would change the types that the program was planned with.
            with self._on(stream), torch.no_grad(), torch.autocast(self._device.type, None, False):
                tensors = self._wrap_all(step["inputs"], inputs, symbols)
                found = self._run(position, Scope(self._device, symbols, tensors, held))
                results = dict(enumerate(x for x in tree_leaves(found) if x is not None))
                for n, slot in step["held"]:
                    held[slot] = _apart_from(tensors, results.pop(n))
                targets = self._wrap_all(step["outputs"], outputs, symbols)
                for target, result in zip(targets, results.values(), strict=True):
                    if result.shape != target.shape:
                        raise ValueError(f"it returned {result.shape} in place of {target.shape}")
                    target.copy_(result)
        except Exception as error:
            raise FuselineError(f"{_describe(step)} failed in PyTorch: {error}") from error

    def _run(self, position: int, scope: Scope) -> Any:
        step = self._steps[position]
        if position in self._detours:
            return _by_detour(step, scope, *self._detours[position])
        try:
            return scope.call(step)
        except RuntimeError as error:
            narrow = any(getattr(x, "dtype", None) in _HALVES for x in scope.tensors)
            if not (narrow or isinstance(error, NotImplementedError) or _NO_KERNEL in str(error)):
                raise
            cpu = torch.device("cpu")
            for detour in dict.fromkeys([(self._device, True), (cpu, False), (cpu, True)]):
                try:
                    result = _by_detour(step, scope, *detour)
                except RuntimeError:
                    continue
                self._detours[position] = device, widens = detour
                how = f"on {device}" + ", with 16-bit floats as float32" * widens
                message = f"PyTorch cannot run {_describe(step)} as it is, so it runs {how}."
                warnings.warn(message, FuselineWarning, stacklevel=1)
                return result
            raise

    def _on(self, stream: int) -> AbstractContextManager[Any]:
        """Makes the call's stream torch's current one. With CUDA tensors, it already is."""
        if self._device.type == "cuda" and stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(self._device))
        return nullcontext()

    def _wrap_all(
        self, operands: list[Json], addresses: list[int], symbols: dict[str, int]
    ) -> list[torch.Tensor]:
        return [self._wrap(*pair, symbols) for pair in zip(operands, addresses, strict=True)]

    def _wrap(self, operand: Json, address: int, symbols: dict[str, int]) -> torch.Tensor:
        """A tensor over the runtime's memory, with no copy."""
        dtype = getattr(torch, operand["dtype"])
        shape = [evaluate(size, symbols) for size in operand["shape"]]
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(shape, dtype=dtype, device=self._device)
        if self._device.type == "cpu":
            raw = torch.frombuffer((ctypes.c_byte * size).from_address(address), dtype=torch.uint8)
        else:
            interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            memory = SimpleNamespace(__cuda_array_interface__=interface)
            raw = torch.as_tensor(memory, device=self._device)
        return raw.view(dtype).view(shape)


def _describe(step: Json) -> str:
    places = (
        f" {word} {step[key]}"
        for word, key in (("in", "module"), ("at", "source"))
        if step.get(key)
    )
    return f"{step['operator']}{''.join(places)}"


def _apart_from(tensors: list[torch.Tensor], result: Any) -> Any:
    """A result that outlives its step must not be a view of the arena."""
    if not isinstance(result, torch.Tensor):
        return result
    lent = {x.untyped_storage().data_ptr() for x in tensors}
    shares = result.layout is not torch.strided or result.untyped_storage().data_ptr() in lent
    return result.clone() if shares else result


def _by_detour(step: Json, scope: Scope, device: torch.device, widens: bool) -> Any:
    """Run a step on another device, or in float32, and bring its results back."""
    narrowed: list[torch.dtype] = []

    def there(x: torch.Tensor) -> torch.Tensor:
        narrowed.extend([x.dtype] * (widens and x.dtype in _HALVES))
        return x.to(device, torch.float32 if widens and x.dtype in _HALVES else None)

    def back(x: torch.Tensor) -> torch.Tensor:
        return x.to(scope.device, narrowed[0] if narrowed and x.dtype is torch.float32 else None)

    result = replace(scope, device=device, prepare=there).call(step)
    return tree_map_only(torch.Tensor, back, result)
