"""Which folders may have their code run without being named: only the user's own."""

import grp
import os
import pwd
import stat
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from fuseline.errors import FuselineWarning

VARIABLE = "FUSELINE_TRUSTED_FOLDERS"

# A checkpoint has any one of these, weights with a description, or a configuration with its kind.
_CHECKPOINT_MARKS = ("adapter_config.json", "model_index.json", ".cache/huggingface/download")
_WHOLE_MODELS = ("*.gguf", "model*.safetensors", "pytorch_model*.bin")
_CONFIGURATIONS = ("config.json", "params.json")
_DESCRIPTIONS = (*_CONFIGURATIONS, "*_config.json", "token*.json", "*.model", "vocab*.*")
_WEIGHTS = ("*.safetensors", "*.bin", "*.onnx", "*.h5", "*.msgpack", "consolidated*.pth")
_KINDS = (b'"architectures"', b'"transformers_version"', b'"_diffusers_version"')


def is_trusted(path: Path) -> bool:
    """Whether to use a package or a file that was found and not named. If not, it says so once."""
    if reason := objection(path.parent, path):
        _say_skipped(path, reason)
    return reason is None


def objection(folder: Path, *contents: Path) -> str | None:
    """Why the user has not vouched for these files or packages in `folder`, if that is so."""
    folder = Path(os.path.realpath(folder))
    named = filter(None, os.environ.get(VARIABLE, "").split(os.pathsep))
    if any(os.path.realpath(x) == str(folder) for x in named if Path(x).is_absolute()):
        return None
    if checkpoint := _checkpoint_around(folder):
        return f"{checkpoint} is a checkpoint's folder"
    paths = (folder, *(x for path in contents for x in _importable(path)))
    return next(filter(None, map(_who_else_writes, paths)), None)


@cache
def _say_skipped(path: Path, reason: str) -> None:
    warnings.warn(
        f"{path} is skipped, because {reason}.\n"
        f"If you trust it to run code as you, set {VARIABLE}={path.parent}",
        FuselineWarning,
        stacklevel=1,
    )


def _checkpoint_around(folder: Path) -> Path | None:
    """A model that was saved into the home folder, or above, does not claim all that is there."""
    home = Path(os.path.realpath(os.path.expanduser("~")))  # noqa: PTH111 (it does not raise)
    for each in (folder, *folder.parents):
        if each != folder and home.is_relative_to(each):
            break
        with suppress(OSError):
            if _is_checkpoint(each):
                return each
    return None


def _is_checkpoint(folder: Path) -> bool:
    def has(patterns: tuple[str, ...]) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if has((*_CHECKPOINT_MARKS, *_WHOLE_MODELS)) or (has(_DESCRIPTIONS) and has(_WEIGHTS)):
        return True
    configurations = [folder / name for name in _CONFIGURATIONS if (folder / name).is_file()]
    return any(kind in file.read_bytes() for file in configurations for kind in _KINDS)


def _importable(path: Path) -> Iterator[Path]:
    """It, and all within it that an import could reach, through links too."""
    pending, seen = [path], set[str]()
    while pending:
        yield (each := pending.pop())
        with suppress(OSError):
            if each.name.isidentifier() and (real := os.path.realpath(each)) not in seen:
                seen.add(real)
                pending += each.iterdir()


def _who_else_writes(path: Path) -> str | None:
    """Root does not count, since it can change any of the user's files."""
    try:
        status = path.stat()
    except OSError:  # nothing can be imported from it
        return None
    if status.st_uid not in (0, os.geteuid()):
        return f"another user owns {path}"
    if status.st_mode & stat.S_IWOTH:
        return f"any user may write to {path}"
    if status.st_mode & stat.S_IWGRP and (_has_acl(path) or not _is_private(status)):
        return f"other users of a group may write to {path}"
    return None


def _has_acl(path: Path) -> bool:
    """On Linux, the group's bits then stand for all whom the list names."""
    with suppress(OSError):
        return hasattr(os, "listxattr") and "system.posix_acl_access" in os.listxattr(path)
    return False


def _is_private(status: os.stat_result) -> bool:
    """Whether the file's group is the one that was made for its owner alone."""
    try:
        group, owner = grp.getgrgid(status.st_gid), pwd.getpwuid(status.st_uid).pw_name
    except KeyError:  # as in a container, whose user may have only a number
        return status.st_gid == status.st_uid
    return group.gr_name == owner and set(group.gr_mem) <= {owner}
