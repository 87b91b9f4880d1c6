"""`fuseline selftest`: holds devices against PyTorch on the CPU, and reports as Markdown."""

import copy
import importlib.util
import platform
import re
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import fuseline
from fuseline.cli import samples
from fuseline.compiler.accuracy import Mismatch, relative_error
from fuseline.compiler.backends.cpu.rounding import rounding_inputs
from fuseline.compiler.ops.quantizer import round_trip
from fuseline.compiler.ops.weight_formats import FORMATS
from fuseline.errors import FuselineError
from fuseline.native.device import metal_build, resolve_device

CHECKS = (*samples.SAMPLES, "generation")
DTYPES = ("float32", "float16", "bfloat16")

_NEW_TOKENS = 6
_WIDTH = 11  # of a column


def _cast(args: Iterable[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(x.to(dtype) if x.is_floating_point() else x for x in args)


def _check_sample(sample: samples.Sample, device: str, dtype: torch.dtype) -> str:
    eager, calls = sample.model.to(dtype), [_cast(args, dtype) for args in sample.calls]
    program = fuseline.compile(
        eager,
        calls[0],
        device=device,
        dynamic_shapes=sample.dynamic_shapes,
        fallback="error",
        quantize=f"int{sample.bits}" if sample.bits else None,
        calibrate=False,
    )
    eager = copy.deepcopy(eager)
    for part in eager.modules():
        if sample.bits and isinstance(part, nn.Linear):
            part.weight.copy_(round_trip(part.weight.detach(), FORMATS[f"int{sample.bits}"]))
    exact = copy.deepcopy(eager).double()
    if sample.bits and resolve_device(device).target == "cpu":
        for model in (eager, exact):
            rounding_inputs(model, FORMATS[f"int{sample.bits}"])

    errors = []
    for call, args in enumerate(calls):
        results = program(*args), eager(*args), exact(*_cast(args, torch.float64))
        for output, leaves in enumerate(zip(*map(tree_leaves, results), strict=True)):
            try:
                errors.append(relative_error(*leaves))
            except Mismatch as mismatch:
                raise Mismatch(f"output {output} of call {call} {mismatch}") from None
    return f"ok {max(errors):.0e}"


def _check_generation(device: str, dtype: torch.dtype) -> str:
    """Each token must be the likeliest after those before it, to within eager's own error."""
    if importlib.util.find_spec("transformers") is None:
        return "skipped"
    model, prompt = samples.language_model().to(dtype), torch.randint(300, (1, 19))
    lm = fuseline.llm.compile(model, max_length=64, device=device)
    ids: Any = lm.generate(prompt, max_new_tokens=_NEW_TOKENS)
    if ids.shape[1] != prompt.shape[1] + _NEW_TOKENS:
        raise Mismatch(f"gave {ids.shape[1] - prompt.shape[1]} tokens, not {_NEW_TOKENS}")
    tokens = ids[0, -_NEW_TOKENS:]
    eager = model(ids[:, :-1]).logits[0, -_NEW_TOKENS:]
    exact = model.double()(ids[:, :-1]).logits[0, -_NEW_TOKENS:]
    shortfall = exact.amax(1) - exact[range(_NEW_TOKENS), tokens]
    if shortfall.max() > 2 * (eager - exact).abs().max():
        raise Mismatch(f"chose {tokens.tolist()}, where PyTorch has {exact.argmax(1).tolist()}")
    return "ok"


def _check(name: str, device: str, dtype: torch.dtype) -> str:
    with torch.no_grad():
        torch.manual_seed(0)
        if name == "generation":
            return _check_generation(device, dtype)
        return _check_sample(samples.SAMPLES[name](), device, dtype)


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def _processor() -> str:
    """On Apple silicon this names the GPU too."""
    if platform.system() == "Darwin":
        command = "/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"))
    return found[1] if found else platform.machine()


def _heading(name: str) -> str:
    device = resolve_device(name)
    facts = [device.arch]
    if device.target == "cuda" and torch.cuda.is_available():
        facts.append(torch.cuda.get_device_name(device.name))
    if device.target == "metal" and metal_build() == "emulated":
        facts.append("emulated")
    return f"{device.name} ({', '.join(facts)})"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cell.ljust(_WIDTH) for cell in cells)} |"


class Selftest:
    """Yields its report a line at a time, so that a crash leaves the rows before it."""

    def __init__(self, checks: Sequence[str], dtypes: Sequence[str]) -> None:
        if unknown := [x for x in checks if x not in CHECKS] + [
            x for x in dtypes if x not in DTYPES
        ]:
            raise FuselineError(
                f"There is no {unknown[0]!r}. The checks are {', '.join(CHECKS)}."
                f" The types are {', '.join(DTYPES)}."
            )
        self.checks, self.dtypes = checks or CHECKS, dtypes or DTYPES
        self.failures: list[str] = []
        self.passed = self.skipped = 0

    def report(self, devices: Sequence[str]) -> Iterator[str]:
        mac = platform.mac_ver()[0]
        system = f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}"
        packages = map(_version, ("fuseline", "torch", "numpy", "transformers"))
        yield f"- {', '.join(packages)}, Python {platform.python_version()}"
        yield f"- {system} on {platform.machine()}, {_processor()}"
        yield f"- Devices: {', '.join(fuseline.devices())}. Metal build: {metal_build() or 'none'}."
        for device in devices or fuseline.devices():
            yield from self._table(device)
        yield ""
        yield from (f"- {failure}" for failure in self.failures)
        yield from [""] * bool(self.failures)
        skipped = f", {self.skipped} skipped for want of transformers" * bool(self.skipped)
        yield f"{self.passed} passed, {len(self.failures)} failed{skipped}."
        yield "A number is the largest relative RMS error against PyTorch in float64."

    def _table(self, device: str) -> Iterator[str]:
        try:
            yield f"\n{_heading(device)}\n"
        except FuselineError as error:
            self.failures.append(f"{device}: {error}")
            return
        yield _row("check", *self.dtypes)
        yield _row(*["-" * _WIDTH] * (1 + len(self.dtypes)))
        for name in self.checks:
            yield _row(name, *(self._cell(name, device, dtype) for dtype in self.dtypes))

    def _cell(self, name: str, device: str, dtype: str) -> str:
        try:
            outcome = _check(name, device, getattr(torch, dtype))
        except Exception as error:  # Whatever went wrong belongs in the report.
            self.failures.append(f"{device}, {name}, {dtype}: {type(error).__name__}: {error}")
            return "FAILED"
        self.skipped += outcome == "skipped"
        self.passed += outcome != "skipped"
        return outcome
