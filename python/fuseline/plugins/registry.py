"""Finding components by name, such as `project:MyKernel`. Each loads when it is first needed."""

import os
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

from fuseline.errors import FuselineError, FuselineWarning, suggestion
from fuseline.plugins import sources, trust
from fuseline.plugins.config import Configuration, read_configuration
from fuseline.plugins.sources import Source

core = cache(sources.core)


class Registry:
    def __init__(self, *, discovers: bool) -> None:
        configuration = read_configuration() if discovers else Configuration({})
        self._default, self.sources = configuration.default_source, {"fuseline": core()}
        self._warned: set[str] = set()
        for source in sources.discover(configuration) if discovers else ():
            if (first := self.sources.setdefault(source.name, source)) is not source:
                self.warn(
                    f"'{source.name}' names {first.place}, so the one {source.place} is left out."
                )
        if self._default not in (*self.sources, "project", "user"):
            raise FuselineError(f"default_source: {self._no_source(self._default)}")

    def warn(self, problem: object) -> None:
        """Once for each. A broken plugin must not stop the others."""
        if str(problem) not in self._warned:
            self._warned.add(str(problem))
            warnings.warn(
                f"{problem}\n`fuseline plugins --check` says more.", FuselineWarning, stacklevel=2
            )

    def _no_source(self, name: str) -> str:
        return f"there is no source '{name}'.{suggestion(name, self.sources)}"

    def _source(self, name: str) -> Source:
        if name not in self.sources:
            raise FuselineError(self._no_source(name))
        return self.sources[name]

    def names(self, kind: str, source: str | None = None) -> list[str]:
        if source is not None:
            absent = source in ("project", "user") and source not in self.sources
            return [] if absent else [f"{source}:{x}" for x in self._source(source).names(kind)]
        found = []
        for name in self.sources:
            try:
                found += self.names(kind, name)
            except FuselineError as error:
                self.warn(error)
        return found

    def resolve(self, kind: str, name: str, first: str | None = None) -> str:
        """A short name is that of the source `first`, the default source's, or the only one."""
        source, _, short = name.rpartition(":")
        known = self.names(kind, source or None)
        found = [x for x in known if x.partition(":")[2] == short]
        preferred = [x for place in (first, self._default) if (x := f"{place}:{short}") in found]
        if preferred or len(found) == 1:
            return (preferred or found)[0]
        if found:
            raise FuselineError(
                f"the {kind[:-1]} '{name}' is ambiguous. Use one of: {', '.join(found)}."
            )
        by_short = {x.partition(":")[2]: x for x in self.names(kind)}
        raise FuselineError(f"there is no {kind[:-1]} '{name}'.{suggestion(short, by_short)}")

    def get(self, kind: str, name: str) -> Any:
        source, _, short = self.resolve(kind, name).partition(":")
        return self.sources[source].load(kind, short)

    def plugged(self, kind: str) -> Iterator[tuple[str, Any]]:
        """Every component beyond the core that loads, those of later sources first."""
        names = [x for x in self.names(kind) if not x.startswith("fuseline:")]
        order = list(self.sources)
        for name in sorted(names, key=lambda x: -order.index(x.partition(":")[0])):
            try:
                yield name, self.get(kind, name)
            except FuselineError as error:
                self.warn(error)


@lru_cache(maxsize=8)
def _registry(_folder: str, switch: str | None, *_environment: str | None) -> Registry:
    return Registry(discovers=(switch or "").lower() not in ("0", "false", "no", "off"))


def registry() -> Registry:
    """That of the current folder."""
    try:
        folder = os.getcwd()  # noqa: PTH109
    except FileNotFoundError:  # it has been removed, and has no plugins
        return _registry("", "0")
    return _registry(folder, *map(os.environ.get, ("FUSELINE_PLUGINS", "HOME", trust.VARIABLE)))


def list_kernels(source: str | None = None) -> list[str]:
    """Full names, such as "project:MyKernel". It imports no component."""
    return registry().names("kernels", source)


def list_steps(source: str | None = None) -> list[str]:
    """Full names. It imports no component."""
    return registry().names("steps", source)


def list_backends(source: str | None = None) -> list[str]:
    """Full names. It imports no component."""
    return registry().names("backends", source)


def get_kernel(name: str) -> Any:
    """The class, by its full name or its short one."""
    return registry().get("kernels", name)


def get_step(name: str) -> Any:
    """The function, by its full name or its short one."""
    return registry().get("steps", name)


def get_backend(name: str) -> Any:
    """The class, by its full name or its short one."""
    return registry().get("backends", name)
