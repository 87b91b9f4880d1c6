"""Runs a case on a target, and holds its results to the contract in docs/architecture.md."""

import copy
import functools
import json
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fuseline
from tests.cuda import toolchain as emulator

CUDA_TARGET = "cuda:sm_90"
EAGER_ON_CPU = False  # as compute-sanitizer's racecheck needs


def home(device):
    """Where the tensors of a program on `device` live. Metal shares the host's memory, and
    PyTorch cannot use an emulated GPU."""
    apart = (EAGER_ON_CPU or emulator.installed()) and str(device).startswith("cuda")
    return "cpu" if device == "metal" or apart else device


def convert(tree, device=None, dtype=None):
    """Copies of the tensors in `tree`, on `device`, with the float ones in `dtype`."""

    def one(tensor):
        return tensor.to(home(device), dtype if tensor.is_floating_point() else None, copy=True)

    return tree_map_only(torch.Tensor, one, tree)


def convert_model(model, device=None, dtype=None):
    return copy.deepcopy(model).to(home(device), dtype) if isinstance(model, nn.Module) else model


def leaves(tree, path="result"):
    """Each leaf by its path, so that a failure says which output it is about."""
    if isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, tuple | list):
        children = enumerate(tree)
    else:
        return {path: tree}
    return {
        name: leaf
        for key, child in children
        for name, leaf in leaves(child, f"{path}[{key!r}]").items()
    }


def rms(values):
    return values.square().mean().sqrt().item()


def ulp(values, dtype):
    info = torch.finfo(dtype)
    return info.eps * values.abs().clamp(min=info.tiny).log2().floor().exp2()


def violation(actual, eager, exact, narrow):
    """How one tensor breaks the contract, or None."""
    kinds = [f"{x.dtype}{list(x.shape)} on {x.device}" for x in (actual, eager)]
    if kinds[0] != kinds[1]:
        return f"is {kinds[0]}, but eager's is {kinds[1]}"
    precision = narrow or eager.dtype
    actual, eager = actual.cpu(), eager.cpu()

    # Integers, NaNs and infinities are eager's exactly. The rest may differ by rounding.
    rounded = actual.isfinite() & eager.isfinite() & eager.is_floating_point()
    wrong = ~rounded & (actual != eager) & ~(actual.isnan() & eager.isnan())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        return f"has {actual[at]} at {at} for eager's {eager[at]}; {wrong.sum()} values differ"
    if not rounded.any():
        return None

    actual, eager, exact = (x[rounded].double() for x in (actual, eager, exact))
    error, eager_error = rms(actual - exact), rms(eager - exact)
    allowed = 2 * eager_error + rms(ulp(exact, precision))
    if precision == torch.float32:
        allowed = max(allowed, 1e-5 * rms(exact))
    if error <= allowed:
        return None
    return f"has RMS error {error:.3g}; eager has {eager_error:.3g}, which allows {allowed:.3g}"


def assert_contract(actual, eager, exact, narrow=None):
    """`exact` is the result in float64, and `narrow` the `dtype` option if there was one."""
    actual, eager, exact = leaves(actual), leaves(eager), leaves(exact)
    assert list(actual) == list(eager)
    found = {path: violation(actual[path], eager[path], exact[path], narrow) for path in eager}
    problems = [f"{path} {problem}" for path, problem in found.items() if problem]
    assert not problems, "\n".join(problems)


def assert_same_bits(first, second):
    first, second = leaves(first), leaves(second)
    assert list(first) == list(second)
    for path in first:
        a, b = (torch.as_tensor(x[path]).cpu() for x in (first, second))
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        a, b = (torch.empty(x.numel(), dtype=x.dtype).copy_(x.flatten()) for x in (a, b))
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8)), f"{path} has other bits"


@torch.no_grad()
def call(function, args, kwargs, device=None, dtype=None):
    """What a call on copies of the inputs returns, and what it leaves in those copies."""
    args, kwargs = convert((args, kwargs), device, dtype)
    return convert({"returned": function(*args, **kwargs), "args": args, "kwargs": kwargs})


