"""Finding a GGUF file by its path, its name on the hub, or its folder or repo."""

import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from fuseline.errors import FuselineError
from fuseline.llm.checkpoints.loader import listing

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    home: str  # a folder or a repo
    file: str

    def paths(self) -> list[Path]:
        """Of each part of the file, downloaded if need be."""
        files = _parts(self.file)
        if Path(self.home).is_dir():
            return [Path(self.home, x) for x in files]
        return [Path(hub.hf_hub_download(self.home, x)) for x in files]


def _parts(file: str) -> list[str]:
    if not (split := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{x + 1:05}-of-{split[1]}", file) for x in range(int(split[1]))]


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def named_gguf(name: str) -> Location | None:
    path = Path(name)
    if path.is_file():
        with path.open("rb") as file:
            if _is_gguf(name) or file.read(4) == b"GGUF":
                return Location(str(path.parent), _parts(path.name)[0])
    if not _is_gguf(name) or path.is_dir():
        return None
    on_hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+)", name)
    if on_hub is None or path.parent.is_dir():
        raise FuselineError("there is no such file.")
    return Location(on_hub[1], _parts(on_hub[2])[0])


def only_gguf(name: str) -> Location | None:
    """In a folder or repo that has no other weights. A vision model's `mmproj` does not count."""
    files = listing(name)
    if any(re.fullmatch(r".*\.safetensors|pytorch_model.*\.bin", x) for x in files):
        return None
    models = [x for x in files if _is_gguf(x) and "mmproj" not in x.lower()]
    found = sorted({_parts(x)[0] for x in models if not Path(x).name.startswith(".")})
    if len(found) > 1:
        listed = "".join(f"\n  {name.rstrip('/')}/{x}" for x in found)
        raise FuselineError(f"it has several GGUF files. Name one of them:{listed}")
    return Location(name, found[0]) if found else None
