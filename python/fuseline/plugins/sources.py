"""Where components come from. Opening a source runs its `__init__.py`, and nothing more."""

import importlib.util
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from fuseline.errors import FuselineError, suggestion
from fuseline.plugins.config import Configuration
from fuseline.plugins.decorators import label_of
from fuseline.plugins.trust import is_trusted

KINDS = ("kernels", "backends", "steps")
ENTRY_POINTS = "fuseline.plugins"
_IMPORTS_US = re.compile(rb"^\W*(from|import)\s+fuseline\b", re.MULTILINE)


class Source:
    def __init__(self, name: str, place: str, open_package: Callable[[], ModuleType]) -> None:
        self.name, self.place, self._open = name, place, open_package
        self._loaded: dict[str, Any] = {}

    @cached_property
    def _package(self) -> ModuleType | Exception:
        try:
            package = self._open()
            _check_declaration(package, strictly=self.name != "fuseline")
        except Exception as error:
            return error
        return package

    def package(self) -> ModuleType:
        if isinstance(error := self._package, Exception):
            raise _failure(f"the source '{self.name}' ({self.place})", error) from error
        return error

    def names(self, kind: str) -> dict[str, str]:
        """The module of each component."""
        table: dict[str, str] = self.package().COMPONENTS.get(kind, {})
        return table

    def load(self, kind: str, name: str) -> Any:
        if name not in self._loaded:
            relative, package = self.names(kind)[name], self.package().__name__
            try:
                self._loaded[name] = _find(import_module(relative, package), kind, name)
            except Exception as error:
                raise _failure(f"'{self.name}:{name}'", error) from error
        return self._loaded[name]


def _failure(subject: str, error: Exception) -> FuselineError:
    kind = "" if isinstance(error, FuselineError) else f"{type(error).__name__}: "
    return FuselineError(f"cannot load {subject}: {kind}{error}")


def _find(module: ModuleType, kind: str, name: str) -> Any:
    labels = {x: label for x in _definitions(module) if (label := label_of(x))}
    found = [x for x, label in labels.items() if label.name == name]
    decorator, plain = f"@fuseline.{kind[:-1]}", vars(module).get(name)
    if len(found) > 1:
        raise FuselineError(f"{module.__file__} has a duplicate: two components with that name.")
    if found and labels[found[0]].kind != kind:
        raise FuselineError(f"it is listed among the {kind}, but lacks {decorator}.")
    if found:
        return found[0]
    if plain is not None and not label_of(plain):
        raise FuselineError(f"it lacks the decorator {decorator}, in {module.__file__}.")
    others = ", ".join(f"'{label.name}'" for label in labels.values() if label.kind == kind)
    raise FuselineError(
        f"its key in COMPONENTS differs from the names in {module.__file__}: {others or 'none'}."
    )


def _definitions(module: ModuleType) -> Iterator[Any]:
    return (x for x in vars(module).values() if isinstance(x, type | type(_definitions)))


def _check_declaration(package: ModuleType, *, strictly: bool) -> None:
    components = vars(package).get("COMPONENTS")
    if not isinstance(components, dict):
        raise FuselineError("it has no dict named COMPONENTS.")
    names: list[str] = []
    for kind, table in components.items():
        if kind not in KINDS:
            raise FuselineError(
                f"COMPONENTS has the unknown key '{kind}'.{suggestion(kind, KINDS)}"
            )
        if not isinstance(table, dict) or not all(isinstance(x, str) for x in table.values()):
            raise FuselineError(f'COMPONENTS["{kind}"] must be like {{"Name": ".module"}}.')
        names += table
    repeated = _repeated_keys(package) if strictly else []
    for name in (*repeated, *(name for name in names if names.count(name) > 1)):
        raise FuselineError(f"COMPONENTS has a duplicate: '{name}' is there twice.")


def _repeated_keys(package: ModuleType) -> list[str]:
    """Python keeps the last of them without a word, so only the text shows them."""
    import ast

    file = Path(package.__file__ or "")
    nodes = (
        ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" and file.is_file() else ()
    )
    literals = (node.keys for node in nodes if isinstance(node, ast.Dict))
    keys = ([str(x.value) for x in each if isinstance(x, ast.Constant)] for each in literals)
    return [key for each in keys for key in each if each.count(key) > 1]


def is_ours(folder: Path) -> bool:
    """By its text alone, since importing another tool's package could do anything."""
    try:
        text = (folder / "__init__.py").read_bytes()
    except OSError:
        return False
    return b"COMPONENTS" in text and _IMPORTS_US.search(text) is not None


def _import_folder(folder: Path) -> ModuleType:
    """Under a name of its own, so that two sources can have the same modules."""
    name = f"fuseline_plugins_{zlib.crc32(os.fsencode(folder)):08x}"
    if name not in sys.modules:
        if not (folder / "__init__.py").is_file():
            raise FuselineError("there is no __init__.py in that folder.")
        spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = package = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(package)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _any_may_be_installed() -> bool:
    """Importing `importlib.metadata` takes longer than all the rest of a first listing."""
    for place in map(Path, sys.path):
        try:
            files = place.glob("*-[iI][nN][fF][oO]/entry_points.txt")
            if place.is_file() or any(ENTRY_POINTS.encode() in x.read_bytes() for x in files):
                return True
        except OSError:
            return True
    return False


def core() -> Source:
    return Source("fuseline", "built in", partial(import_module, "fuseline.plugins.core"))


def discover(configuration: Configuration) -> Iterator[Source]:
    """The sources after the core, in order."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (it does not raise where there is none)
    usual = {"project": Path.cwd() / "plugins", "user": home / ".fuseline" / "plugins"}
    named = {x.resolve() for x in configuration.plugin_sources.values()}
    folders = {
        name: x
        for name, x in usual.items()
        if is_ours(x) and (x.resolve() in named or is_trusted(x))
    } | configuration.plugin_sources
    seen: set[Path] = set()
    for name, folder in folders.items():
        if (folder := folder.resolve()) not in seen:
            seen.add(folder)
            yield Source(name, str(folder), partial(_import_folder, folder))
    if _any_may_be_installed():
        from importlib.metadata import entry_points

        for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
            # `python -c` puts the current folder on the path, where nobody installed anything.
            place = Path(str(entry.dist.locate_file(""))).resolve() if entry.dist else None
            if place != Path.cwd() or is_trusted(place / entry.module.partition(".")[0]):
                yield Source(entry.name, f"installed as {entry.value}", entry.load)
