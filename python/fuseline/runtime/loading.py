"""Puts a flat program on a device, and writes one that is there back to a file."""

import json
import os
import warnings
from collections.abc import Callable
from typing import Any

from fuseline import _native
from fuseline.errors import FuselineWarning
from fuseline.program import file
from fuseline.program.flat import FlatProgram, Json
from fuseline.runtime.device import Device, best_device, resolve_device


def place_flat(flat: FlatProgram, device: str) -> tuple[_native.Program, Device]:
    return _place(_native.Bundle(json.dumps(flat.header), flat.blobs), device)


def place_file(path: str | os.PathLike[str], device: str) -> tuple[_native.Program, Device]:
    return _place(_native.read_bundle(os.fsencode(path)), device)


def variant_of(native: _native.Program) -> Json:
    """The part of the header that the device runs."""
    variants: list[Json] = json.loads(native.header)["variants"]
    return variants[native.variant]


def save_program(native: _native.Program, path: str | os.PathLike[str]) -> None:
    file.write(_flat(native), path)


def reduce_program(
    make: Callable[[_native.Program, Device], Any], native: _native.Program, device: str
) -> tuple[Any, ...]:
    """What `__reduce__` returns. A pickle holds the bytes that `save` would write."""
    return _unpickle, (make, file.to_bytes(_flat(native)), device)


def _unpickle(make: Callable[[_native.Program, Device], Any], data: bytes, device: str) -> Any:
    return make(*_place(_native.unpack_bundle(data), device))


def _flat(native: _native.Program) -> FlatProgram:
    blobs = [memoryview(native.blob(index)) for index in range(native.blob_count)]
    return FlatProgram(json.loads(native.header), blobs)


def _place(bundle: _native.Bundle, name: str) -> tuple[_native.Program, Device]:
    device = best_device(bundle) if name == "auto" else resolve_device(name)
    native = _native.Program(bundle, device.native)
    if native.warning:
        warnings.warn(native.warning, FuselineWarning, stacklevel=1)
    return native, device
