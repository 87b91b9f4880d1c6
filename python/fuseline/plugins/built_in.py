"""The parts of the compiler that `core.py` lists, labelled as a plugin labels its own."""

from collections.abc import Callable
from typing import Any

from fuseline.compiler.backends.targets import TARGET_TYPES
from fuseline.compiler.passes import Pass, built_in_passes
from fuseline.plugins.decorators import backend, kernel, step
from fuseline.plugins.view import BUILT_IN_KERNELS, Graph


def _as_step(run: Pass) -> Callable[[Graph, Any], Graph]:
    def own(graph: Graph, _config: Any) -> Graph:
        run(graph._graph)
        return graph

    return own


def _components() -> dict[str, Any]:
    found: dict[str, Any] = {x.__name__: kernel(x) for x in BUILT_IN_KERNELS}
    for target in TARGET_TYPES:
        for template, selector in target.selectors.items():
            labelled = backend(target_kernel=template.__name__, language=target.language)
            found[selector.__name__] = labelled(selector)
    return found | {x: step(name=x)(_as_step(run)) for x, run in built_in_passes(None).items()}


globals().update(_components())
