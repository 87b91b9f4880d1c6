"""Random numbers. They have eager's distributions, and not its values."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, broadcast_at, copy, loop
from fuseline.compiler.ir.deferred import number
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import torch_dtype
from fuseline.compiler.ops.pointwise import Argument, convert, elementwise, operand
from fuseline.compiler.ops.random_bits import Draws, top_bits
from fuseline.compiler.ops.reductions import position_of, reduce
from fuseline.compiler.ops.registry import Result, UnsupportedError, lowers
from fuseline.compiler.ops.scans import running
from fuseline.compiler.ops.sorting import count_leading, sort_order

_GAMMA_TRIES = 7  # each fails once in 20 at the most, and so all less than once in 10^9


def _sampled(out: Result, sample: Callable[..., Scalar], *parameters: Argument) -> Value:
    """`sample` takes an element's draws, and its parameters as floats."""
    real = out.dtype if out.dtype.is_float else DType.FLOAT32

    def body(*i: Index) -> Scalar:
        given = (operand(x, i, real) for x in parameters)
        return sc.rounded(sample(Draws(out.shape, i), *given), out.dtype)

    return loop(out.shape, out.dtype, body)


def _given(condition: Scalar, result: Scalar) -> Scalar:
    """Where eager would raise, the program does."""
    return where(sc.checked(condition), result, 0)


@lowers("rand", "rand_like")
def _rand(out: Result, *_: Any) -> Value:
    return _sampled(out, lambda draws: draws.uniform(out.dtype))


@lowers("uniform")
def _uniform(out: Result, _like: Value, *limits: Argument) -> Value:
    def sample(draws: Draws, low: Scalar, high: Scalar) -> Scalar:
        x = sc.rounded(draws.uniform(out.dtype.compute) * (high - low) + low, out.dtype)
        return _given(low <= high, where(x < sc.rounded(high, out.dtype), x, low))

    return _sampled(out, sample, *limits)


@lowers("randn", "randn_like")
def _randn(out: Result, *_: Any) -> Value:
    return _sampled(out, lambda draws: draws.normal(out.dtype))


@lowers("normal")
def _normal(out: Result, mean: Argument, deviation: Argument, *_: Any) -> Value:
    def sample(draws: Draws, centre: Scalar, spread: Scalar) -> Scalar:
        return _given(spread >= 0, draws.normal(out.dtype) * spread + centre)

    return _sampled(out, sample, mean, deviation)


lowers("normal_functional")(lambda out, _like, *moments: _normal(out, *moments))


@lowers("log_normal")
def _log_normal(out: Result, _like: Value, *moments: Argument) -> Value:
    wide = _normal(Result(out.shape, out.dtype.compute), *moments)
    return elementwise(out, lambda x: apply("exp", x), wide)


@lowers("exponential")
def _exponential(out: Result, _like: Value, rate: Argument) -> Value:
    def sample(draws: Draws, each: Scalar) -> Scalar:
        return _given(each > 0, draws.exponential(out.dtype) / each)

    return _sampled(out, sample, rate)


@lowers("cauchy")
def _cauchy(out: Result, _like: Value, *parameters: Argument) -> Value:
    def sample(draws: Draws, median: Scalar, scale: Scalar) -> Scalar:
        slope = apply("tan", (draws.open_uniform(out.dtype) - 0.5) * math.pi)
        return _given(scale > 0, slope * scale + median)

    return _sampled(out, sample, *parameters)


@lowers("geometric")
def _geometric(out: Result, _like: Value, chance: Argument) -> Value:
    def sample(draws: Draws, p: Scalar) -> Scalar:
        tries = apply("ceil", draws.exponential(p.dtype) / -apply("log1p", -p))
        return _given((p > 0) & (p < 1), tries)

    return _sampled(out, sample, chance)


@lowers("bernoulli")
def _bernoulli(out: Result, x: Value, chance: Argument | None = None) -> Value:
    def sample(draws: Draws, p: Scalar) -> Scalar:
        return _given((p >= 0) & (p <= 1), sc.cast(draws.uniform(p.dtype) < p, p.dtype))

    return _sampled(out, sample, x if chance is None else chance)


def _integers(out: Result, low: Any, high: Any) -> Value:
    if isinstance(low, Value) or isinstance(high, Value) or high is None:
        raise UnsupportedError("its limits are not numbers")
    if isinstance(low, int) and isinstance(high, int) and high - low > 1 << 40:
        raise UnsupportedError("a remainder would favour some of so many integers")

    def body(*i: Index) -> Scalar:
        first, end = (number(x, DType.INT64) for x in (low, high))
        step = apply(
            "rem", top_bits(Draws(out.shape, i).word(), 63), apply("maximum", end - first, 1)
        )
        return sc.rounded(_given(first < end, first + step), out.dtype)

    return loop(out.shape, out.dtype, body)


