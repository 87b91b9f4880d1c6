"""Tensors in files, for the command line."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, BinaryIO

import ml_dtypes
import numpy as np

from fuseline.errors import FuselineError
from fuseline.outputs import write_files

Array = np.ndarray[Any, Any]
Given = dict[int | str, Array]  # by position, or by name


def _safetensors(path: Path) -> dict[str, Array]:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError:
        raise FuselineError(f"reading '{path}' needs `pip install safetensors`.") from None
    from fuseline.runtime.transfer import as_result

    try:
        return {name: as_result(x, (None,)) for name, x in load_file(path).items()}
    except (SafetensorError, TypeError) as error:
        raise ValueError(error) from None


def _read(path: Path) -> dict[str | None, Array]:
    if path.suffix == ".safetensors":
        return dict(_safetensors(path).items())
    if path.suffix not in (".npy", ".npz"):
        raise ValueError("a tensor's file must be .npy, .npz or .safetensors")
    found = np.load(path, allow_pickle=False)
    if isinstance(found, np.ndarray):
        return {None: found}
    with found:
        unnamed = all(name == f"arr_{n}" for n, name in enumerate(found))
        return {(f"#{n}" if unnamed else name): found[name] for n, name in enumerate(found)}


def name_and_file(word: str) -> tuple[str, str]:
    name, equals, file = word.partition("=")
    return (name, file) if equals and not Path(word).exists() else ("", word)


def read_tensors(words: Sequence[str]) -> Given:
    """Each word is a file, or `name=file`. An archive's tensors have their names."""
    given: Given = {}
    for word in words:
        label, file = name_and_file(word)
        try:
            found = _read(Path(file))
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise FuselineError(
                f"cannot read '{file}': {getattr(error, 'strerror', None) or error}"
            ) from None
        if not found:
            raise FuselineError(f"'{file}' has no tensor.")
        if label and len(found) != 1:
            raise FuselineError(
                f"'{file}' has {len(found)} tensors, so it cannot be named '{label}'."
            )
        for name, x in found.items():
            if not isinstance(x, np.ndarray) or not (
                x.dtype.kind in "biuf" or x.dtype == ml_dtypes.bfloat16
            ):
                raise FuselineError(
                    f"'{file}' holds {getattr(x, 'dtype', name)}, not a tensor's type."
                )
            own = "" if name is None or name.startswith("#") else name
            key = label or own or sum(isinstance(key, int) for key in given)
            if key in given:
                raise FuselineError(f"the tensor '{key}' is given twice.")
            given[key] = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
    return given


def in_order(given: Given, types: Mapping[str, str]) -> list[Array]:
    """A tensor for each input, of which `types` has the names and the types."""
    unnamed = [x for key, x in given.items() if isinstance(key, int)]
    named = {key: x for key, x in given.items() if isinstance(key, str)}
    others = [name for name in types if name not in named]
    if named.keys() - types.keys() or len(others) != len(unnamed):
        got = ", ".join([*named, *[f"{len(unnamed)} without a name"] * bool(unnamed)]) or "none"
        raise FuselineError(f"the model takes the tensors {', '.join(types)}, and got {got}.")
    named |= dict(zip(others, unnamed, strict=True))
    for name, kind in types.items():
        if named[name].dtype.name != kind:
            raise FuselineError(
                f"input '{name}' must be {kind}, and its file holds {named[name].dtype.name}.\n"
                + (
                    "Use .safetensors."
                    if kind == "bfloat16"
                    else f'Save it with .astype("{kind}").'
                )
            )
    return [named[name] for name in types]


def tensor_paths(count: int, folder: Path) -> list[Path]:
    return [folder / f"output{n}.npy" for n in range(count)]


def _save(tensor: Any, file: IO[bytes]) -> None:
    """NumPy's files have no bfloat16, so that becomes float32."""
    x = np.asarray(tensor)
    # Given a real file, NumPy goes through C's stdio, and loses the reason for a failure.
    stream: Any = SimpleNamespace(write=file.write)
    np.save(stream, x.astype(np.float32) if x.dtype == ml_dtypes.bfloat16 else x)


def write_tensors(tensors: Sequence[Any], paths: Sequence[Path]) -> None:
    pairs = zip(paths, tensors, strict=True)
    write_files({path: partial(_save, x) for path, x in pairs}, make_folders=True)


def write_archive(tensors: Mapping[str, Any], path: Path) -> None:
    def save(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, x in tensors.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _save(x, member)

    write_files({path: save}, make_folders=True)
