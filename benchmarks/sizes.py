"""Times one program for BERT-base with dynamic shapes: a size that is new, and the same again."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.export import Dim

import fuseline

from .bench import Bench
from .table import line, machine, markdown
from .timing import sample

SIZES = [(1, 128), (1, 1), (1, 16), (1, 512), (2, 64), (3, 200), (4, 33), (32, 128), (32, 512)]
STATIC = (1, 16), (1, 128)  # which get a program of their own too


def milliseconds(call: Callable[[], Any], device: str) -> str:
    return f"{statistics.median(done for _, done in sample(call, device, 0.1)) * 1e3:.3f}"


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bench, shapes = Bench("bert", device), ({0: Dim("batch", max=32), 1: Dim("length", max=512)},)
    program = fuseline.compile(bench.model, bench.inputs, device=device, dynamic_shapes=shapes)
    rows = [["batch × length", "first call ms", "later calls ms", "static ms"]]
    for size in SIZES:
        bench.use(x := torch.randint(0, 30_000, size).to(device))
        start = time.perf_counter()
        result = program(x)
        program.synchronize()
        first = time.perf_counter() - start
        bench.check(result)
        static = size in STATIC and fuseline.compile(bench.model, (x,), device=device)
        later = (
            milliseconds(partial(each, x), device) if each else "" for each in (program, static)
        )
        rows.append(["{} × {}".format(*size), f"{first * 1e3:.2f}", *later])
    print(line(machine(device)), markdown(rows), sep="\n\n")


if __name__ == "__main__":
    main()
