"""Users' backends, as candidates for a kernel."""

import json
import warnings
from dataclasses import asdict, dataclass
from typing import Any

from fuseline.compiler.backends.target import Target
from fuseline.compiler.extensions import Candidate
from fuseline.compiler.frontend.fallback import host_value
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.compiler.ops.views import reshape
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.plugins.decorators import TARGETS
from fuseline.plugins.hosting import name_of_kernel
from fuseline.plugins.launch import Launch
from fuseline.plugins.source_template import plug
from fuseline.plugins.validation import input_names, label, target_of, usable
from fuseline.plugins.view import Custom, Node, blaming, reference_of


@dataclass(frozen=True)
class PluginCandidate(Candidate):
    """A plugin's backend or, with none, the reference of a plugin's kernel."""

    backend: Any = None

    @property
    def is_trusted(self) -> bool:
        return self.backend is None

    @property
    def language(self) -> str:
        return label(type(self.backend)).language if self.backend else ""

    def implement(self, value: Value, target: Target) -> Value:
        with blaming(self.name):
            if TARGETS.get(self.language):
                return _launched(value, self.backend.launch(Node(value)), target)
            if hasattr(self.backend, "simulate"):
                return _in_python(value, self.name)
            return _by_reference(value) if isinstance(value.op, Custom) else value

    def fingerprint(self, value: Value) -> str:
        with blaming(self.name):
            return repr((self.name, self.backend and self.backend.launch(Node(value))))


REFERENCE = PluginCandidate("reference")


def _launched(value: Value, answer: Any, target: Target) -> Value:
    if isinstance(answer, Launch):
        return plug(value, answer, input_names(Node(value).kernel.__class__), target)
    if answer not in Node(value).inputs or (answer._value.size, answer._value.dtype) != (
        value.size,
        value.dtype,
    ):
        raise FuselineError(
            "launch() must return a Launch, or an input of the result's size and type."
        )
    return reshape(answer._value, value.shape)


def _by_reference(value: Value) -> Value:
    kernel = Node(value).kernel
    try:
        return reference_of(kernel, value.inputs)
    except UnsupportedError as error:
        message = f"the reference of {type(kernel).__name__} does not compile: {error}"
        warnings.warn(message, FuselineWarning, stacklevel=1)
        return _in_python(value, "")


def _in_python(value: Value, backend: str) -> Value:
    kernel = Node(value).kernel
    args = (list(value.inputs), name_of_kernel(type(kernel)), json.dumps(asdict(kernel)), backend)
    return host_value("fuseline.plugin.default", args, value.shape, value.dtype)


class Backends:
    def __init__(self, language: str | None = None) -> None:
        """Backends in `language` come first, if one is named."""
        self._language = language
        self._backends: dict[type, list[PluginCandidate]] = {}
        for name, backend in usable("backends").items():
            with blaming(name):
                self._backends.setdefault(target_of(name, backend), []).append(
                    PluginCandidate(name, backend=backend())
                )
        languages = {x.language for each in self._backends.values() for x in each}
        if language is not None and language not in languages:
            raise FuselineError(f"no plugin has a backend in the language {language!r}.")

    def __bool__(self) -> bool:
        return bool(self._backends)

    def applicable(self, value: Value) -> list[PluginCandidate]:
        """The plugins' backends that take it, in any language."""
        found = []
        for candidate in self._backends.get(type(Node(value).kernel), ()):
            with blaming(candidate.name):
                found += [candidate] * bool(
                    getattr(candidate.backend, "applies", lambda _: True)(Node(value))
                )
        return found

    def candidates(self, value: Value, target: Target) -> list[Candidate]:
        """The default comes first."""
        found = self.applicable(value)
        asked = [x for x in found if x.language == self._language]
        if asked and self._language not in TARGETS:
            return [asked[0]]
        own = [x for x in found if TARGETS.get(x.language) == target.name]
        return [*own, REFERENCE if isinstance(value.op, Custom) else Candidate()]
