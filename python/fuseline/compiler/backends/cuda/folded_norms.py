"""A norm between two small products is folded into them, as its own kernel is all latency.

With `W' = W * scale`, the second is `(x W' - mean * sum(W')) * factor + W shift`. The subtraction
cancels if the mean is far from zero, but eager's rounding of `x` then costs far more.
row_moments.cuh says where the moments come from. The norm's other readers compute it from them.
An RMS norm is the same with a mean of zero.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fuseline.compiler.backends.cuda.epilogue_moments import band_of, sources_of
from fuseline.compiler.backends.cuda.products import Product, Products
from fuseline.compiler.backends.cuda.templates import NormalisingGemm, TiledGemm
from fuseline.compiler.backends.cuda.warpgroup_tiling import WarpgroupTiling
from fuseline.compiler.backends.gpu_templates import CHUNK
from fuseline.compiler.backends.kernel_selection import is_tiled
from fuseline.compiler.backends.target import KernelConfig
from fuseline.compiler.fusion.group import position
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, through_views
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import (
    ExtraResult,
    Graph,
    Loop,
    Users,
    Value,
    originating,
    readers_of,
)
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ir.weight import Transform, assume
from fuseline.compiler.ops.constants import constant, is_known, weights_in
from fuseline.compiler.ops.matmul import Matmul, at_odds
from fuseline.compiler.ops.norm_patterns import LayerNorm, as_layer_norm, as_rms_norm
from fuseline.compiler.ops.views import reshape
from fuseline.compiler.ops.weight_formats import PLAIN

Chosen = dict[Value, KernelConfig]


def _sole_product(value: Value, users: Users) -> Value | None:
    """The product that takes the rows of `value` in order, if nothing else needs it stored."""
    readers = (x for x in readers_of(value, users) if not x or not isinstance(x.op, Loop))
    product, *others = [*readers] or [None]
    if others or not product or not isinstance(product.op, Matmul) or product.shape[0] != 1:
        return None
    a = product.inputs[0]
    load = through_views(at(a, *a.axes))
    whole = load.attr is value and (a.size, a.shape[2]) == (value.size, value.shape[-1])
    in_order = whole and position(load) == position(at(a, *a.axes))
    return product if in_order and is_tiled(product) else None


def _source(rows: Value) -> Value | None:
    """The nearest product whose epilogue could make these rows."""
    products = (x for x in sources_of(rows) if x.shape == rows.shape)
    tiled = (
        x
        for x in products
        if isinstance(x.op, TiledGemm) or (isinstance(x.op, Matmul) and is_tiled(x))
    )
    return next(tiled, None)


def _fold(
    weight: Tensor, scale: Tensor | None, shift: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The weight, its sums, the bias, and whether the type's range holds the first."""
    wide = weight.float()
    exact = wide if scale is None else wide * scale.float()
    scaled = exact.to(weight.dtype)
    offset = wide.new_zeros(wide.shape[1]) if shift is None else torch.mv(wide[0], shift.float())
    offset = offset if bias is None else offset + bias
    rounded = scaled.float()
    error = rounded - exact
    if scale is not None and shift is not None:
        # A shift that may cancel its channel must meet the same rounding.
        ratio = shift.float() / scale.float()
        offset += torch.mv(error[0], ratio.where(ratio.square() <= 4 * len(ratio), 0))
    allowed = exact.norm(dim=2) * torch.finfo(weight.dtype).eps / 2
    fits = (error.norm(dim=2) <= allowed).all() & offset.isfinite().all()
    return [scaled, rounded[0].sum(1), offset, fits]


def _folded_constants(product: Value, norm: LayerNorm) -> list[Value]:
    """The weight, its sums and the bias, if they can be had."""
    given = (product.inputs[1], norm.scale, norm.shift, *product.inputs[2:], None)[:4]
    if not all(is_known(x) for x in given if x):
        return []
    weight, *others = weights_in(given)
    folded = Transform(_fold, weight, *others)
    subject = "to keep their range and precision, once folded together"
    if not assume(subject, bool, folded.result((), torch.bool, 3)):
        return []
    vectors = (folded.result(weight.shape[1:2], torch.float32, n) for n in (1, 2))
    return [*map(constant, (folded.result(weight.shape, weight.dtype, 0), *vectors))]


