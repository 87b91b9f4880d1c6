"""What can be known of Metal kernels with no Metal at hand. test_cases.py checks each case's."""

import ctypes
import math

import numpy as np
import pytest
import torch

import fuseline
from fuseline.backends.metal.backend import MetalBackend
from fuseline.backends.sources import module_source
from fuseline.frontend.capture import capture
from fuseline.pipeline import optimise
from fuseline.program.steps import Kernel
from tests.metal.syntax import check_for_metal, check_source, run_compiler

INF, NAN = math.inf, math.nan
# The functions that the prelude writes itself: the span to sweep, and values at their edges.
FUNCTIONS = {
    "erf": ((-6, 6), {INF: 1, -INF: -1, 3e38: 1}),
    "erfc": ((-6, 9), {INF: 0, -INF: 2, 3e38: 0, -3e38: 2, 12: 0}),
    "log1p": ((-0.999999, 3e38), {INF: INF, -INF: NAN, -1: -INF, -2: NAN}),
    "expm1": ((-110, 88), {INF: INF, -INF: -1, 89: INF}),
}
# The specification allows the language's own functions from 4 ulps (exp, log) to 16 (pow).
MOST_ULPS = 16


def after_prelude(source):
    return module_source(MetalBackend.folder, [Kernel("", source, "prelude.metal")])


@pytest.fixture(scope="module")
def prelude(tmp_path_factory):
    """The prelude, built for the host, as its functions by name."""
    path = tmp_path_factory.mktemp("metal") / "prelude.so"
    exports = (f'extern "C" float fl_{x}(float x) {{ return fl::{x}(x); }}' for x in FUNCTIONS)
    flags = "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-o", path
    run_compiler(after_prelude("\n".join(exports)), *flags)
    library = ctypes.CDLL(str(path))
    signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
    return {name: signature((f"fl_{name}", library)) for name in FUNCTIONS}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_prelude_agrees_with_libm(prelude, name):
    (low, high), edges = FUNCTIONS[name]
    sizes = np.geomspace(1e-37, 3e38, 20_000)
    x = np.concatenate([sizes, -sizes, np.linspace(low, min(high, 100), 50_000)]).astype("float32")
    x = x[(low <= x) & (x <= high)].tolist()
    actual, exact = (np.array([f(at) for at in x]) for f in (prelude[name], getattr(math, name)))
    ulps = np.abs(actual - exact) / np.spacing(np.abs(exact).astype("float32"))
    assert ulps.max() <= MOST_ULPS, f"{ulps.max():.1f} ulps off at {x[ulps.argmax()]}"

    edges = {**edges, NAN: NAN, -0.0: getattr(math, name)(-0.0)}
    np.testing.assert_equal([prelude[name](at) for at in edges], list(map(float, edges.values())))


@pytest.mark.parametrize(
    "body",
    [
        "x[threadIdx.x] = 0;",
        "x[0] = __builtin_expf(x[0]);",
        "x[0] = erff(x[0]);",
        "x[0] = fl::missing(x[0]);",
        "x[0] = double(x[0]);",
        "x[0] = ({ 1; });",
    ],
)
def test_foreign_source_is_caught(body):
    kernel = "kernel void f(device float* x [[buffer(0)]]) {{ {} }}"
    check_source(after_prelude(kernel.format("x[0] = fl::erf(x[0]);")))
    with pytest.raises(AssertionError):
        check_source(after_prelude(kernel.format(body)))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(torch.clone, torch.float64), (lambda x: x.double().exp().float(), torch.float32)],
    ids=["stored", "computed"],
)
def test_float64_is_refused_by_name(function, dtype):
    graph = capture(function, (torch.ones(5, dtype=dtype),), {}).graph
    optimise(graph)
    with pytest.raises(fuseline.FuselineError, match="Metal has no float64"):
        check_for_metal(graph)
