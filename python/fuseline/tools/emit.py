"""`fuseline emit`: what the backends of one language generate for a model."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from fuseline import api
from fuseline.errors import FuselineError
from fuseline.frontend.capture import capture
from fuseline.outputs import write_files
from fuseline.plugins.choice import Chooser
from fuseline.plugins.view import Node, blaming
from fuseline.steps import Config, in_order, run_steps
from fuseline.tools.overwrites import refuse_overwrites

_OWN = {"cpp": ("cpu", "cpp"), "cuda": ("cuda:sm_90", "cu"), "metal": ("metal", "metal")}


def _modules(model: Any, target: str, suffix: str) -> Iterator[tuple[str, str]]:
    flat = api.build(model, targets=[target])._flat
    for n, module in enumerate(flat.header["variants"][0]["modules"]):
        yield f"module{n}.{suffix}", bytes(flat.blobs[module["source"]]).decode()


def _generated(model: Any, language: str) -> Iterator[tuple[str, str]]:
    """A folder for each node that such a backend takes."""
    chooser, graph = Chooser(language), capture(model, (), {}).variants[-1].graph
    run_steps(graph, in_order(()), Config({}))
    offers = ((x, chooser.applicable(x)) for x in graph.nodes())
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
