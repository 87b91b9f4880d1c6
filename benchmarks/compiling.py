"""The time and the memory of a compile, each in a process of its own, and then in a second one."""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import fuseline

from .architectures import architecture
from .llm.models import LARGEST, SMOLLM2, shaped
from .table import line, machine, markdown
from .timing import measure
from .workloads import bert

Figures = dict[str, float]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    return result, time.perf_counter() - start


def compiled(compile: Callable[[], Any]) -> tuple[Any, Figures]:
    from fuseline.compiler.frontend.export import Exporter

    exports, plain = [], Exporter.__init__
    Exporter.__init__ = lambda *given: exports.append(timed(partial(plain, *given))[1])
    program, seconds = timed(compile)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return program, {"compile, s": seconds, "its export, s": sum(exports), "peak memory, GB": peak}


def check(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    if not error <= allowed:
        raise ValueError(f"wrong result: relative error {error:.3g}, over {allowed:.3g}")


def qwen3(device: str) -> Figures:
    """`llm.compile` checks its logits itself."""
    model = shaped(LARGEST, device, torch.bfloat16)
    lm, figures = compiled(partial(fuseline.llm.compile, model, device=device))
    prompt, seconds = torch.randint(1000, 100_000, (1, 4095)), []
    for _ in range(5):
        lm.reset()
        seconds.append(timed(partial(lm.generate, prompt, 1))[1])
    return figures | {"first token of 4,095, ms": statistics.median(seconds) * 1e3}


def qwen3_in_int4(device: str, *, calibrate: bool) -> Figures:
    model = shaped(LARGEST, device, torch.bfloat16)
    options = {"device": device, "quantize": "int4", "calibrate": calibrate}
    return compiled(partial(fuseline.llm.compile, model, **options))[1]


def by_name(device: str) -> Figures:
    return compiled(partial(fuseline.llm.compile, SMOLLM2, device=device))[1]


def pi0(device: str) -> Figures:
    """Two cameras, 48 words and 10 steps."""
    with torch.device(device):
        model = architecture("PI0ForConditionalGeneration").bfloat16().eval()
        pictures = torch.full((1, 512), model.config.vlm_config.image_token_id)
        ids = torch.cat([pictures, torch.randint(3, 30_000, (1, 48))], 1)
        shapes = {"state": (1, 32), "pixel_values": (1, 2, 3, 224, 224), "noise": (1, 50, 32)}
        given = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        given |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        given["pixel_attention_mask"] = torch.ones(1, 2, dtype=torch.bool)
    program, figures = compiled(
        partial(fuseline.compile, model.sample_actions, (), given, device=device)
    )
    check(program(**given), model.sample_actions(**given), 0.05)
    times = measure({"call": partial(program, **given)}, torch.device(device).type)["call"]
    return figures | {"a call, ms": times["median_ms"], "dispatches": program.report.dispatches}


def lstm(steps: int, _device: str) -> Figures:
    model, x = nn.LSTM(64, 128, batch_first=True).eval(), torch.randn(1, steps, 64)
    program, figures = compiled(partial(fuseline.compile, model, (x,), device="cpu"))
    check(program(x)[0], model(x)[0], 1e-5)
    return figures


def bert_base(device: str) -> Figures:
    (model, x), (other, _) = bert(1), bert(1)
    model, other, x = model.to(device).eval(), other.to(device).eval(), x.to(device)
    dtype = None if device == "cpu" else torch.float16
    program, figures = compiled(partial(fuseline.compile, model, (x,), device=device, dtype=dtype))
    seconds = timed(partial(program.load_state_dict, other.state_dict()))[1]
    check(program(x).last_hidden_state, other(x).last_hidden_state, 0.01)
    return figures | {"load_state_dict, s": seconds}


CASES: dict[str, Callable[[str], Figures]] = {
    "qwen3-8b": qwen3,
    "qwen3-8b-int4": partial(qwen3_in_int4, calibrate=True),
    "qwen3-8b-int4-plain": partial(qwen3_in_int4, calibrate=False),
    "pi0": pi0,
    "bert": bert_base,
    "lstm-50": partial(lstm, 50),
    "lstm-500": partial(lstm, 500),
    "smollm2": by_name,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--device", default=fuseline.devices()[0])
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        torch.manual_seed(0)
        with torch.no_grad():
            print(json.dumps(CASES[options.cases[0]](options.device)))
        return

    found: dict[str, Figures] = {}
    for name in options.cases:
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            name,
            "--worker",
            "--device",
            options.device,
        ]
        with tempfile.TemporaryDirectory() as os.environ["FUSELINE_CACHE_DIR"]:
            for title in (name, f"{name}, again"):
                found[title] = json.loads(subprocess.check_output(command).splitlines()[-1])
                print(title, found[title], file=sys.stderr, flush=True)
    columns = list(dict.fromkeys(key for figures in found.values() for key in figures))
    rows = [
        [name, *(f"{x[key]:.2f}" if key in x else "" for key in columns)]
        for name, x in found.items()
    ]
    print(line(machine(options.device)), markdown([["", *columns], *rows]), sep="\n\n")


if __name__ == "__main__":
    main()
