"""The one way to write files: a failure, such as a full disk, leaves those that were there."""

import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from fuseline.errors import FuselineError

Content = str | Callable[[BinaryIO], object]  # text, or what writes the bytes
Name = TypeVar("Name", bound=str | os.PathLike[str])


def write_files(files: Mapping[Name, Content], *, make_folders: bool = False) -> None:
    """Writes each beside its target, then renames them all. A pipe or a device is written to."""
    renames: dict[Name, tuple[Path, Path]] = {}
    try:
        for name, content in files.items():
            path = Path(name)
            if make_folders:
                path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                with path.open("wb") as stream:
                    _write(stream, content)
                continue
            target = Path(os.path.realpath(path))
            temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
            renames[name] = temporary, target
            with temporary.open("xb") as file:
                with suppress(OSError):
                    shutil.copymode(target, temporary)
                _write(file, content)
                file.flush()
                os.fsync(file.fileno())
        for name in renames:
            Path.replace(*renames[name])
    except OSError as error:
        raise FuselineError(f"Cannot save '{name}': {error.strerror or error}.") from error
    finally:
        for temporary, _ in renames.values():
            with suppress(OSError):
                temporary.unlink()


def _write(file: BinaryIO, content: Content) -> None:
    if isinstance(content, str):
        file.write(content.encode(errors="replace"))
    else:
        content(file)
