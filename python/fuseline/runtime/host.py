"""Runs a method's host steps: operators that have no kernel, and go to PyTorch."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch

from fuseline.errors import FuselineError
from fuseline.program.flat import Json
from fuseline.runtime.sizes import evaluate


class HostSteps:
    """The runtime calls this with the addresses of one step's tensors."""

    def __init__(self, method: Json, device: str) -> None:
        self._device = torch.device(device)
        self._names = [symbol["name"] for symbol in method["symbols"]]
        self._steps = {
            position: (step, _find_operator(step["operator"]))
            for position, step in enumerate(method["steps"])
            if step["kind"] == "host"
        }
        if self._device.type == "cuda" and not torch.cuda.is_available():
            names = sorted({step["operator"] for step, _ in self._steps.values()})
            raise FuselineError(
                f"The program needs PyTorch to run {', '.join(names)} on {device}, and this "
                "PyTorch cannot use CUDA.\nInstall a build of PyTorch with CUDA."
            )

    def __call__(
        self,
        position: int,
        values: tuple[int, ...],
        inputs: list[int],
        outputs: list[int],
        stream: int,
    ) -> None:
        step, operator = self._steps[position]
        symbols = dict(zip(self._names, values, strict=True))
        try:
            # The caller's autocast would change the types that the program was planned with.
            with self._on(stream), torch.no_grad(), torch.autocast(self._device.type, None, False):
                tensors = self._wrap_all(step["inputs"], inputs, symbols)
                args = self._decode(step["args"], tensors, symbols)
                kwargs = {k: self._decode(v, tensors, symbols) for k, v in step["kwargs"].items()}
                results = _tensors_in(operator(*args, **kwargs))
                targets = self._wrap_all(step["outputs"], outputs, symbols)
                for target, result in zip(targets, results, strict=True):
                    if result.shape != target.shape:
                        raise ValueError(f"it returned {result.shape} in place of {target.shape}")
                    target.copy_(result)
        except Exception as error:
            where = "".join(
                f" {word} {step[key]}"
                for word, key in (("in", "module"), ("at", "source"))
                if step.get(key)
            )
            raise FuselineError(f"{step['operator']}{where} failed in PyTorch: {error}") from error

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

    def _decode(self, argument: Any, tensors: list[torch.Tensor], symbols: dict[str, int]) -> Any:
        match argument:
            case list():
                return [self._decode(item, tensors, symbols) for item in argument]
            case {"tensor": index}:
                return tensors[index]
            case {"size": size}:
                return evaluate(size, symbols)
            case {"float": text}:
                return float(text)
            case {"dtype": name} | {"torch": name}:
                return getattr(torch, name)
            case {"device": _}:
                return self._device
            case _:
                return argument


def _find_operator(name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise FuselineError(
            f"The program calls the operator {name}, which PyTorch does not know.\n"
            "Import the library that defines it before loading the program."
        ) from None


def _tensors_in(result: object) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, tuple | list):
        for item in result:
            yield from _tensors_in(item)