class Oracle:
    """Follows a program's calls with two copies of its model: eager, and in float64.

    With `quantize` both have the dequantised weights, so the usual contract holds for the kernels.
    On the CPU they round the activations too.
    """

    def __init__(self, model, device, narrow=None, quantize=None, eager_on_cpu=False):
        self.device, self.narrow = device, narrow
        self.eager_device = "cpu" if eager_on_cpu else device
        self.eager = convert_model(model, self.eager_device, narrow)
        self.exact = convert_model(model, "cpu", torch.float64)
        for follower in (self.eager, self.exact):
            for part in follower.modules() if hasattr(follower, "config") else ():
                if hasattr(part, "config"):
                    part.config.use_cache = False  # a program returns no cache object
        if quantize:
            self._round_weights(quantize)
        if quantize and device == "cpu":
            self._round_activations(quantize)

    def _round_activations(self, quantize):
        """The exact copy rounds only what it has to the same bits as the program, such as an input.

        A last bit can tip a rounding, so elsewhere eager's roundings count as eager's error.
        """
        from fuseline.compiler.backends.cpu.rounding import round_activations, rounding_inputs
        from fuseline.compiler.ops.weight_formats import FORMATS

        def round_if_given(_, args):
            (x,) = args
            return round_activations(x, FORMATS[quantize]) if x.float().double().equal(x) else x

        rounding_inputs(self.eager, FORMATS[quantize])
        for layer in self.exact.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_pre_hook(round_if_given)

    @torch.no_grad()
    def _round_weights(self, quantize):
        from fuseline.compiler.ops.quantizer import round_trip
        from fuseline.compiler.ops.weight_formats import FORMATS

        for eager, exact in zip(self.eager.modules(), self.exact.modules(), strict=True):
            if isinstance(eager, nn.Linear):
                weight = round_trip(eager.weight.detach().cpu(), FORMATS[quantize])
                eager.weight.copy_(weight)  # in place, so that a tied embedding follows
                exact.weight.copy_(weight)

    def check(self, program, *args, **kwargs):
        actual = call(program, args, kwargs, self.device)
        eager = call(self.eager, args, kwargs, self.eager_device, self.narrow)
        exact = call(self.exact, args, kwargs, "cpu", torch.float64)
        if self.eager_device != self.device:
            eager = convert(eager, self.device)
        if self.narrow:
            eager = convert(eager, dtype=torch.float32)
        assert type(actual["returned"]) is type(eager["returned"])
        assert_contract(actual, eager, exact, self.narrow)
        return actual


def prepare(case, example, device):
    """The arguments of `compile` or `build`, positional and by name."""
    model = convert_model(example.model, device, case.dtype)
    args, kwargs = convert((example.args, example.kwargs), device, case.dtype)
    options = {"dtype": case.narrow, "dynamic_shapes": example.dynamic_shapes, "fallback": "error"}
    if case.quantize:
        options |= {"quantize": case.quantize, "calibrate": False}
    return (model, args, kwargs), options


def check_on_device(case, device):
    example, fresh = case.example(), case.example(seed=1)
    (model, args, kwargs), options = prepare(case, example, device)
    oracle = Oracle(model, device, case.narrow, case.quantize, example.eager_on_cpu)
    program = fuseline.compile(model, args, kwargs, device=device, **options)

    first = oracle.check(program, *args, **kwargs)
    # Other values too, or a program that had kept the example's would pass.
    for other_args in convert((fresh.args, *fresh.other_args), dtype=case.dtype):
        oracle.check(program, *other_args, **convert(fresh.kwargs, dtype=case.dtype))
    program.reset()
    assert_same_bits(call(program, args, kwargs), first)
    program.synchronize()

    assert not program.report.fallback_ops
    if case.dispatches is not None:
        assert program.report.dispatches == case.dispatches, program.report


def check_without_device(case):
    """Every kernel of the case builds for a GPU that need not be there."""
    inputs, options = prepare(case, case.example(), "cpu")
    variant = built_variant(CUDA_TARGET, *inputs, **options)
    assert all(module["binary"] is not None for module in variant["modules"])
    if case.dispatches is not None:
        assert len(variant["methods"][0]["steps"]) == case.dispatches


def built_variant(target, *inputs, build=fuseline.build, **options):
    """What a saved file's header says of a model built for `target`; see docs/format.md."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.fuse")
        build(*inputs, targets=[target], **options).save(path)
        with path.open("rb") as file:
            (length,) = struct.unpack_from("<Q", file.read(40), 16)
            (variant,) = json.loads(file.read(length))["variants"]
    return variant


def run_python(*arguments, cwd=None, **environment):
    """The output of a new interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiled(model, args, device, **options):
    """A program, and a function that calls it and checks the results."""
    oracle = Oracle(model, device, options.get("dtype"), options.get("quantize"))
    model, args = convert_model(model, device), convert(args, device)
    program = fuseline.compile(model, args, device=device, calibrate=False, **options)
    return program, functools.partial(oracle.check, program)
