"""Tells, in microseconds, whether a module is still what its programs were compiled from."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry

from fuseline.dropin.weights import is_tracked, tensors_of

_VERSION, _NEEDS_GRADIENT = attrgetter("_version"), attrgetter("requires_grad")
_GLOBAL_HOOKS = registry._global_forward_hooks, registry._global_forward_pre_hooks
_LIBRARIES = "torch", "transformers", "fuseline"  # whose hooks are a part of the model


def configs_of(module: nn.Module) -> list[Any]:
    found = (vars(part).get("config") for part in module.modules())
    return [*{id(x): x for x in found if hasattr(x, "__dict__")}.values()]


def _foreign_hook(module: nn.Module) -> str | None:
    """Where the user has one. Those of the module itself run around its `forward` as always."""
    if any(_GLOBAL_HOOKS):
        return "every module"
    for path, part in module.named_modules():
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            if path and str(getattr(hook, "__module__", "")).partition(".")[0] not in _LIBRARIES:
                return f"'{path}'"
    return None


class Watch:
    """Over the weights, the attributes, submodules and hooks of every part, and the config."""

    def __init__(self, module: nn.Module) -> None:
        self.hooked = _foreign_hook(module)
        self.training = next((path for path, x in module.named_modules() if x.training), None)
        self._dicts: list[Any] = [*_GLOBAL_HOOKS, *map(vars, configs_of(module))]
        for part in module.modules():
            self._dicts += [vars(part), part._modules, part._parameters, part._buffers]
            if part is not module:
                self._dicts += [part._forward_hooks, part._forward_pre_hooks]
        self._copies = [dict(x) for x in self._dicts]
        self._tensors = [x for x in tensors_of(module) if not x.is_inference()]
        self._untracked = [x for x in self._tensors if not (is_tracked(x) or x.is_sparse)]
        self._stamps = self._stamped()

    def _stamped(self) -> list[int]:
        return [*map(_VERSION, self._tensors), *map(Tensor.data_ptr, self._untracked)]

    def holds(self) -> bool:
        try:
            return self._dicts == self._copies and self._stamped() == self._stamps
        except (RuntimeError, ValueError):  # an array was replaced, and `==` compared elements
            return False

    def needs_gradients(self) -> bool:
        return any(map(_NEEDS_GRADIENT, self._tensors))
