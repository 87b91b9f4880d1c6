"""What a program is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    device: str
    dispatches: int
    fallback_ops: list[str]  # The operators that PyTorch runs, each named once.
    arena_bytes: int
    weight_bytes: int

    def __str__(self) -> str:
        rows = {
            "device": self.device,
            "dispatches": self.dispatches,
            "fallback ops": ", ".join(self.fallback_ops) or "none",
            "arena": _readable(self.arena_bytes),
            "weights": _readable(self.weight_bytes),
        }
        return "\n".join(f"{name:<14}{value}" for name, value in rows.items())


def _readable(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
