"""Keeps a command from overwriting what it reads."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fuseline.cli.files import name_and_file
from fuseline.errors import FuselineError

_RESULTS = (".fuse", ".npy", ".html")  # no model reads these, so an earlier command wrote them


def refuse_overwrites(outputs: Sequence[Path | None], model: str, tensors: Sequence[str]) -> None:
    """Raises if an output is, by whatever name, another output, a tensor's file or the model's."""
    places: dict[str, Path] = {}
    for output in filter(None, outputs):
        if (place := os.path.realpath(output)) in places:
            raise FuselineError(f"'{places[place]}' and '{output}' are one file. Name two.")
        places[place] = output
    existing = {key: x for x in places.values() if (key := _identity(x))}
    if not existing:
        return
    for file in (*(Path(name_and_file(word)[1]) for word in tensors), *_files_of(model)):
        if (key := _identity(file)) in existing:
            raise FuselineError(
                f"writing '{existing[key]}' would overwrite the input '{file}'.\n"
                "Choose another place for the output."
            )


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _files_of(model: str) -> Iterator[Path]:
    yield Path(model)
    for folder, _, names in os.walk(_folder_of(model)):
        yield from (Path(folder, name) for name in names if not name.endswith(_RESULTS))


def _folder_of(model: str) -> Path:
    """For a name on the hub, where it was downloaded to."""
    if _identity(Path(model)) is None:
        with suppress(ImportError, ValueError):  # loading it will say what is wrong
            from huggingface_hub import try_to_load_from_cache

            if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return Path(config).parent
    return Path(model)
