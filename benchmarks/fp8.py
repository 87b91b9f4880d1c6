"""An encoder in FP8 beside float16, on the GPU: its time, and its error against float32."""

import argparse
import copy
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fuseline

from .bench import cast
from .table import line, machine, markdown
from .timing import measure
from .workloads import WORKLOADS


def rounding_rows(model: nn.Module) -> ExitStack:
    """Its linear layers round their rows as a product in FP8 does, until the result is closed."""
    from fuseline.compiler.ops.quantizer import rows_in_fp8

    hooks = ExitStack()
    for layer in (x for x in model.modules() if isinstance(x, nn.Linear)):
        hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: rows_in_fp8(x[0])))
    return hooks


@torch.no_grad()
def main() -> None:
    from fuseline.compiler.ops.quantizer import round_trip
    from fuseline.compiler.ops.weight_formats import FORMATS

    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="bert-b32")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, *given = WORKLOADS[options.workload]()
    model, given = model.eval().to(options.device), [x.to(options.device) for x in given]
    exact = tree_leaves(model(*given))[0]
    inputs = tuple(cast(x, torch.float16) for x in given)

    def error(result: object) -> float:
        return float((tree_leaves(result)[0] - exact).norm() / exact.norm())

    rounded = copy.deepcopy(model.half())
    for layer in (x for x in rounded.modules() if isinstance(x, nn.Linear)):
        layer.weight.copy_(round_trip(layer.weight, FORMATS["fp8"]))
    with rounding_rows(rounded):
        allowed = {"float16": 2 * error(model(*inputs)), "fp8": 2 * error(rounded(*inputs))}
    compiled = partial(fuseline.compile, model, inputs, device=options.device, calibrate=False)
    calls = {
        "float16": partial(compiled(), *inputs),
        "fp8": partial(compiled(quantize="fp8"), *inputs),
    }
    errors = {name: error(call()) for name, call in calls.items()}
    if wrong := [name for name, x in errors.items() if not x <= allowed[name]]:
        raise ValueError(f"wrong output in {wrong}: RMS errors {errors}, over {allowed}")
    rows = [
        [name, line(x), f"{errors[name]:.2g}"] for name, x in measure(calls, options.device).items()
    ]
    print(f"{line(machine(options.device))}\n\n{markdown([['weights', 'time', 'error'], *rows])}")


if __name__ == "__main__":
    main()
