"""The results as a Markdown table, and the machine that gave them."""

import os
import platform
import re
import statistics
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from .contenders import Figures

# Fuseline's own columns: heading, figure, scale, decimals.
DETAILS = [
    ("host µs", "host_us", 1, 1),
    ("p99 ms", "p99_ms", 1, 3),
    ("floor ms", "floor_ms", 1, 3),
    ("cold compile s", "compile_s", 1, 1),
    ("dispatches", "dispatches", 1, 0),
    ("arena MB", "arena_bytes", 1e-6, 1),
]


def machine(device: str) -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    facts = {"cpu": f"{model[1] if model else platform.machine()} ({cores} cores)"}
    if device == "cuda":
        facts["gpu"] = f"{torch.cuda.get_device_name()} (CUDA {torch.version.cuda})"
    facts["python"] = platform.python_version()
    for package in ("fuseline", "torch", "transformers"):
        try:
            facts[package] = version(package)
        except PackageNotFoundError:
            facts[package] = "not installed"
    return facts


def line(figures: Figures) -> str:
    shown = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items())
    return ", ".join(shown)


def cell(figures: Figures, name: str, scale: float = 1, decimals: int = 3) -> str:
    if name in figures:
        return f"{figures[name] * scale:.{decimals}f}"
    return "failed" if "failure" in figures else "-"


def speed_over_peers(row: dict[str, Figures]) -> float | None:
    times = {name: figures["median_ms"] for name, figures in row.items() if "median_ms" in figures}
    peers = [time for name, time in times.items() if name not in ("fuseline", "tuned")]
    return min(peers) / times["fuseline"] if peers and "fuseline" in times else None


def table(results: dict[str, dict[str, Figures]], device: str) -> str:
    contenders = list(dict.fromkeys(name for row in results.values() for name in row))
    details = DETAILS if device == "cuda" else DETAILS[1:]  # a call on the CPU is all host time
    tuned = ["tuned"] * ("tuned" in contenders)
    rows = [["workload", *(f"{name} ms" for name in contenders), *(d[0] for d in details)]]
    rows[0] += (f"{name} compile s" for name in tuned)
    for workload, figures in results.items():
        latencies = [cell(figures.get(name, {}), "median_ms") for name in contenders]
        rows.append([workload, *latencies, *(cell(figures["fuseline"], *d[1:]) for d in details)])
        rows[-1] += (cell(figures[name], "compile_s", 1, 1) for name in tuned)
    speeds = [speed for speed in map(speed_over_peers, results.values()) if speed]
    if len(speeds) < max(len(results), 2):
        return markdown(rows)
    summary = f"geometric mean {statistics.geometric_mean(speeds):.2f}, least {min(speeds):.2f}"
    return f"{markdown(rows)}\n\nSpeed over the best peer: {summary}"


def markdown(rows: list[list[str]]) -> str:
    """A table whose first row is its headings."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
