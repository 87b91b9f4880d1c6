"""Times generation, with logits checked first.

On CUDA the models have random bfloat16 weights, and Qwen2.5-1.5B's shape unless a row names
another; on the CPU it is SmolLM2-135M-Instruct. Each contender compiles in a process of its own,
many at once, and then the rows are timed one at a time. The cold-compile row makes the others wait,
so it must be named.
"""

import argparse
import json
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from functools import partial
from pathlib import Path

import torch

from ..contenders import Figures
from ..table import line, machine, markdown
from ..worker import Worker
from .models import LARGEST, ON_HOST, OTHER_SIZES
from .rows import CONTENDERS, ROWS, Row


class Run:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.device, self.json, self.scratch = options.device, options.json, scratch
        self.rows = {name: ROWS[self.device][name] for name in options.rows}
        self.workers: dict[str, Worker] = {}
        self.results: dict[str, dict[str, Figures]] = {"contenders": {}, "rows": {}}
        self.machine = machine(self.device)

    def record(self, section: str, name: str, figures: Callable[[], Figures]) -> None:
        """Publish at once, so that a run which is cut short still leaves its figures."""
        try:
            found = figures()
        except RuntimeError as error:  # A worker's exception, or the end of its process.
            traceback.print_exception(error)
            found = {"failure": str(error).partition("\n")[0]}
        self.results[section][name] = found
        print(f"{name}{' (set-up)' * (section == 'contenders')}: {line(found)}", flush=True)
        if self.json:
            self.json.write_text(json.dumps({"machine": self.machine, **self.results}, indent=2))

    def start(self, contenders: set[str]) -> None:
        """Compile and check these at the same time, each with an empty cache of kernels."""
        starting: dict[Future[None], str] = {}
        for name in contenders - self.workers.keys():
            self.workers[name] = Worker(CONTENDERS[self.device][name], self.scratch / name)
            starting[self.workers[name].ready] = name
        for ready in as_completed(starting):
            name = starting[ready]
            self.record("contenders", name, self.workers[name].ask("describe").result)

    def measure(self, row: Row) -> Figures:
        worker = self.workers[row.contender]
        if failure := self.results["contenders"][row.contender].get("failure"):
            return {"failure": failure}
        if row.method != "save":
            return worker.ask(row.method, *row.args).result()
        arguments = self.scratch / "model.fuse", *row.args
        expected = worker.ask("save", *arguments).result()
        return self.workers["loader"].ask("load", *arguments, *expected).result()

    def run(self) -> None:
        if "cold-compile" in self.rows:
            self.start({self.rows["cold-compile"].contender})
        left = dict(self.rows)
        large = [  # The device has no room for all.
            {name: left.pop(name) for name, x in self.rows.items() if x.contender.startswith(turn)}
            for turn in (LARGEST, tuple(OTHER_SIZES.keys() - {ON_HOST}), ON_HOST)
        ]
        for rows in (left, *large):
            self.run_together(rows)

    def run_together(self, rows: dict[str, Row]) -> None:
        loader = {"loader"} if "load" in rows else set()
        self.start({row.contender for row in rows.values()} | loader)
        for name, row in rows.items():
            self.record("rows", name, partial(self.measure, row))
        while self.workers:
            self.workers.popitem()[1].stop()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm", description=__doc__)
    listed = "; ".join(f"on {device}: {', '.join(rows)}" for device, rows in ROWS.items())
    parser.add_argument("rows", nargs="*", help=f"'all', or {listed}")
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=list(ROWS), default=best)
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    options = parser.parse_args()
    rows = list(ROWS[options.device])
    if options.rows == ["all"]:
        options.rows = rows
    options.rows = options.rows or [name for name in rows if name != "cold-compile"]
    if unknown := [name for name in options.rows if name not in rows]:
        parser.error(f"no row named {unknown[0]}; choose from {', '.join(rows)}")
    if options.device == "cuda" and best != "cuda":
        parser.error("torch sees no CUDA device; use --device cpu")
    return options


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(parse_options(), Path(scratch))
        run.run()
    measured = run.results["rows"]
    rows = [[name, row.about, line(measured[name])] for name, row in run.rows.items()]
    print(f"\n{line(run.machine)}\n\n{markdown([['row', 'what', 'measured'], *rows])}")
    return any("failure" in figures for figures in measured.values())


if __name__ == "__main__":
    sys.exit(main())
