"""`fuseline emit`: what the backends of one language generate for a model."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from fuseline import api
from fuseline.cli.overwrites import refuse_overwrites
from fuseline.compiler.frontend.capture import export_model
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.ir.graph import Graph
from fuseline.compiler.ir.weight import Weights, compiling
from fuseline.compiler.pipeline import Settings, optimise
from fuseline.errors import FuselineError
from fuseline.format.flat import FORWARD
from fuseline.outputs import write_files
from fuseline.plugins.extensions import Plugins
from fuseline.plugins.view import Node, blaming

_OWN = {"cpp": ("cpu", "cpp"), "cuda": ("cuda:sm_90", "cu"), "metal": ("metal", "metal")}


def _modules(model: Any, target: str, suffix: str) -> Iterator[tuple[str, str]]:
    flat = api.build(model, targets=[target])._flat
    for n, module in enumerate(flat.header["variants"][0]["modules"]):
        yield f"module{n}.{suffix}", bytes(flat.blobs[module["source"]]).decode()


def _generated(model: Any, language: str) -> list[tuple[str, str]]:
    plugins = Plugins(options={"fuseline.language": language})
    exported = export_model(model, {FORWARD: Example()})
    with compiling(Weights(exported.parameters.values)):
        module = optimise(exported.module(plugins.matcher), Settings(extensions=plugins))
        return [*_files(module.methods[FORWARD].graphs[-1], plugins, language)]


def _files(graph: Graph, plugins: Plugins, language: str) -> Iterator[tuple[str, str]]:
    """A folder for each node that a backend in that language takes."""
    offers = ((x, plugins.backends.applicable(x)) for y in graph.with_bodies() for x in y.nodes())
    taken = [
        (x, own[0]) for x, each in offers if (own := [y for y in each if y.language == language])
    ]
    for n, (value, candidate) in enumerate(taken):
        with blaming(candidate.name):
            files = dict(candidate.backend.generate(Node(value)))
            for name, text in files.items():
                path = PurePosixPath(name)
                if path.is_absolute() or ".." in path.parts or not isinstance(text, str):
                    raise FuselineError(f"It must give text for a name within its folder: {name}")
        folder = f"{n}_{type(Node(value).kernel).__name__}"
        yield from ((f"{folder}/{name}", text) for name, text in files.items())


def emit(model: Any, language: str, folder: Path) -> list[Path]:
    found = _modules(model, *_OWN[language]) if language in _OWN else _generated(model, language)
    files = {folder / name: text for name, text in found}
    if not files:
        raise FuselineError(f"no backend in the language '{language}' takes a part of this model.")
    if isinstance(model, str | os.PathLike):
        refuse_overwrites([*files], os.fspath(model), ())
    write_files(files, make_folders=True)
    return list(files)
