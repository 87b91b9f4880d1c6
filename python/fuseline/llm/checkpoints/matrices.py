"""Quantised matrices on their way from a file to a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from fuseline.compiler.frontend.quantized_weights import QuantizedWeight
from fuseline.errors import FuselineError


@dataclass(frozen=True)
class Matrix:
    weight: QuantizedWeight
    order: Tensor | None = None  # with act-order, the input feature of each column


def _scheme(weight: QuantizedWeight) -> tuple[object, ...]:
    zeros = None if isinstance(weight.zeros, Tensor) else weight.zeros
    layout = weight.codes.shape, weight.codes.dtype, weight.bits, weight.group
    return *layout, zeros, weight.offsets is None, len(weight.factors)


def combine(
    parts: Sequence[QuantizedWeight], how: Callable[[list[Tensor]], Tensor]
) -> QuantizedWeight:
    """Moves whole rows, by applying `how` to the codes and to all that goes with them."""
    first = parts[0]
    if any(_scheme(x) != _scheme(first) for x in parts):
        raise FuselineError("its experts' matrices differ in shape, or in how they are quantised.")
    names = [x for x, value in vars(first).items() if isinstance(value, Tensor)]
    moved = {name: how([getattr(x, name) for x in parts]) for name in names}
    factors = tuple(how(list(x)) for x in zip(*(x.factors for x in parts), strict=True))
    return replace(first, **moved, factors=factors)  # type: ignore[arg-type]


def check_finite(weight: QuantizedWeight) -> None:
    given = (x for x in (weight.scales, weight.offsets, *weight.factors) if x is not None)
    if not all(x.isfinite().all() for x in given):
        raise FuselineError("some of its scales are not finite. The file is damaged.")
