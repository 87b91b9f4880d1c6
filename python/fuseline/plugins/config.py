"""`fuseline_config.yaml`, the user's own in the current folder or the nearest above it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from fuseline.errors import FuselineError, suggestion
from fuseline.plugins.trust import is_trusted

FILE = "fuseline_config.yaml"


class Configuration(NamedTuple):
    plugin_sources: dict[str, Path]
    default_source: str = "project"


def read_configuration() -> Configuration:
    here = Path.cwd()
    found = (x / FILE for x in (here, *here.parents) if (x / FILE).is_file())
    path = next(filter(is_trusted, found), None)
    if path is None:
        return Configuration({})
    try:
        return _checked(_parsed(path.read_bytes()), path.parent)
    except (OSError, ValueError) as error:
        raise FuselineError(f"cannot use {path}: {error}") from None


def _parsed(text: bytes) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        """Every value is text, so that a source may be called `no` or `2024`."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [str(key.value) for key, _ in node.value]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise ValueError(f"it has the key '{twice[0]}' twice.")
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"it is not YAML. {error}") from None


def _checked(found: Any, folder: Path) -> Configuration:
    keys = Configuration._fields
    if not isinstance(found, dict):
        raise ValueError(f"it must be a mapping, with the keys {' and '.join(keys)}.")
    for key in found.keys() - set(keys):
        raise ValueError(f"it has the unknown key '{key}'.{suggestion(key, keys)}")
    sources, default = found.get("plugin_sources") or {}, found.get("default_source") or "project"
    if not isinstance(sources, dict) or not all(isinstance(x, str) and x for x in sources.values()):
        raise ValueError("plugin_sources must give a path for each name, as in `team: ../plugins`.")
    if not isinstance(default, str):
        raise ValueError("default_source must be the name of one source.")
    for name in sources:
        if ":" in name or name in ("fuseline", "project", "user"):
            raise ValueError(f"a source cannot be named '{name}'.")
    paths = {name: folder / os.path.expanduser(path) for name, path in sources.items()}  # noqa: PTH111
    return Configuration(paths, default)
