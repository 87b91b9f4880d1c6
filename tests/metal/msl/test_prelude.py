"""The mathematics that the prelude writes itself, because the language lacks it."""

import math

import numpy as np
import pytest

from fuseline.compiler.backends.metal.target import MetalTarget
from fuseline.compiler.backends.sources import module_source
from fuseline.format.steps import Kernel
from tests.metal.msl.library import Library

INF, NAN = math.inf, math.nan
# For each function, the span to sweep, and values at their edges.
FUNCTIONS = {
    "erf": ((-6, 6), {INF: 1, -INF: -1, 3e38: 1}),
    "erfc": ((-6, 9), {INF: 0, -INF: 2, 3e38: 0, -3e38: 2, 12: 0}),
    "log1p": ((-0.999999, 3e38), {INF: INF, -INF: NAN, -1: -INF, -2: NAN}),
    "expm1": ((-110, 88), {INF: INF, -INF: -1, 89: INF}),
}
# The specification allows the language's own functions from 4 ulps (exp, log) to 16 (pow).
MOST_ULPS = 16
KERNEL = """
kernel void apply_NAME(device float* x [[buffer(0)]], uint n [[thread_position_in_grid]]) {
  x[n] = fl::NAME(x[n]);
}
"""


@pytest.fixture(scope="module")
def prelude():
    kernels = (Kernel(x, KERNEL.replace("NAME", x), "prelude.metal") for x in FUNCTIONS)
    library = Library(module_source(MetalTarget.folder, kernels))

    def apply(name, values):
        x = np.array(values, "float32")
        library.run(f"apply_{name}", x, threadgroups=x.shape)
        return x

    return apply


@pytest.mark.parametrize("name", FUNCTIONS)
def test_prelude_agrees_with_libm(prelude, name):
    (low, high), edges = FUNCTIONS[name]
    sizes = np.geomspace(1e-37, 3e38, 20_000)
    x = np.concatenate([sizes, -sizes, np.linspace(low, min(high, 100), 50_000)]).astype("float32")
    x = x[(low <= x) & (x <= high)].tolist()
    actual, exact = prelude(name, x), np.array([getattr(math, name)(at) for at in x])
    ulps = np.abs(actual - exact) / np.spacing(np.abs(exact).astype("float32"))
    assert ulps.max() <= MOST_ULPS, f"{ulps.max():.1f} ulps off at {x[ulps.argmax()]}"

    edges = {**edges, NAN: NAN, -0.0: getattr(math, name)(-0.0)}
    np.testing.assert_equal(prelude(name, list(edges)).tolist(), list(map(float, edges.values())))
