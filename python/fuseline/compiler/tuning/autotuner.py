"""One kernel's candidates, as the methods of a program that times and checks them."""

import math
import sys
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import torch

from fuseline.compiler.accuracy import Mismatch, relative_error
from fuseline.compiler.extensions import Candidate
from fuseline.compiler.ir.text import is_debugging
from fuseline.compiler.tuning.benchmark import Benchmark
from fuseline.compiler.tuning.subgraph import Subgraph
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.native import _native
from fuseline.native.device import Device
from fuseline.runtime.fallback.host_steps import HostSteps

_ROUNDS = 7
_SLACK = 1.15  # after two rounds, a candidate this far behind the best drops out
_MARGIN = 0.97  # a challenger must take less than this of the default's time, or it is only noise
_WORST = 16  # times the allowed error, for one element, relative to the largest


class Autotuner:
    def __init__(
        self, subgraph: Subgraph, candidates: Sequence[Candidate], device: Device, pool: Executor
    ) -> None:
        """The default comes first. The kernels are built in `pool`."""
        self._subgraph, self._device = subgraph, device
        self._benchmark = Benchmark(subgraph, candidates, device)
        self.candidates = self._benchmark.candidates
        self.built = pool.submit(self._benchmark.compiled.build_kernels)

    def winner(self) -> Candidate:
        """What the model runs without plugins needs no check. Ours get one if they would win."""
        if not self._subgraph.sizes():
            raise FuselineError("the model does not allow its largest sizes.")
        (trusted, *_) = (x for x in self.candidates if x.is_trusted)
        entered = [x for x in self.candidates if x.is_trusted or self._is_right(x)]
        seconds = self.seconds(entered)
        if is_debugging():
            self._describe(seconds)
        if entered[0] in seconds:
            seconds[entered[0]] *= _MARGIN
        ranked = sorted(seconds, key=seconds.__getitem__)
        return next((x for x in ranked if x.config is None or self._is_right(x)), trusted)

    def seconds(self, entered: Sequence[Candidate]) -> dict[Candidate, float]:
        """For one run, as the geometric mean over the sizes. The candidates take turns."""
        sizes = self._subgraph.sizes()
        least = {x: [math.inf] * len(sizes) for x in entered if self._runs(x, sizes)}
        running = list(least)
        for turn in range(_ROUNDS if running else 0):
            for candidate in running:
                times = (self._time(candidate.name, x) for x in sizes)
                least[candidate] = list(map(min, least[candidate], times))
            means = {x: math.prod(each) ** (1 / len(sizes)) for x, each in least.items()}
            if turn > 0:
                running = [x for x in running if means[x] <= _SLACK * min(means.values())]
        return {x: means[x] / self._benchmark.repeats for x in least}

    def check(self, candidate: Candidate) -> None:
        """Raises `Mismatch` unless its result is the reference's, within their two roundings."""
        for sizes, expected in self._expected.items():
            self._call("fill", sizes)
            self._call(candidate.name, sizes)
            actual, eps = self._result(sizes), 0.0
            if expected.is_floating_point():
                eps = torch.finfo(expected.dtype).eps
            exact = expected.to(torch.promote_types(expected.dtype, torch.float32))
            relative_error(actual, expected, exact, eps)
            worst = (actual - exact).nan_to_num(0, 0, 0).abs().max() if exact.numel() else 0
            if worst and worst > _WORST * max(eps, 1e-5) * exact.nan_to_num(0, 0, 0).abs().max():
                raise Mismatch(f"has a value that is off by {worst:.2g}")

    def _is_right(self, candidate: Candidate) -> bool:
        try:
            self.check(candidate)
        except Mismatch as mismatch:
            self._excuse(candidate, f"its result {mismatch}.")
            return False
        return True

    def _runs(self, candidate: Candidate, sizes: Sequence[tuple[int, ...]]) -> bool:
        """A first call also records its graph."""
        try:
            for each in sizes:
                self._call(candidate.name, each)
        except FuselineError as error:
            self._excuse(candidate, str(error))
            vars(self).pop("_session", None)  # it may have lost its state
            return False
        return True

    def _excuse(self, candidate: Candidate, why: str) -> None:
        message = f"'{candidate.name}' cannot win for {self._subgraph.kernel.origin}: {why}"
        warnings.warn(message, FuselineWarning, stacklevel=1)

    def _describe(self, seconds: dict[Candidate, float]) -> None:
        kernel = self._subgraph.kernel
        print(f"== tuning {kernel.origin}: {kernel} of {list(kernel.inputs)}", file=sys.stderr)
        for candidate, each in sorted(seconds.items(), key=lambda item: item[1]):
            print(f"{1e6 * each:10.2f} µs  {candidate.name}", file=sys.stderr)

    @cached_property
    def _session(self) -> tuple[_native.Session, dict[str, _native.Runner]]:
        loaded = self.built.result().load(self._device)
        session, runners = loaded.new_session(), {}
        for method in loaded.variant["methods"]:
            hosted = any(step["kind"] == "host" for step in method["steps"])
            host = HostSteps(method, self._device.torch_name) if hosted else None
            runners[method["name"]] = _native.Runner(session, method["name"], host)
        runners["fill"].call_with((), self._subgraph.sizes()[0])
        return session, runners

    @cached_property
    def _expected(self) -> dict[tuple[int, ...], torch.Tensor]:
        found = {}
        for sizes in self._subgraph.sizes():
            self._call("fill", sizes)
            self._call("expect", sizes)
            found[sizes] = self._result(sizes)
        return found

    def _call(self, method: str, sizes: tuple[int, ...]) -> Any:
        session, runners = self._session
        results = runners[method].call_with((), sizes)
        session.synchronize()
        return results

    def _result(self, sizes: tuple[int, ...]) -> torch.Tensor:
        result: torch.Tensor = self._call("read", sizes)[0]
        return result

    def _time(self, method: str, sizes: tuple[int, ...]) -> float:
        start = time.perf_counter()
        self._call(method, sizes)
        return time.perf_counter() - start