def _band_moments(rows: Value, band: int) -> Value:
    """The mean and the variance of each band. An epilogue usually takes over this work."""

    def body(batch: Index, m: Index, n: Index, which: Index) -> Scalar:
        def element(k: Index) -> Scalar:
            return at(rows, batch, m, n * band + k)

        def average(term: Callable[[Scalar], Scalar]) -> Scalar:
            return sc.combine("fold", "add", [band], lambda k: term(element(k))) / band

        first = element(0)
        mean = first + average(lambda x: x - first)
        return sc.where(sc.below(which, 1), mean, average(lambda x: (x - mean) * (x - mean)))

    return copy(loop((*rows.shape[:2], rows.shape[2] // band, 2), DType.FLOAT32, body))


def _from_moments(value: Value, norm: LayerNorm, product: Value) -> Value:
    shape = (*product.shape[:2], 2)
    moments = Value(
        ExtraResult("row_moments"), (product,), shape, DType.FLOAT32, (), product.origin
    )

    def body(*i: Index) -> Scalar:
        row = ix.flatten(i[:-1], value.shape[:-1])
        unit = (at(norm.x, *i) - at(moments, 0, row, 0)) * at(moments, 0, row, 1)
        unit = unit * at(norm.scale, i[-1]) if norm.scale else unit
        return unit + at(norm.shift, i[-1]) if norm.shift else unit

    return loop(value.shape, value.dtype, body)


class _Fold(NamedTuple):
    norm: LayerNorm
    product: Value
    rows: Value
    band: int
    tiles: WarpgroupTiling
    constants: list[Value]
    source: Value
    source_tiles: KernelConfig


def _plan(value: Value, users: Users, products: Products, chosen: Chosen) -> _Fold | None:
    is_narrow = isinstance(value.op, Loop) and value.dtype.is_narrow_float and not value.is_view
    if not is_narrow or not value.rank or not (product := _sole_product(value, users)):
        return None
    if not (norm := as_layer_norm(value) or as_rms_norm(value)) or norm.epsilon <= 0:
        return None
    rows = reshape(norm.x, product.inputs[0].shape)
    source = _source(rows) if locate(rows).is_dense(CHUNK) else None
    if not source or source.dtype is not rows.dtype:
        return None
    config: KernelConfig | None = (
        source.op.tiles if isinstance(source.op, TiledGemm) else chosen.get(source)
    )
    config = config or products.measuring(Product.of(source))
    if not (band := band_of(config, rows.shape[2])):
        return None
    bands = ix.upper(rows.shape[2]) // band
    tiles = products.normalising(Product.of(product), chosen.get(product), bands)
    if not tiles or not (constants := _folded_constants(product, norm)):
        return None
    return _Fold(norm, product, rows, band, tiles, constants, source, config)


def _folded(value: Value, fold: _Fold, products: Products) -> dict[Value, Value]:
    norm, product, rows, band, tiles, (weight, sums, bias), *_ = fold
    with originating(product.origin):
        selected = products.select(replace(product, inputs=(rows, weight)), tiles)
    with originating(replace(value.origin, node="")):  # it is no result of the model's
        selected.inputs += (sums, _band_moments(rows, band), bias)
    selected.op = NormalisingGemm(PLAIN, tiles, norm.epsilon, norm.centred)
    return {value: _from_moments(value, norm, selected), product: selected}


def _retiles(fold: _Fold, products: Products, chosen: Chosen) -> bool:
    """Whether the first product gets other tiles than it would have had."""
    is_open = isinstance(fold.source.op, Matmul) and fold.source not in chosen
    return is_open and fold.source_tiles != products.config(Product.of(fold.source))


def _foldable(users: Users, products: Products, chosen: Chosen) -> set[Value]:
    """The norms that can be folded with no weight stored twice."""
    left = list(users)
    while True:
        folds, tiles = dict[Value, _Fold](), dict(chosen)
        for value in left:
            if fold := _plan(value, users, products, tiles):
                folds[value], tiles[fold.product] = fold, fold.tiles
        forms = {x.product: (weights_in(x.constants[0]), x.tiles) for x in folds.values()}
        retiled = {x.source: x.source_tiles for x in folds.values() if _retiles(x, products, tiles)}
        if not (odd := at_odds(forms, users) | at_odds(retiled, users)):
            return set(folds)
        left = [value for value, x in folds.items() if odd.isdisjoint([x.product, x.source])]


def fold_norms(graph: Graph, products: Products, chosen: Chosen) -> None:
    users, new = graph.users(), dict[Value, Value]()
    norms = _foldable(users, products, chosen)

    def folded(value: Value) -> Value | None:
        if value in norms and (fold := _plan(value, users, products, chosen)):  # on its new inputs
            if _retiles(fold, products, chosen):
                chosen[fold.source] = fold.source_tiles
            new.update(_folded(value, fold, products))
        return new.pop(value, None)

    graph.transform(folded)
