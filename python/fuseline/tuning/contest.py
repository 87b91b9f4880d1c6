"""One kernel's candidates, as the methods of a program that times and checks them."""

import math
import os
import sys
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import Any

import torch

from fuseline import _native
from fuseline.errors import FuselineError, FuselineWarning
from fuseline.plugins.choice import Candidate
from fuseline.runtime import Device
from fuseline.runtime.host import HostSteps
from fuseline.runtime.loading import place_flat, variant_of
from fuseline.tools.accuracy import Mismatch, relative_error
from fuseline.tuning.excerpt import Excerpt
from fuseline.tuning.heat import Heat

_ROUNDS = 7
_SLACK = 1.15  # after two rounds, a candidate this far behind the best drops out
_MARGIN = 0.97  # a challenger must take less than this of the default's time, or it is only noise
_WORST = 16  # times the allowed error, for one element, relative to the largest


class Contest:
    def __init__(
        self, excerpt: Excerpt, candidates: Sequence[Candidate], device: Device, pool: Executor
    ) -> None:
        """The default comes first. The kernels are built in `pool`."""
        self._excerpt, self._device = excerpt, device
        self._heat = Heat(excerpt, candidates, device)
        self.candidates = self._heat.candidates
        self.built = pool.submit(self._heat.build)

    def winner(self) -> Candidate:
        """What the model runs without plugins needs no check. Ours get one if they would win."""
        if not self._excerpt.sizes():
            raise FuselineError("the model does not allow its largest sizes.")
        (trusted, *_) = (x for x in self.candidates if x.backend is None)
        entered = [x for x in self.candidates if x.backend is None or self._is_right(x)]
        seconds = self.seconds(entered)
        if os.environ.get("FUSELINE_DEBUG", "0") != "0":
            self._describe(seconds)
        if entered[0] in seconds:
            seconds[entered[0]] *= _MARGIN
        ranked = sorted(seconds, key=seconds.__getitem__)
        return next((x for x in ranked if x.way is None or self._is_right(x)), trusted)

    def seconds(self, entered: Sequence[Candidate]) -> dict[Candidate, float]:
        """For one run, as the geometric mean over the sizes. The candidates take turns."""
        sizes = self._excerpt.sizes()
        least = {x: [math.inf] * len(sizes) for x in entered if self._runs(x, sizes)}
        running = list(least)
        for turn in range(_ROUNDS if running else 0):
            for candidate in running:
                times = (self._time(candidate.name, x) for x in sizes)
                least[candidate] = list(map(min, least[candidate], times))
            means = {x: math.prod(each) ** (1 / len(sizes)) for x, each in least.items()}
            if turn > 0:
                running = [x for x in running if means[x] <= _SLACK * min(means.values())]
        return {x: means[x] / self._heat.repeats for x in least}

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
            vars(self).pop("_runners", None)  # their session may have lost its state
            return False
        return True

    def _excuse(self, candidate: Candidate, why: str) -> None:
        message = f"'{candidate.name}' cannot win for {self._excerpt.kernel.origin}: {why}"
        warnings.warn(message, FuselineWarning, stacklevel=1)

    def _describe(self, seconds: dict[Candidate, float]) -> None:
        kernel = self._excerpt.kernel
        print(f"== tuning {kernel.origin}: {kernel} of {list(kernel.inputs)}", file=sys.stderr)
        for candidate, each in sorted(seconds.items(), key=lambda item: item[1]):
            print(f"{1e6 * each:10.2f} µs  {candidate.name}", file=sys.stderr)

    @cached_property
    def _runners(self) -> dict[str, _native.Runner]:
        flat = self._heat.with_cold_weights(self.built.result())
        native, device = place_flat(flat, self._device.name)
        session, runners = _native.Session(native), {}
        for method in variant_of(native)["methods"]:
            hosted = any(step["kind"] == "host" for step in method["steps"])
            host = HostSteps(method, device.torch_name) if hosted else None
            runners[method["name"]] = _native.Runner(session, method["name"], host)
        runners["fill"].call((_window(self._excerpt.sizes()[0]),))
        return runners

    @cached_property
    def _expected(self) -> dict[tuple[int, ...], torch.Tensor]:
        found = {}
        for sizes in self._excerpt.sizes():
            self._call("fill", sizes)
            self._call("expect", sizes)
            found[sizes] = self._result(sizes)
        return found

    def _call(self, method: str, sizes: tuple[int, ...]) -> Any:
        """It blocks, since its input is on the host."""
        return self._runners[method].call((_window(sizes),))

    def _result(self, sizes: tuple[int, ...]) -> torch.Tensor:
        result: torch.Tensor = self._call("read", sizes)[0]
        return result

    def _time(self, method: str, sizes: tuple[int, ...]) -> float:
        call = partial(self._runners[method].call, (_window(sizes),))
        start = time.perf_counter()
        call()
        return time.perf_counter() - start


def _window(sizes: tuple[int, ...]) -> torch.Tensor:
    return torch.empty((*sizes, 0), dtype=torch.uint8)
