"""The winners of earlier tuning, on disk beside the built kernels."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version

from fuseline.compiler.extensions import Candidate
from fuseline.compiler.tuning.subgraph import Subgraph
from fuseline.native import _native
from fuseline.native.device import Device


def key_of(subgraph: Subgraph, candidates: Sequence[Candidate], device: Device) -> str:
    """It has the source of each plugin's candidate, so an edit tunes again."""
    parts: list[object] = [version("fuseline"), device.arch, device.units, subgraph.text()]
    parts += (candidate.fingerprint(subgraph.kernel) for candidate in candidates)
    return f"tuning {hashlib.sha256(repr(parts).encode()).hexdigest()}"


def recall(key: str, candidates: Sequence[Candidate]) -> Candidate | None:
    name = _native.find_in_cache(key)
    return next((x for x in candidates if x.name.encode() == name), None)


def remember(key: str, winner: Candidate) -> None:
    _native.store_in_cache(key, winner.name.encode())
