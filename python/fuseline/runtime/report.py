"""What a program is made of."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from fuseline.format.flat import FORWARD, Json
from fuseline.format.sizes import evaluate
from fuseline.format.steps import json_bodies
from fuseline.runtime.loading import Loaded

_BOOKKEEPING = ("aten._assert_scalar", "aten.sym_")


@dataclass(frozen=True)
class Report:
    device: str
    dispatches: int  # Of a call at the largest sizes.
    fallback_ops: list[str]  # The operators that PyTorch runs, each named once.
    arena_bytes: int
    weight_bytes: int
    state_bytes: int
    weight_formats: dict[str, int]  # How many products read weights that are packed in each.
    # What quantising has cost, measured against the original model in PyTorch.
    kl_divergence: float | None = None  # Of a language model's next token, in nats.
    relative_error: float | None = None  # Of any other's results.
    calibrated: int = 0  # Matrices.
    quantized: bool = False  # By the compiler. A checkpoint's own codes cost nothing more.

    @classmethod
    def of(cls, loaded: Loaded, methods: Sequence[Json]) -> Self:
        """The dispatches are those of `forward` if that is among them, and else the most of any."""
        steps = (step for method in methods for step in method["steps"])
        calls = {
            x["name"]: _dispatches(x["steps"], {y["name"]: y["max"] for y in x["symbols"]})
            for x in methods
        }
        call = calls.get(FORWARD, max(calls.values(), key=Counter.total))
        found = loaded.variant.get("quantization", {})
        return cls(
            loaded.device.name,
            call.total(),
            operator_names(step for step in steps if step["kind"] == "host"),
            loaded.native.arena_bytes,
            loaded.native.weight_bytes,
            sum(state["bytes"] for state in loaded.variant["states"]),
            {name: count for name, count in call.items() if name},
            found.get("kl_divergence"),
            found.get("relative_error"),
            found.get("calibrated", 0),
            bool(found),
        )

    def __str__(self) -> str:
        rows = {
            "device": self.device,
            "dispatches": self.dispatches,
            "fallback ops": ", ".join(self.fallback_ops) or "none",
            "arena": _readable(self.arena_bytes),
            "weights": _readable(self.weight_bytes),
        }
        if self.weight_formats:
            rows["products"] = ", ".join(f"{n} {name}" for name, n in self.weight_formats.items())
        how = f"{self.calibrated} matrices calibrated" if self.calibrated else "rounded plainly"
        if self.quantized:
            rows["quantisation"] = f"{how}; its cost is not measured"
        if self.kl_divergence is not None:
            rows["quantisation"] = f"{how}; KL divergence {self.kl_divergence:.2g}"
        if self.relative_error is not None:
            rows["quantisation"] = f"{how}; relative error {self.relative_error:.2%}"
        if self.state_bytes:
            rows["state"] = _readable(self.state_bytes)
        return "\n".join(f"{name:<14}{value}" for name, value in rows.items())


def _dispatches(steps: list[Json], sizes: Mapping[str, int]) -> Counter[str]:
    """By the format of their weights, if they have one.

    The longer branch counts, and one turn of a loop whose length depends on the data.
    """
    found = Counter[str]()
    for step in (x for x in steps if evaluate(x.get("guard", 1), sizes) > 0):
        inner = [_dispatches(body, sizes) for body in json_bodies(step)]
        if step["kind"] == "if":
            inner = [max(inner, key=Counter.total)]
        turns = evaluate(step.get("count", 1), sizes)
        for part in inner or [Counter([step.get("notes", {}).get("weights", "")])]:
            found += {name: count * turns for name, count in part.items()}
    return found


def operator_names(calls: Iterable[Json]) -> list[str]:
    """Each once, as the model calls it. Bookkeeping on sizes counts only if there is no more."""

    def name(call: Json) -> str:
        match call:
            case {"args": [{"function": str(wrapped)}, *_]}:
                return wrapped
            case {"operator": "fuseline.plugin.default", "args": [_, kernel, _, backend]}:
                return str(backend or kernel)
        return str(call["operator"])

    names = list(dict.fromkeys(map(name, calls)))
    return [x for x in names if not x.isidentifier() and not x.startswith(_BOOKKEEPING)] or names


def _readable(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
