"""Finding the norm that some loops compute."""

from collections.abc import Container
from typing import NamedTuple

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, element
from fuseline.compiler.ir.graph import Loop, Value
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.norms import layer_norm
from fuseline.compiler.ops.registry import Result

_RMS_OPERATORS = 10  # at most, from the sum of an RMS norm that is written out to its result


class LayerNorm(NamedTuple):
    """Over the last axis."""

    x: Value
    scale: Value | None
    shift: Value | None
    epsilon: float
    centred: bool = True  # or else it is an RMS norm


def _are_alike(a: Value, b: Value) -> bool:
    same = (a.op, a.shape, a.dtype, len(a.inputs)) == (b.op, b.shape, b.dtype, len(b.inputs))
    return a is b or (same and all(map(_are_alike, a.inputs, b.inputs)))


def as_layer_norm(value: Value) -> LayerNorm | None:
    """The arguments with which `layer_norm` makes these very loops, if there are any."""
    if not isinstance(value.op, Loop) or not value.inputs or len(value.inputs[0].inputs) != 3:
        return None
    (centred, _, factor), parameters = value.inputs[0].inputs, value.inputs[1:]
    if not isinstance(factor.op, Loop) or factor.op.body.op != "rsqrt" or not centred.inputs:
        return None
    x, epsilons = centred.inputs[0], [y.attr for y in sc.walk([factor.op.body]) if y.op == "const"]
    if x.shape != value.shape or any(y.shape != x.shape[-1:] for y in parameters):
        return None
    scale, shift = (*parameters, None, None)[:2]
    for norm in (LayerNorm(x, scale, shift, y) for y in epsilons if x.dtype.is_float):
        out = Result(value.shape, value.dtype)
        if _are_alike(layer_norm(out, x, [x.shape[-1]], *norm[1:4])[0], value):
            return norm
    return None


def _exact(x: Scalar, whole: Container[Value], reach: int = _RMS_OPERATORS) -> Scalar:
    """Without its roundings, and with the loops that it reads written out, down to `whole`."""

    def change(y: Scalar) -> Scalar:
        if y.op in ("round_half", "round_bfloat"):
            return y.args[0]
        is_open = y.op == "load" and isinstance(y.attr.op, Loop) and y.attr not in whole
        return _exact(element(y.attr, y.indices), whole, reach - 1) if is_open and reach else y

    return sc.rewrite([x], change=change)[0]


def _factors(x: Scalar) -> list[Scalar]:
    return [z for y in x.args for z in _factors(y)] if x.op == "mul" else [x]


def _nearest_sum(value: Value) -> Value | None:
    level = [value]
    for _ in range(_RMS_OPERATORS):
        loops = [(x, x.op.body.op) for x in level if isinstance(x.op, Loop)]
        if found := [x for x, op in loops if op == "reduce"]:
            return found[0]
        level = list(dict.fromkeys(y for x, _ in loops for y in x.inputs))
    return None


def as_rms_norm(value: Value) -> LayerNorm | None:
    """`x * rsqrt(mean(x * x) + epsilon) * scale`, as models write it, in any order and types."""
    x = total = _nearest_sum(value)
    while x and x.dtype is not value.dtype and len(x.inputs) == 1:
        x = x.inputs[0]
    if not total or not x or x.shape != value.shape or total.shape != (*x.shape[:-1], 1):
        return None
    *row, column = value.axes
    summed = _exact(element(total, (*row, 0)), [x])
    term = at(x, *row, summed.attr[1][0])
    if summed.attr != ("add", ix.axes(x.shape[-1:], "k")) or summed.args[0] is not term * term:
        return None
    factors = _factors(_exact(at(value, *value.axes), [x, total]))
    roots = [y for y in factors if y.op == "rsqrt" and y.args[0].op == "add"]
    scales = [y for y in factors if y.op == "load" and y.indices == (column,)]
    if len(roots) != 1 or scales[1:] or len(factors) != 2 + len(scales):
        return None
    square, epsilon = roots[0].args[0].args
    is_mean = square is at(total, *row, 0) / sc.of_index(x.shape[-1], square.dtype)
    if not is_mean or epsilon.op != "const" or at(x, *value.axes) not in factors:
        return None
    return LayerNorm(x, scales[0].attr if scales else None, None, epsilon.attr, centred=False)
