"""What `set_state` is given, as the runtime takes it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fuseline.errors import FuselineError, suggestion
from fuseline.runtime.dlpack import imported


def state_values(state: Mapping[str, Any], names: Sequence[str]) -> tuple[Any, ...]:
    """An array or a tensor on the host for each name. The runtime checks their types and shapes."""
    if not isinstance(state, Mapping):
        raise FuselineError(
            f"set_state takes a mapping like that of get_state, not a {type(state).__name__}."
        )
    for name in state:
        if name not in names:
            hint = suggestion(str(name), names) if names else " It keeps none."
            raise FuselineError(f"The program has no state {name!r}.{hint}")
    if missing := [name for name in names if name not in state]:
        raise FuselineError(
            f"set_state needs the whole state, and lacks {', '.join(map(repr, missing))}.\n"
            "To change a part, pass program.get_state() | changes."
        )
    return tuple(_on_host(imported(state[name], name), name) for name in names)


def _on_host(value: Any, name: str) -> Any:
    if isinstance(value, np.generic):  # what arithmetic on an array with no axes gives
        return np.asarray(value)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        raise FuselineError(f"state '{name}' is on the meta device, so it has no data.")
    return value.detach().cpu().resolve_neg()
