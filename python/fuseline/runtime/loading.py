"""A flat program on a device: what all of its sessions share."""

import json
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self
from weakref import WeakSet

from fuseline.errors import FuselineWarning
from fuseline.format import file
from fuseline.format.flat import FlatProgram, Json, Records
from fuseline.native import _native
from fuseline.native.device import Device, best_device, resolve_device


class Loaded:
    def __init__(
        self,
        bundle: _native.Bundle,
        device: Device | str,
        records: Mapping[str, Records] | None = None,
    ) -> None:
        if isinstance(device, str):
            device = best_device(bundle) if device == "auto" else resolve_device(device)
        self.device, self.records = device, records or {}
        self.generators: Mapping[str, Any] = {}  # the model's own, by the methods that use them
        self.native = native = _native.Program(bundle, device.native)
        if native.warning:
            warnings.warn(native.warning, FuselineWarning, stacklevel=1)
        header = json.loads(native.header)
        self.variant: Json = header["variants"][native.variant]
        self.text: Json | None = header.get("text")  # a language model's tokenizer
        self.sessions = WeakSet[_native.Session]()
        self.turns = _native.Turns()  # of whatever reads or writes the weights outside a call

    @classmethod
    def from_flat(cls, flat: FlatProgram, device: Device | str) -> Self:
        """On the CPU, its blobs become the weights."""
        bundle = _native.Bundle(json.dumps(flat.header), [*flat.blobs], flat.version)
        return cls(bundle, device, flat.records)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], device: str) -> Self:
        return cls(_native.read_bundle(os.fsencode(path)), device)

    def new_session(self) -> _native.Session:
        with self.turns:
            self.sessions.add(session := _native.Session(self.native))
        return session

    def flat(self) -> FlatProgram:
        """Where the device uses the host's memory, its blobs are the weights themselves."""
        native = self.native
        blobs = [memoryview(native.blob(index)) for index in range(native.blob_count)]
        return FlatProgram(json.loads(native.header), blobs, self.records, native.version)

    def save(self, path: str | os.PathLike[str]) -> None:
        with self.turns:
            file.write(self.flat(), path)

    def reduce(self, make: Callable[["Loaded"], Any]) -> tuple[Any, ...]:
        """What `__reduce__` returns. A pickle holds the bytes that `save` would write."""
        with self.turns:
            return _unpickle, (make, file.to_bytes(self.flat()), self.device.name)


def _unpickle(make: Callable[[Loaded], Any], data: bytes, device: str) -> Any:
    return make(Loaded(_native.unpack_bundle(data), device))
