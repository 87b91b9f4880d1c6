"""Times Fuseline beside eager PyTorch and torch.compile, with outputs checked first.

Each workload has a process. For the usual ones, Fuseline compiles in one at a time, from an empty
cache. All else compiles side by side, taking turns on the GPU to tune. Once the host is quiet,
every contender is timed, one workload at a time.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from concurrent.futures import Future, as_completed, wait
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .bench import DTYPES, Bench
from .contenders import CONTENDERS, Figures
from .table import line, machine, table
from .turns import LOCK
from .variety import VARIETY
from .worker import Worker
from .workloads import DEFAULT, WORKLOADS

AUTOTUNED = "resnet50", "bert", "vit"  # max-autotune takes minutes a model


def peers_of(workload: str, options: argparse.Namespace) -> list[str]:
    usual = ["torch.compile"]
    if options.device == "cuda":
        usual = [*(["bare graph"] if workload in AUTOTUNED else []), "default graph", "eager graph"]
    chosen = options.peer or ([] if options.no_torch_compile else usual)
    return [*chosen, *(["ONNX Runtime"] if options.onnx else [])]


class Run:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.device, self.json, self.scratch = options.device, options.json, scratch
        self.own = ["fuseline", *["tuned"] * options.tune, "eager"]
        self.results: dict[str, dict[str, Figures]] = {
            workload: {name: {} for name in (*self.own, *peers_of(workload, options))}
            for workload in options.workloads
        }
        os.environ[LOCK] = str(scratch / "lock")
        self.workers = {workload: self.start(workload) for workload in self.results}
        self.machine = machine(self.device) | {
            "dtype": str(DTYPES[self.device]).removeprefix("torch.")
        }

    def start(self, workload: str) -> Worker:
        return Worker(partial(Bench, workload, self.device), self.scratch / workload)

    def record(self, workload: str, contender: str, figures: Figures) -> None:
        """Publish at once, so that a run which is cut short still leaves its figures."""
        self.results[workload].setdefault(contender, {}).update(figures)
        print(f"{workload}, {contender}: {line(figures)}", flush=True)
        if self.json:
            document = {"machine": self.machine, "workloads": self.results}
            self.json.write_text(json.dumps(document, indent=2))

    def outcome(self, workload: str, contender: str, future: Future[Any]) -> Any:
        """The worker's answer, or None once its failure is recorded."""
        if error := future.exception():
            traceback.print_exception(error)
            self.record(workload, contender, {"failure": str(error).partition("\n")[0]})
            return None
        return future.result()

    def added(self, workload: str, contender: str, future: Future[Any]) -> bool:
        if figures := self.outcome(workload, contender, future):
            self.record(workload, contender, figures)
        return bool(figures)

    def time(self, workload: str) -> None:
        timings = self.outcome(workload, "timing", self.workers[workload].ask("time"))
        for contender, figures in (timings or {}).items():
            self.record(workload, contender, figures)

    def compile_alone(self) -> None:
        wait(worker.ready for worker in self.workers.values())
        for workload, worker in self.workers.items():
            if workload in VARIETY:
                continue
            works = self.added(workload, "fuseline", worker.ask("add", "fuseline"))
            works = works and self.added(workload, "fuseline", worker.ask("floor"))
            if works and "tuned" in self.own:
                works = self.added(workload, "tuned", worker.ask("add", "tuned"))
            if not works:
                worker.stop()  # the failure may have left its CUDA context unusable
                self.workers[workload] = self.start(workload)
            self.added(workload, "eager", self.workers[workload].ask("add", "eager"))
            self.time(workload)

    def compile_together(self) -> None:
        compiling = {
            self.workers[workload].ask("add", contender): (workload, contender)
            for workload, row in self.results.items()
            for contender, figures in row.items()
            if not figures
        }
        for future in as_completed(compiling):
            if figures := self.outcome(*compiling[future], future):
                del figures["compile_s"]  # of a busy host
                self.record(*compiling[future], figures)
        for workload in dict.fromkeys(workload for workload, _ in compiling.values()):
            self.time(workload)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"'usual', 'variety', or {', '.join(WORKLOADS)}"
    )
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=best)
    parser.add_argument("--no-torch-compile", action="store_true", help="saves minutes a model")
    parser.add_argument("--peer", action="append", choices=CONTENDERS, help="in place of the usual")
    parser.add_argument("--tune", action="store_true", help="time Fuseline with tune=True too")
    parser.add_argument("--onnx", action="store_true", help="needs onnxruntime and onnxscript")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    options = parser.parse_args()
    usual = [name for name in DEFAULT if options.device == "cuda" or not name.endswith("-b32")]
    sets = {"usual": usual, "variety": [*VARIETY]}
    options.workloads = [
        x for name in options.workloads or ["usual"] for x in sets.get(name, [name])
    ]
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload named {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    if options.device == "cuda" and best != "cuda":
        parser.error("torch sees no CUDA device; use --device cpu")
    if options.onnx and options.device != "cpu":
        parser.error("--onnx is for --device cpu")
    return options


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(parse_options(), Path(scratch))
        run.compile_alone()
        run.compile_together()
        for worker in run.workers.values():
            worker.stop()
    print(f"\n{line(run.machine)}\n")
    print(table(run.results, run.device))
    return any("failure" in figures for row in run.results.values() for figures in row.values())


if __name__ == "__main__":
    sys.exit(main())
