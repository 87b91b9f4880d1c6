"""Writes a flat program as a .fuse file. docs/format.md specifies it, and the runtime reads it."""

import io
import json
import os
import struct
from typing import BinaryIO

from fuseline.errors import FuselineError
from fuseline.format.flat import FlatProgram
from fuseline.native import _native
from fuseline.outputs import write_files

MAGIC = b"FUSELINE"
PREAMBLE = struct.Struct("<8sIIQQQ")
SECTION_ALIGNMENT = 16 << 10
BLOB_ALIGNMENT = 256
CHUNK_BYTES = 4 << 20


class Built:
    """A compiled program that is on no device."""

    def __init__(self, flat: FlatProgram) -> None:
        self._flat = flat

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.fuse` file, which `fuseline.load` opens on any of its targets."""
        write(self._flat, path)


def write(flat: FlatProgram, path: str | os.PathLike[str]) -> None:
    """Replaces the file in one step: a reader sees the old program or the new, never a part."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113 (they never raise)
        raise FuselineError(f"Cannot save '{path}': it exists and is not a file.")
    write_files({path: lambda file: _write_to(file, flat)})


def to_bytes(flat: FlatProgram) -> bytes:
    memory = io.BytesIO()
    _write_to(memory, flat)
    return memory.getvalue()


def _write_to(file: BinaryIO, flat: FlatProgram) -> None:
    offsets, end = [], 0
    for blob in flat.blobs:
        offsets.append(end + -end % BLOB_ALIGNMENT)
        end = offsets[-1] + blob.nbytes
    table = [
        {"offset": offset, "size": blob.nbytes, "crc32c": _checksums(blob)}
        for offset, blob in zip(offsets, flat.blobs, strict=True)
    ]
    header = json.dumps({**flat.header, "blobs": table}, separators=(",", ":")).encode()
    section = PREAMBLE.size + len(header)
    section += -section % SECTION_ALIGNMENT

    file.write(
        PREAMBLE.pack(MAGIC, flat.version, _native.crc32c(header), len(header), section, end)
    )
    file.write(header)
    for offset, blob in zip(offsets, flat.blobs, strict=True):
        file.write(bytes(section + offset - file.tell()))
        file.write(blob)
    file.write(bytes(section + end - file.tell()))


def _checksums(blob: memoryview) -> list[int]:
    return [
        _native.crc32c(blob[at : at + CHUNK_BYTES]) for at in range(0, blob.nbytes, CHUNK_BYTES)
    ]
