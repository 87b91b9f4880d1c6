"""Products with weights in strips: those that are quantised, and those that a decode step reads."""

from dataclasses import dataclass, replace

from fuseline.compiler.backends.cuda.few_rows import FewRowsGemm
from fuseline.compiler.backends.cuda.few_rows_tiling import RANGES
from fuseline.compiler.backends.cuda.fp8_rows import multiplies_in_fp8, rounded_rows
from fuseline.compiler.backends.cuda.launch import Forms, write_fetch
from fuseline.compiler.backends.cuda.strip_tiling import StripTiling, strip_tiling, warp_tiling
from fuseline.compiler.backends.cuda.strips import STRIP, Strips, in_strips
from fuseline.compiler.backends.cuda.tiling import PORTABLE, GemmTiling
from fuseline.compiler.backends.gpu_templates import CHUNK, Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.kernel_selection import FLOATS
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import SelectedMatmul
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.constants import is_known
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.matmul import with_bias
from fuseline.compiler.ops.quantized import format_of
from fuseline.compiler.ops.views import reshape
from fuseline.format.steps import TensorMap


def _is_matrix(x: Operand) -> bool:
    """Whether a tensor map can describe it."""
    strides = x.strides()
    return bool(strides and ix.lower(strides[1]) > 0 and x.has_runs(x.value.shape[2], CHUNK))


@dataclass(frozen=True)
class StripGemm(SelectedMatmul):
    format: Strips
    tiles: StripTiling | GemmTiling
    multiprocessors: int
    in_fp8: bool = False  # whether its rows are e4m3
    swaps = halves = True

    @property
    def operand_names(self) -> tuple[str, ...]:
        *matrices, last = super().operand_names
        return *matrices, *(["row_scales"] if self.in_fp8 else []), last

    def write(self, hooks: Hooks) -> Forms:
        root, a = hooks.group.root, hooks.group.operand("a")
        (batches, rows, columns), run = root.shape, 16 // root.dtype.itemsize
        itemsize = a.value.dtype.itemsize
        lanes = next(n for n in (run, 4, 2, 1) if columns % n == 0)
        self.format.write(hooks)
        hooks.constants(constant_b=not self.gathered, store_lanes=lanes)
        if self.gathered:
            hooks.filled()
        hooks.sizes(rows=rows, columns=columns, depth=a.value.shape[2])
        hooks.address("a", "a", "batch m k", 16 // itemsize)
        hooks.presence("has", "a", "batch m k", 16 // itemsize)

        def epilogue(i: Index, m: Index, n: Index) -> list[Scalar]:
            return hooks.epilogue((i, m, hooks.across(n, lanes, RESULT, RESULT)))

        reads = write_fetch(hooks, {"batch": batches, "m": rows, "n": columns}, lanes, epilogue)

        def by_warps(x: GemmTiling) -> Launch:
            return Launch("gemm", x.arguments, x.grid(*root.shape), x.threads, x.scratch)

        tiles = self.tiles
        if self.gathered and isinstance(tiles, GemmTiling):
            return Forms(by_warps(tiles), by_warps(tiles))
        portable = by_warps(
            warp_tiling(PORTABLE, self.multiprocessors, self.format, tiles.rows * 4)
        )
        if isinstance(tiles, GemmTiling):
            return Forms(by_warps(tiles), portable)
        hooks.sizes(a_start=a.start() // (16 // itemsize))
        buffer, strides = hooks.out.arguments.pointers.index(hooks.pointers["a"]), a.strides()
        assert strides
        halves = ix.upper(a.value.shape[2]) * itemsize // 2  # which a tensor map counts in
        matrix = TensorMap(
            buffer, halves, rows, itemsize * strides[1], tiles.rows // tiles.cluster[1]
        )
        arguments = tiles.arguments(CHUNK // lanes * sum(n for _, n in reads))
        shape = tiles.grid(rows), tiles.threads, tiles.scratch
        cluster = (2, 1, 1) if 2 in tiles.cluster else None
        return Forms(Launch("strip_gemm", arguments, *shape, cluster, 1, (matrix,)), portable)


def select_in_strips(value: Value, arch: str, units: int, layouts: Layouts) -> Value:
    source, rows = format_of(value), ix.upper(value.shape[1])
    a, bias = value.inputs[0], value.inputs[1 + len(source.parts) :]
    format, b = in_strips(value, source, layouts)
    if rows <= RANGES[-1]:
        op = FewRowsGemm(format, arch, units, next(n for n in RANGES if n >= rows))
        return with_bias(value, replace(value, op=op, inputs=(a, b)), *bias)
    in_fp8 = multiplies_in_fp8(value, arch)
    a, *row_scales = rounded_rows(a) if in_fp8 else [layouts.ensure(a, _is_matrix)]
    tiles, inputs = strip_tiling(arch, units, format, in_fp8, rows), (a, b, *row_scales, *bias)
    return replace(value, op=StripGemm(format, tiles, units, in_fp8), inputs=inputs)


def select_gathered_in_strips(
    value: Value, arch: str, units: int, layouts: Layouts
) -> Value | None:
    """If its matrices are known, and are whole strips."""
    assert isinstance(value.op, GatheredMatmul)
    (a, weight, *_, chosen), (batches, rows, columns) = value.inputs, value.shape
    if value.dtype not in FLOATS or not is_known(weight) or columns % STRIP or a.shape[2] % CHUNK:
        return None
    format, b = in_strips(value, value.op.format, layouts)
    if rows != 1:
        tiles = warp_tiling(PORTABLE, units, format, ix.upper(rows))
        inputs = layouts.ensure(a, _is_matrix), b, chosen
        return replace(value, op=StripGemm(format, tiles, units, gathered=True), inputs=inputs)
    op = FewRowsGemm(format, arch, max(units // max(ix.lower(batches), 1), 1), 1, gathered=True)
    inputs, shape = (reshape(a, (1, batches, a.shape[2])), b, chosen), (1, batches, columns)
    return reshape(replace(value, op=op, inputs=inputs, shape=shape, order=()), value.shape)
