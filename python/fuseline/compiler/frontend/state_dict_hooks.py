"""What a model's hooks do to its `state_dict`. A program has no model, and cannot run them."""

import hashlib
import pickle
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from fuseline.compiler.ir.weight import digest


def hooked_state_dict(module: nn.Module) -> dict[str, Any] | None:
    """None if it is the plain one. A model that cannot be saved still compiles."""
    for part in module.modules():
        has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
        if has_extra or part._state_dict_hooks or part._load_state_dict_pre_hooks:
            with suppress(Exception):
                return module.state_dict(keep_vars=True)
            break
    return None


def untouched_by_loading(module: nn.Module, given: dict[str, Any]) -> list[str]:
    """The tensors that the hooks for loading at most rename. They are tried on stand-ins."""
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor) and not is_lazy(x)}
    with torch.inference_mode(False):
        probes = {x: torch.empty(y.shape, dtype=y.dtype, device="meta") for x, y in tensors.items()}
    state, versions = given | probes, getattr(given, "_metadata", {})
    try:
        for path, part in module.named_modules(remove_duplicate=False):
            for hook in part._load_state_dict_pre_hooks.values():
                hook(state, path and f"{path}.", dict(versions.get(path, {})), True, [], [], [])
    except Exception:
        return []
    left = set(map(id, state.values()))
    return [name for name, x in probes.items() if id(x) in left and not x._version]


def fingerprint(entry: Any) -> bytes | None:
    """None if it has none, and so never counts as unchanged."""
    with suppress(Exception):
        plain = tree_map_only(Tensor, lambda x: (x.shape, x.dtype, digest(x)), entry)
        return hashlib.sha256(pickle.dumps(plain)).digest()
    return None
