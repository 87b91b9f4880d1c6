"""The callable that `compile` and `load` return."""

import json
import os
from typing import Any, Self

from fuseline import _native
from fuseline.program import file
from fuseline.program.flat import FlatProgram, Json
from fuseline.runtime.arguments import Arguments
from fuseline.runtime.device import Device, devices, resolve_device
from fuseline.runtime.report import Report
from fuseline.runtime.results import Records, result_builder


class Program:
    """A compiled model on one device, with its own state. Call it as you would the model."""

    def __init__(self, native: _native.Program, device: Device, records: Records) -> None:
        method = json.loads(native.header)["variants"][native.variant]["methods"][0]
        steps = method["steps"]
        fallback_ops = list(dict.fromkeys(s["operator"] for s in steps if s["kind"] == "host"))
        self.report = Report(
            device.name, len(steps), fallback_ops, native.arena_bytes, native.weight_bytes
        )
        self._native = native
        self._device = device
        self._records = records
        self._ports: list[Json] = method["inputs"]
        self._flatten = Arguments(method).flatten
        self._build_result = result_builder(method, records)
        self._session = _native.Session(native)
        host = None
        if fallback_ops:
            from fuseline.runtime.host import HostSteps  # Imports torch.

            host = HostSteps(method, device.name)
        self._runner = _native.Runner(self._session, method["name"], host)

    @classmethod
    def from_flat(cls, flat: FlatProgram, device: str = "auto") -> Self:
        """Loads a program that is in memory. On the CPU, its blobs become the weights."""
        bundle = _native.Bundle(json.dumps(flat.header), flat.blobs)
        return cls._from_bundle(bundle, device, flat.records)

    @classmethod
    def _from_bundle(cls, bundle: _native.Bundle, name: str, records: Records) -> Self:
        device = resolve_device(_best_device(bundle) if name == "auto" else name)
        return cls(_native.Program(bundle, device.native), device, records)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._flatten(args, kwargs)
        values = self._runner.call(inputs)
        if values is None:
            from fuseline.runtime.transfer import call_with_copies  # Imports torch.

            values = call_with_copies(self._runner, inputs, self._ports, self._device.name)
        return self._build_result(values)

    def session(self) -> Self:
        """Another callable on the same weights, with state of its own at its initial values."""
        return type(self)(self._native, self._device, self._records)

    def reset(self) -> None:
        """Gives the state its initial values."""
        self._session.reset()

    def synchronize(self) -> None:
        """Waits for all calls so far, and raises if one of them met an index out of range."""
        self._session.synchronize()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program, with its state's initial values, as one file that `load` reads."""
        blobs = [memoryview(self._native.blob(index)) for index in range(self._native.blob_count)]
        file.write(FlatProgram(json.loads(self._native.header), blobs), path)

    def __repr__(self) -> str:
        return f"<fuseline.Program on {self._device.name}, {self.report.dispatches} dispatches>"


def load(path: str | os.PathLike[str], device: str = "auto") -> Program:
    """Loads a saved program. The file holds executable code: load only files that you trust."""
    return Program._from_bundle(_native.read_bundle(os.fsencode(path)), device, {})


def _best_device(bundle: _native.Bundle) -> str:
    """The first device that the program has a variant for, or else a name that says what lacks."""
    targets: list[str] = [variant["target"] for variant in json.loads(bundle.header)["variants"]]
    if set(targets) <= {"cpu"}:
        return "cpu"  # Looking for a GPU would start its driver.
    return next((name for name in devices() if name.partition(":")[0] in targets), targets[0])
