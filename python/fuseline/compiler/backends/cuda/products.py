"""The kernels that a matrix product could take, and the one that its shape gives."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from fuseline.compiler.backends.cuda import tiling
from fuseline.compiler.backends.cuda.templates import TiledGemm
from fuseline.compiler.backends.cuda.tiling import FLOAT_BITS, GemmTiling, Problem
from fuseline.compiler.backends.cuda.warpgroup_tiling import (
    SLAB,
    WarpgroupTiling,
    ranked_warpgroup_tilings,
)
from fuseline.compiler.backends.gpu_templates import CHUNK, has_few_rows
from fuseline.compiler.backends.kernel_selection import bounds, is_tiled
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import LIBRARY, KernelConfig
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Graph, Value
from fuseline.compiler.ir.index import FewRows, Index
from fuseline.compiler.ir.operand import locate
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.joining import pad_axis
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.views import narrow, permute, reshape
from fuseline.compiler.ops.weight_formats import PLAIN

_TRIED = 7  # tilings of each template, in tuning
_NORM = 0.7  # the microseconds that folding a layer norm saves
_GATE, _GATED_RATE = 2, 1e6  # those of a gate's own kernel, and the sums that it takes in each more
_MOST_BANDS = 64  # of a row, whose moments a product reads
_HOPELESS = 1.3  # times the best's predicted time

Tiles = TypeVar("Tiles", GemmTiling, WarpgroupTiling)


def _varied(tilings: Iterable[Tiles]) -> list[Tiles]:
    """The first few that differ in their tile. Those that do not take about the same time."""
    found: dict[object, Tiles] = {}
    for x in tilings:
        found.setdefault((ix.ceil_div(x.rows, 16), x.columns, x.split), x)
    return list(found.values())[:_TRIED]


def _in_bands(b: Value, lanes: int, layouts: Layouts) -> Value:
    """A weight as warpgroup_gemm.cuh reads it, for stores of `lanes` columns."""
    (batches, columns, depth), band = b.shape, 4 * lanes
    bands, slabs = ix.ceil_div(columns, band), ix.ceil_div(depth, SLAB)
    # A band's columns go by the thread that gets them, then by their strip, then two at a time.
    parts = [batches, bands, 4, lanes // 2, 2, slabs, SLAB // CHUNK, CHUNK]
    order = (0, 5, 1, 3, 6, 2, 4, 7)

    def arrange(x: Value) -> Value:
        return permute(reshape(pad_axis(pad_axis(x, 1, band), 2, SLAB), parts), *order)

    def restore(x: Value) -> Value:
        apart = permute(x, *map(order.index, range(len(order))))
        whole = reshape(apart, [batches, bands * band, slabs * SLAB])
        return narrow(narrow(whole, 1, 0, columns), 2, 0, depth)

    return layouts.packed(b, ("bands", band), arrange, restore)


@dataclass(frozen=True)
class Product:
    """What a choice goes by."""

    sizes: tuple[Index, ...]  # batches, rows, columns and depth
    weight: Value
    padded: bool
    suits_library: bool = True

    @staticmethod
    def of(matmul: Value) -> "Product":
        a, b = matmul.inputs[:2]
        pairs = isinstance(matmul.op, Matmul) and matmul.op.pairs
        return Product((*matmul.shape, b.shape[2]), b, locate(a).is_padded, not pairs)

    @property
    def bits(self) -> int:
        return 0 if self.weight.dtype.is_narrow_float else FLOAT_BITS

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.sizes)

    @property
    def problem(self) -> Problem:
        batches, rows, columns, depth = bounds(*self.sizes)
        return Problem(batches, rows, columns, ix.round_up(depth, CHUNK), self.padded)


@dataclass
class Products:
    arch: str
    units: int
    layouts: Layouts

    def find_shared_weights(self, graphs: Sequence[Graph]) -> None:
        """A weight that several kinds of product read is packed only if all would pack it."""
        uses: dict[Value, dict[object, Value]] = defaultdict(dict)
        for value in (x for graph in graphs for x in graph.nodes()):
            for n, operand in enumerate(
                value.inputs[:2] if isinstance(value.op, Matmul | Conv) else ()
            ):
                uses[locate(operand).base][value.op, value.shape, n, locate(operand).load] = value
        for base, each in uses.items():
            if any(isinstance(x.shape[1], FewRows) and has_few_rows(x) for x in each.values()):
                self.layouts.decoded.add(base)
                self.layouts.shared.add(base)
            elif len(each) > 1 and (lanes := self._common_lanes(base, [*each.values()])):
                self.layouts.forms[base] = lanes
            elif len(each) > 1:
                self.layouts.shared.add(base)

    def takes_strips(self, value: Value) -> bool:
        if not isinstance(value.op, Matmul):
            return isinstance(value.op, QuantizedMatmul)
        weight = value.inputs[1]
        fits = value.shape[0] == 1 and weight.shape[2] % CHUNK == 0 and is_known(weight)
        return fits and locate(weight).base in self.layouts.decoded

    def _common_lanes(self, weight: Value, readers: Sequence[Value]) -> int:
        """Those of the bands that the largest reader wants, if all the others can read them."""
        if not all(
            isinstance(x.op, Matmul) and x.dtype.is_narrow_float and is_tiled(x) for x in readers
        ):
            return 0
        if len({locate(x.inputs[1]).load for x in readers}) > 1 or not is_known(weight):
            return 0
        products = sorted(map(Product.of, readers), key=lambda x: -x.problem.rows)
        chosen = [x for x in map(self.config, products) if isinstance(x, WarpgroupTiling)]
        if len(chosen) < len(products):
            return 0
        columns = products[0].problem.columns
        lanes = chosen[0].lanes(columns)
        fit = (any(x.lanes(columns) == lanes for x in self._packed(each)) for each in products)
        return lanes if all(fit) else 0

    def _plain(self, product: Product) -> list[GemmTiling]:
        return tiling.ranked_gemm_tilings(self.arch, self.units, product.problem, product.bits)

    def _packed(self, product: Product) -> list[WarpgroupTiling]:
        weight, base = product.weight, locate(product.weight).base
        own = (
            is_known(weight)
            and base not in self.layouts.shared
            and ix.at_most(weight.size, base.size)
        )
        if tiling.generation(self.arch) != 90 or not own or product.bits:
            return []
        ranked, lanes = (
            ranked_warpgroup_tilings(self.units, product.problem),
            self.layouts.forms.get(base),
        )
        return [x for x in ranked if x.lanes(product.problem.columns) == lanes] if lanes else ranked

    def _time(self, config: KernelConfig, product: Product) -> float:
        if isinstance(config, GemmTiling | WarpgroupTiling):
            return config.time(self.arch, self.units, product.problem)
        return tiling.library_time(self.units, product.problem)

    def configs(self, product: Product) -> list[KernelConfig]:
        """Those worth timing."""
        own: list[KernelConfig] = [*_varied(self._plain(product)), *_varied(self._packed(product))]
        most = _HOPELESS * min(self._time(x, product) for x in own)
        return [*(x for x in own if self._time(x, product) <= most), LIBRARY]

    def config(self, product: Product) -> KernelConfig:
        """Packed weights whose rows vary keep our tiles, which then go by ranges of size."""
        packed, time = self._packed(product), partial(self._time, product=product)
        own: KernelConfig = packed[0] if packed else self._plain(product)[0]
        may_yield = product.suits_library and not product.bits  # its float32 has no tensor cores
        may_yield = may_yield and (product.is_static or not packed)
        return LIBRARY if may_yield and time(LIBRARY) < time(own) else own

    def normalising(
        self, product: Product, chosen: KernelConfig | None, bands: int
    ) -> WarpgroupTiling | None:
        """Tiles that can take a layer norm, unless its own kernel and the usual way are faster."""
        usual, options = chosen or self.config(product), self._packed(product)
        if usual == LIBRARY or not options or bands > _MOST_BANDS:
            return None
        options = [usual, *options] if isinstance(usual, WarpgroupTiling) else options
        best = next(filter(None, (x.normalising(bands) for x in options)), None)
        gains = best and self._time(best, product) < self._time(usual, product) + _NORM
        return best if gains else None

    def measuring(self, product: Product) -> KernelConfig:
        """For the product before a norm: tiles of wider bands, if those cost next to nothing."""
        usual, columns = self.config(product), product.problem.columns
        most = self._time(usual, product) + _NORM / 2
        wide = (x for x in self._packed(product) if 4 * x.lanes(columns) * _MOST_BANDS >= columns)
        best = next(wide, None) if isinstance(usual, WarpgroupTiling) else None
        return best if best and self._time(best, product) < most else usual

    def halving(self, product: Product, chosen: KernelConfig | None) -> bool:
        """Whether it gains by taking a gate, which no library can, and has a weight to itself."""
        base = locate(product.weight).base
        if base in self.layouts.shared or base in self.layouts.forms or chosen == LIBRARY:
            return False
        usual, own = self.config(product), self.config(replace(product, suits_library=False))
        saved = _GATE + product.problem.rows * product.problem.columns / _GATED_RATE
        return self._time(own, product) < self._time(usual, product) + saved

    def in_runs(self, a: Value) -> Value:
        return self.layouts.ensure(a, lambda x: x.has_runs(CHUNK, CHUNK))

    def realign_rows(self, value: Value) -> None:
        """What makes its rows may have got its kernel later, and have laid them out anew."""
        if isinstance(value.op, TiledGemm):
            operands = value.op.operands(value).items()
            value.inputs = tuple(
                self.in_runs(x) if name in ("a", "a_rest") else x for name, x in operands
            )

    def select_gathered(self, value: Value) -> Value:
        assert isinstance(value.op, GatheredMatmul)
        value = value.op.unpacked(value)
        tiles = self._plain(Product.of(value))[0]
        return replace(self.select(value, tiles), op=TiledGemm(PLAIN, tiles, gathered=True))

    def select(self, value: Value, tiles: GemmTiling | WarpgroupTiling) -> Value:
        a, b, *bias = value.inputs
        a = self.in_runs(pad_axis(a, 2, CHUNK))
        if isinstance(tiles, WarpgroupTiling):
            b = _in_bands(b, tiles.lanes(ix.upper(value.shape[2])), self.layouts)
        else:
            b = self.layouts.ensure(
                pad_axis(b, 2, CHUNK), lambda x: not x.is_padded and x.has_runs(CHUNK, CHUNK)
            )
        return replace(value, op=TiledGemm(PLAIN, tiles), inputs=(a, b, *bias))
