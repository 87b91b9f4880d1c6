"""Complex tensors, as pairs of real ones. No kernel knows of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils._pytree import tree_map, tree_map_only

from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply, where
from fuseline.compiler.ops.constants import filled
from fuseline.compiler.ops.pointwise import add, convert, hypot, operand, sub
from fuseline.compiler.ops.registry import F, Lowering, Result, UnsupportedError

Pair = tuple[Scalar, Scalar]


@dataclass(frozen=True, eq=False)
class Complex:
    real: Value
    imag: Value

    @classmethod
    def of_pairs(cls, x: Value) -> "Complex":
        """From a tensor whose last axis has the two parts."""
        return cls(*(loop(x.shape[:-1], x.dtype, lambda *i, n=n: at(x, *i, n)) for n in (0, 1)))

    def pairs(self) -> Value:
        def body(*i: Index) -> Scalar:
            return where(sc.below(i[-1], 1), at(self.real, *i[:-1]), at(self.imag, *i[:-1]))

        return loop((*self.real.shape, 2), self.real.dtype, body)

    def map(self, change: Callable[[Value], Value]) -> "Complex":
        return Complex(change(self.real), change(self.imag))


# By an operator's name. Each takes the `Result` of one part, and then the positional arguments.
RULES: dict[str, Callable[..., Value | Complex]] = {}

# These do the same to each part. The numbers are of the arguments that hold elements.
PARTWISE = {
    **dict.fromkeys(("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze"), (0,)),
    **dict.fromkeys(("unsqueeze", "permute", "transpose", "t", "mT", "expand", "slice"), (0,)),
    **dict.fromkeys(("select", "split_with_sizes", "flip", "roll", "repeat", "unfold"), (0,)),
    **dict.fromkeys(("diagonal", "alias", "detach", "clone", "contiguous", "resolve_conj"), (0,)),
    **dict.fromkeys(("resolve_neg", "lift_fresh_copy", "index", "index_select", "gather"), (0,)),
    **dict.fromkeys(("cat", "stack", "neg", "sum", "mean", "cumsum", "tril", "triu"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "copy"), (0, 1)),
    **dict.fromkeys(("to", "_to_copy", "type_as", "convert_element_type"), (0,)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"), ()),
    **dict.fromkeys(("constant_pad_nd", "masked_fill", "index_put"), (0, 2)),
    "where": (1, 2),
}
PRODUCTS = "mm", "bmm", "matmul", "dot", "mv"


def _part(n: int, x: Any) -> Any:
    match x:
        case Complex() | complex():
            return (x.real, x.imag)[n]
        case Value() if n:
            return filled(Result(x.shape, x.dtype), 0)
    return 0 if n else x


def lower(
    name: str, real: Lowering | None, out: Result, args: Any, kwargs: Any, *, gives_complex: bool
) -> Any:
    """`real` is the operator's lowering for real tensors, if it has one."""
    if name in RULES:
        return RULES[name](out, *args, **{x: kwargs[x] for x in kwargs.keys() & {"alpha"}})
    if real is None or not (name in PRODUCTS or name in PARTWISE) or not out.dtype.is_float:
        raise UnsupportedError("it has no kernel for complex numbers")
    run = partial(real.function, out, **{x: kwargs[x] for x in kwargs.keys() & real.keywords})
    if name in PRODUCTS:
        (a, b), (c, d) = ((x.real, x.imag) for x in args)
        return Complex(sub(out, run(a, c), run(b, d)), add(out, run(a, d), run(b, c)))

    def part(n: int) -> Any:
        own = (
            tree_map(partial(_part, n), x) if position in PARTWISE[name] else x
            for position, x in enumerate(args)
        )
        found = run(*tree_map_only(Complex, lambda x: x.real, [*own]))
        return tree_map(partial(convert, dtype=out.dtype), found)

    return tree_map(Complex, part(0), part(1)) if gives_complex else part(0)