lowers("randint.default", "randint.generator")(lambda out, high, _: _integers(out, 0, high))
lowers("randint.low", "randint.low_generator")(lambda out, *x: _integers(out, *x[:2]))
lowers("randint_like", "random.to")(lambda out, _, *x: _integers(out, *(0, *x)[-2:]))
lowers("random.from")(lambda out, _, low, high: _integers(out, low, high))


@lowers("randperm")
def _permutation(out: Result, *_: Any) -> Value:
    words = loop(out.shape, DType.INT64, lambda *i: Draws(out.shape, i).word())
    return convert(sort_order(words), out.dtype)


@lowers("multinomial")
def _multinomial(out: Result, weights: Value, count: Index, replaces: bool) -> Value:
    """Each class comes after a wait at the rate of its weight, and the first to come are taken."""
    if ix.upper(count) > 1 and replaces:
        return _with_replacement(out, weights)

    def earliness(*i: Index) -> Scalar:
        weight = _weight(weights, *i)
        wait = apply("log", Draws(weights.shape, i).exponential(weights.dtype))
        return apply("log", weight) - wait

    order = loop(weights.shape, weights.dtype.compute, earliness)
    if count == 1:
        chosen = position_of("maximum", order, order.rank - 1)
    else:
        chosen = sort_order(order, count, descending=True)
    return _from_some(out, chosen, reduce("maximum", weights, -1))


def _weight(weights: Value, *i: Index) -> Scalar:
    weight = at(weights, *i)
    return _given((weight >= 0) & (weight < math.inf), weight)


def _from_some(out: Result, chosen: Value, largest: Value) -> Value:
    def body(*i: Index) -> Scalar:
        return _given(broadcast_at(largest, i) > 0, sc.cast(at(chosen, *i), out.dtype))

    return loop(out.shape, out.dtype, body)


def _with_replacement(out: Result, weights: Value) -> Value:
    """A search among running sums. A rounding must not lead to a class that has no weight."""
    real, classes = weights.dtype.compute, weights.shape[-1]
    checked = loop(weights.shape, real, lambda *i: _weight(weights, *i))
    sums = running("add", checked, weights.rank - 1)
    own = elementwise(Result(sums.shape, real), lambda x, w: where(w > 0, x, 0), sums, checked)
    edges = running("maximum", own, weights.rank - 1)

    def body(*i: Index) -> Scalar:
        total = at(edges, *i[:-1], classes - 1)
        point = Draws(out.shape, i).open_uniform(real) * total

        def is_passed(j: Index) -> Scalar:
            return (at(edges, *i[:-1], j) <= point) & (at(edges, *i[:-1], j) < total)

        return _given(total > 0, sc.cast(count_leading(classes, is_passed), out.dtype))

    return loop(out.shape, out.dtype, body)


def _log_gamma_sample(draws: Draws, shape: Scalar) -> Scalar:
    """By Marsaglia and Tsang. A shape below 1 is raised by 1, which a further draw makes up for."""
    real, is_small = shape.dtype, shape < 1
    d = where(is_small, shape + 1, shape) - 1 / 3
    found = sc.const(0, real)
    for _ in range(_GAMMA_TRIES):
        x = draws.normal(real)
        step = x * apply("rsqrt", 9 * d)
        log = 3 * apply("log1p", step)  # NaN, which is refused, below a step of -1
        odds = 0.5 * x * x + d * (log - apply("expm1", log))
        found = where(-draws.exponential(real) < odds, log, found)
    return found + apply("log", d) - where(is_small, draws.exponential(real) / shape, 0)


@lowers("_standard_gamma")
def _gamma(out: Result, shapes: Value, *_: Any) -> Value:
    least = torch.finfo(torch_dtype(out.dtype)).tiny

    def sample(draws: Draws, shape: Scalar) -> Scalar:
        return apply("maximum", apply("exp", _log_gamma_sample(draws, shape)), least)

    return _sampled(out, sample, shapes)


@lowers("_sample_dirichlet")
def _dirichlet(out: Result, shapes: Value, *_: Any) -> Value:
    """By logarithms, since all the gamma samples of small shapes may underflow."""
    wide, limits = Result(out.shape, out.dtype.compute), torch.finfo(torch_dtype(out.dtype))
    logs = copy(_sampled(wide, _log_gamma_sample, shapes))
    parts = elementwise(
        wide, lambda x, peak: apply("exp", x - peak), logs, reduce("maximum", logs, -1)
    )

    def share(part: Scalar, total: Scalar) -> Scalar:
        return apply("minimum", apply("maximum", part / total, limits.tiny), 1 - limits.eps / 2)

    return elementwise(out, share, parts, reduce("add", parts, -1))
