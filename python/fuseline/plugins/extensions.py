"""All that the plugins at hand add to one compile."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fuseline.compiler.backends.target import Target
from fuseline.compiler.extensions import Candidate, Extensions
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.passes import Pass
from fuseline.errors import FuselineError
from fuseline.plugins.backends import Backends
from fuseline.plugins.matching import match_kernel
from fuseline.plugins.steps import Config, in_order, run_step
from fuseline.plugins.validation import usable

_BUILT_IN = "fuseline:"


class Plugins(Extensions):
    def __init__(self, steps: Sequence[Any] = (), options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(steps, list | tuple):
            raise FuselineError(f"steps must be a list: [{steps!r}].")
        if not isinstance(options, Mapping | None):
            raise FuselineError('options must be a dict such as {"my_step.threshold": 0.1}.')
        self._steps, self._config = in_order(steps), Config(options or {})
        self._given = bool(steps or options)
        self.backends = Backends(self._config.get("fuseline.language"))
        if kernels := [*usable("kernels").values()]:
            self.matcher = partial(match_kernel, kernels)

    @property
    def is_empty(self) -> bool:
        return not (self._given or self.backends or self.matcher)

    def passes(self, built_in: dict[str, Pass]) -> dict[str, Pass]:
        return {
            name: built_in[name.removeprefix(_BUILT_IN)]
            if name.startswith(_BUILT_IN)
            else partial(run_step, name, step, self._config)
            for name, step in self._steps.items()
        }

    def after_passes(self) -> None:
        self._config.refuse_unread(self._steps)

    def candidates(self, value: Value, target: Target) -> list[Candidate]:
        return self.backends.candidates(value, target)
