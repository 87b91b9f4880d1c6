"""`load_state_dict`: new values go through the recipes that the compiler left."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuseline.compiler.compiled import Compiled, write_blobs
from fuseline.compiler.frontend.example_tensors import tensor_of
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.frontend.state_dict_hooks import fingerprint
from fuseline.compiler.ir.weight import (
    Derived,
    Literal,
    Recipe,
    Source,
    Transform,
    Weight,
    Weights,
)
from fuseline.errors import FuselineError, suggestion
from fuseline.native import _native
from fuseline.runtime.loading import Loaded

_KEPT_BYTES = 32 << 20  # of sources that are stored with others, for when only those are given
_MOST_NAMES = 5  # in a message


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _listed(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    more = f" and {len(quoted) - _MOST_NAMES} more" if quoted[_MOST_NAMES:] else ""
    return ", ".join(quoted[:_MOST_NAMES]) + more


def _copied(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True)


class Reloader:
    """It holds no tensor of the model's own."""

    def __init__(self, compiled: Compiled, parameters: Parameters) -> None:
        self._bindings = bindings = parameters.saved_as
        self._extras, self._is_calibrated = parameters.extras, bool(compiled.weights.calibrated)
        self._recipes = {n: x for n, x in compiled.recipes.items() if x.sources}
        self._assumptions = {x: y for x, y in compiled.weights.assumptions.items() if y.outcome}
        self._groups = [x.sources for x in (*self._recipes.values(), *self._assumptions)]
        for literal in _literals((*self._recipes.values(), *self._assumptions)):
            literal.data = _copied(literal.data)
        joined = {x for group in self._groups if len(group) > 1 for x in group}
        joined |= {x.source for x in bindings.values() if x.view}
        self._kept: dict[Source, Tensor] = {}
        room = _KEPT_BYTES
        for source in sorted(joined, key=lambda x: (x.nbytes, x.name)):
            if (room := room - source.nbytes) >= 0:
                self._kept[source] = _copied(compiled.weights.values[source])

    def load(
        self, given: Mapping[str, Any], loaded: Loaded, session: _native.Session, *, strict: bool
    ) -> IncompatibleKeys:
        """Nothing is written until all is checked and made."""
        if self._is_calibrated:
            raise FuselineError(
                "The program's codes were calibrated for its present weights.\n"
                "Compile the model again, or with calibrate=False to load others."
            )
        keys = self._check_names(given, strict=strict)
        with loaded.turns:
            new = self._new_values(given)
            weights = Weights(self._kept | new)
            for group in (x for x in self._groups if not x.isdisjoint(new)):
                _check_whole(group, new, weights.values)
            for test, assumed in self._assumptions.items():
                if not test.sources.isdisjoint(new) and weights.apply(test) != assumed.outcome:
                    names = _listed(sorted(x.name for x in test.sources))
                    raise FuselineError(
                        f"The compiler relied on {names} {assumed.subject}, and the new values "
                        "break that.\nCompile the model again with them."
                    )
            changed = (x for x in self._recipes.items() if not x[1].sources.isdisjoint(new))
            made = {n: weights.evaluate(recipe) for n, recipe in changed}
            kept = {x: _copied(new[x]) if x in new else y for x, y in self._kept.items()}
            write_blobs(loaded, made, [session, *(x for x in loaded.sessions if x is not session)])
            self._kept = kept
        return keys

    def _check_names(self, given: Mapping[str, Any], *, strict: bool) -> IncompatibleKeys:
        if not isinstance(given, Mapping):
            raise FuselineError(
                f"load_state_dict takes a model's state_dict(), not a {type(given).__name__}."
            )
        missing = [name for name in self._bindings if name not in given]
        known = {*self._bindings, *self._extras}
        unexpected = [name for name in given if name not in known]
        for name in self._extras.keys() & given.keys():
            if self._extras[name] != (fingerprint(given[name]) or b""):
                raise FuselineError(
                    f"'{name}' is no weight as the model uses it, and has changed.\n"
                    "Compile the model again with it."
                )
        if strict and (missing or unexpected):
            lines = [f"The weights lack {_listed(missing)}."] if missing else []
            if unexpected:
                hint = suggestion(unexpected[0], missing or self._bindings)
                lines.append(f"The model has no {_listed(unexpected)}.{hint}")
            raise FuselineError("\n".join([*lines, "With strict=False, the rest is loaded."]))
        return IncompatibleKeys(missing, unexpected)

    def _new_values(self, given: Mapping[str, Any]) -> dict[Source, Tensor]:
        """Of tied names the last one holds, as in PyTorch."""
        new: dict[Source, Tensor] = {}
        for name, binding in self._bindings.items():
            if name not in given:
                continue
            source, x = binding.source, _checked(name, given[name], binding.weight)
            if binding.view is None:
                new[source] = x
            elif (whole := new.get(source, self._kept.get(source))) is not None:
                new[source] = whole.clone(memory_format=torch.contiguous_format)
                new[source].as_strided(*binding.view).copy_(x)
            elif source.name not in given:
                raise FuselineError(f"'{name}' is a part of '{source.name}'. Give that too.")
        return new


def _literals(recipes: Iterable[Recipe]) -> list[Literal]:
    """Each object, even if it equals another."""
    found, pending = {}, list(recipes)
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            pending += x.operands if isinstance(x, Transform) else []
            pending += [x.transform] if isinstance(x, Derived) else []
    return [x for x in found.values() if isinstance(x, Literal)]


def _checked(name: str, value: Any, like: Weight) -> Tensor:
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
    x = value if is_text else tensor_of(value)
    if not isinstance(x, Tensor):
        raise FuselineError(
            f"'{name}' must be a tensor or an array of numbers, not a {type(x).__name__}."
        )
    if x.is_meta:
        raise FuselineError(f"'{name}' is on the meta device, so it has no data.")
    if x.shape != like.shape:
        raise FuselineError(
            f"'{name}': expected the shape {list(like.shape)}, got {list(x.shape)}.\n"
            "Compile again for a model of other sizes."
        )
    return x.detach().to_dense().to(like.dtype)


def _check_whole(
    group: set[Source], new: Mapping[Source, Tensor], known: Mapping[Source, Tensor]
) -> None:
    if absent := sorted(x.name for x in group if x not in known):
        first = min(x.name for x in group if x in new)
        raise FuselineError(
            f"'{first}' is stored as one with {_listed(absent)}, whose old values are not kept.\n"
            "Give those too."
        )
