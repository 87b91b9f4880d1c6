"""Latency is the median of one call plus a device sync, on the host's clock."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 5
ROUND_SECONDS = {"cuda": 0.05, "cpu": 0.5}
# OpenMP's threads spin after a call, and would take cores from the next contender.
SETTLE_SECONDS = {"cuda": 0.0, "cpu": 0.2}


def sample(call: Callable[[], Any], device: str, seconds: float) -> list[tuple[float, float]]:
    """For each call on an idle device: the seconds until it returned, and until it was done."""
    samples: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        returned = time.perf_counter()
        if device == "cuda":
            torch.cuda.synchronize()
        samples.append((returned - start, time.perf_counter() - start))
    return samples


def measure(calls: dict[str, Callable[[], Any]], device: str) -> dict[str, dict[str, float]]:
    """The contenders take turns, so that a drift in the machine's speed meets them all."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(SETTLE_SECONDS[device])
            sample(call, device, ROUND_SECONDS[device] / 5)  # warms caches and clocks
            samples[name] += sample(call, device, ROUND_SECONDS[device])
    return {
        name: {
            "median_ms": statistics.median(done for _, done in pairs) * 1e3,
            "p99_ms": statistics.quantiles((done for _, done in pairs), n=100, method="inclusive")[
                -1
            ]
            * 1e3,
            "host_us": statistics.median(returned for returned, _ in pairs) * 1e6,
            "samples": len(pairs),
        }
        for name, pairs in samples.items()
    }