def _formula(*names: str) -> Callable[[F], F]:
    """Registers one that takes a pair for each argument, and gives a pair or a real number."""

    def register(formula: F) -> F:
        def rule(out: Result, *args: Any, **keywords: Any) -> Value | Complex:
            def result(*i: Index) -> Any:
                def pair(x: Any) -> tuple[Scalar, ...]:
                    return tuple(operand(_part(n, x), i, out.dtype) for n in (0, 1))

                return formula(*map(pair, args), **{name: pair(x) for name, x in keywords.items()})

            if isinstance(result(*[0] * len(out.shape)), Scalar):
                return loop(out.shape, out.dtype, result)
            return Complex(
                *(loop(out.shape, out.dtype, lambda *i, n=n: result(*i)[n]) for n in (0, 1))
            )

        RULES.update(dict.fromkeys(names, rule))
        return formula

    return register


RULES["view_as_real"] = lambda _, x: x.pairs()
RULES["view_as_complex"] = lambda _, x: Complex.of_pairs(x)
_formula("complex")(lambda a, b: (a[0], b[0]))
_formula("polar")(lambda r, t: (r[0] * apply("cos", t[0]), r[0] * apply("sin", t[0])))
_formula("conj", "_conj", "conj_physical", "_conj_physical")(lambda z: (z[0], -z[1]))
_formula("abs")(lambda z: hypot(*z))
_formula("angle")(lambda z: apply("atan2", z[1], z[0]))
_formula("log")(lambda z: (apply("log", hypot(*z)), apply("atan2", z[1], z[0])))


@_formula("mul")
def times(z: Pair, w: Pair) -> Pair:
    return z[0] * w[0] - z[1] * w[1], z[0] * w[1] + z[1] * w[0]


def _sum(sign: int, z: Pair, w: Pair, alpha: Pair | None = None) -> Pair:
    w = w if alpha is None else times(w, alpha)
    return z[0] + w[0] * sign, z[1] + w[1] * sign


_formula("add")(partial(_sum, 1))
_formula("sub")(partial(_sum, -1))
_formula("rsub")(lambda z, w, *alpha, **named: _sum(-1, w, z, *alpha, **named))


@_formula("div", "true_divide")
def _quotient(z: Pair, w: Pair) -> Pair:
    """By Smith's method, so that no square overflows."""
    (a, b), (c, d) = z, w
    is_flat = apply("abs", c) >= apply("abs", d)
    large, small = where(is_flat, c, d), where(is_flat, d, c)
    is_zero, ratio = apply("eq", large, 0), small / large
    scale = where(is_zero, 0, large + small * ratio)
    real = where(is_flat, where(is_zero, a, a + b * ratio), a * ratio + b)
    imag = where(is_flat, where(is_zero, b, b - a * ratio), b * ratio - a)
    return real / scale, imag / scale


@_formula("sgn")
def _direction(z: Pair) -> Pair:
    size = hypot(*z)
    real, imag = (where(apply("eq", size, 0), 0, x / size) for x in z)
    return real, imag


@_formula("reciprocal")
def _reciprocal(z: Pair) -> Pair:
    return _quotient((sc.const(1, z[0].dtype), sc.const(0, z[0].dtype)), z)


@_formula("exp")
def _exp(z: Pair) -> Pair:
    size, has_no_angle = apply("exp", z[0]), ~(apply("abs", z[1]) < math.inf)
    real, imag = size * apply("cos", z[1]), size * apply("sin", z[1])
    real = where(has_no_angle & apply("eq", apply("abs", z[0]), math.inf), size, real)
    imag = where(has_no_angle & apply("eq", z[0], -math.inf), 0, imag)
    return real, where(apply("eq", z[1], 0), z[1], imag)


def _power(out: Result, x: Complex, exponent: Any) -> Value | Complex:
    if not (isinstance(exponent, int | float) and exponent == 2):
        raise UnsupportedError("only the square of a complex number has a kernel")
    return RULES["mul"](out, x, x)


RULES["pow"] = _power
