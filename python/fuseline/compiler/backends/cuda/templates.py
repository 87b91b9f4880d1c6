"""CUDA's templates for products, and the hooks that each is given."""

from dataclasses import dataclass

from fuseline.compiler.backends.cuda.launch import Forms, write_fetch
from fuseline.compiler.backends.cuda.tiling import GemmTiling
from fuseline.compiler.backends.cuda.warpgroup_tiling import PackedTiling, WarpgroupTiling
from fuseline.compiler.backends.gpu_templates import Launch, write_gemm_operands
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.syntax import lanes_type, literal
from fuseline.compiler.backends.target import SelectedMatmul
from fuseline.compiler.fusion.group import RESULT
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Constant, Value
from fuseline.compiler.ir.index import Index, upper
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.spatial_moments import patch_width

_SECTOR = 16  # elements
_CACHED_BYTES = 20 << 20  # of a weight, which stays in L2 from one row of tiles to the next
BAND_MOMENTS = "band_moments"  # a result of a product: of the rows that its epilogue stores
PATCH_MOMENTS = "patch_moments"  # the same, over several rows and few columns


def _run(hooks: Hooks) -> int:
    """The elements that one copy brings."""
    return 16 // hooks.group.root.dtype.itemsize


def _moments(product: Value) -> tuple[Scalar, Scalar]:
    mean, factor = (sc.hook(name, DType.FLOAT32, product.axes[:2]) for name in ("mean", "factor"))
    return mean, factor


def _product_launch(
    template: str,
    arguments: tuple[int, ...],
    tiles: GemmTiling | WarpgroupTiling | PackedTiling,
    shape: tuple[Index, Index, Index],
) -> Launch:
    cluster = (tiles.split, 1, 1) if tiles.split > 1 else None
    return Launch(template, arguments, tiles.grid(*shape), tiles.threads, tiles.scratch, cluster)


@dataclass(frozen=True)
class TiledGemm(SelectedMatmul):
    """For warpgroups, `b` is packed, and goes by batch, slab and band."""

    tiles: GemmTiling | WarpgroupTiling
    swaps = halves = True

    def _write_operands(self, hooks: Hooks) -> None:
        write_gemm_operands(hooks, self.format, _run(hooks), _run(hooks))

    def _sums_type(self, lanes: int) -> str:
        return lanes_type(DType.FLOAT32, lanes)

    def write(self, hooks: Hooks) -> Forms:
        batches, rows, columns = hooks.group.root.shape
        a, b = map(hooks.group.operand, "ab")
        if isinstance(tiles := self.tiles, GemmTiling):
            lanes = next(n for n in (_run(hooks), 4, 2, 1) if columns % n == 0)
        else:
            lanes = tiles.lanes(upper(columns))
        is_ready = isinstance(b.base.op, Constant) and not self.gathered
        hooks.constants(constant_b=is_ready, store_lanes=lanes)
        if self.gathered:
            hooks.filled()
        self._write_operands(hooks)

        def epilogue(i: Index, m: Index, n: Index) -> list[Scalar]:
            return hooks.epilogue((i, m, hooks.across(n, lanes, RESULT, RESULT)))

        sizes = {"batch": batches, "m": rows, "n": columns}
        moments = hooks.group.stores[-1]
        measures = moments.result in (BAND_MOMENTS, PATCH_MOMENTS)
        if moments.result == PATCH_MOMENTS:
            width = patch_width(moments.target, rows, columns)
            hooks.constants(patch_width=width, patches=upper(moments.target.shape[3]))
        sums = self._sums_type(lanes)
        reads = write_fetch(hooks, sizes, lanes, epilogue, sums, returns_last=measures)
        if measures:
            with hooks.method("float* measured", sizes) as point:
                last = hooks.epilogue(point)[-1]
                hooks.out.line(f"return {hooks.out.address(last.attr, last.indices[0])};")
        shape = batches, rows, columns
        if isinstance(tiles, GemmTiling):
            native, portable = (
                _product_launch("gemm", x.arguments, x, shape) for x in (tiles, tiles.portable())
            )
            return Forms(native, portable)
        is_wide = upper(columns) > upper(rows) and 2 * upper(b.value.size) > _CACHED_BYTES
        hooks.constants(scattered=not a.has_runs(_SECTOR, _SECTOR), rows_first=is_wide)
        by_row = sum(n for x, n in reads if any(var.name == "m" for var in x.vars))
        arguments = tiles.arguments(lanes, sum(n for _, n in reads) - by_row, by_row)
        packed = tiles.portable()
        return Forms(
            _product_launch("warpgroup_gemm", arguments, tiles, shape)._replace(resident=1),
            _product_launch("packed_gemm", packed.arguments, packed, shape),
        )


@dataclass(frozen=True)
class SummedGemm(TiledGemm):
    """`a` and `a_rest` are the two parts of the depth."""

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", "b", "a_rest", "bias"

    def flops(self, value: Value) -> Index:
        return super().flops(value) + 2 * value.size * self.operands(value)["a_rest"].shape[2]

    def _write_operands(self, hooks: Hooks) -> None:
        batches, rows, columns = hooks.group.root.shape
        first, rest = (hooks.group.operand(name).value.shape[2] for name in ("a", "a_rest"))
        hooks.sizes(batches=batches, rows=rows, columns=columns, depth=first + rest)
        for operand, part in (("a", "first"), ("a_rest", "rest")):
            hooks.address(f"a_{part}", operand, "batch m k", _run(hooks))
            hooks.presence(f"has_{part}", operand, "batch m k", _run(hooks))
        for kind, name in ((hooks.address_type("a"), "a"), ("bool", "has")):
            with hooks.method(f"{kind} {name}", {"batch": batches, "m": rows, "k": first + rest}):
                choices = f"{name}_first(batch, m, k) : {name}_rest(batch, m, k - {first})"
                hooks.out.line(f"return k < {first} ? {choices};")
        hooks.address("b", "b", "batch n k", _run(hooks))


@dataclass(frozen=True)
class NormalisingGemm(TiledGemm):
    """A layer norm of `a` and then a product. Its extra result is each row's mean and factor."""

    epsilon: float
    centred: bool  # or else it is an RMS norm

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", "b", "b_sums", BAND_MOMENTS, "bias"

    def extra_store(self, value: Value, extra: Value) -> tuple[Scalar, Scalar, Scalar]:
        column = value.axes[2]
        moment = sc.where(sc.below(column, 1), *_moments(value))
        return at(extra, *value.axes), moment, sc.below(column, 2)

    def _sums_type(self, lanes: int) -> str:
        return f"fl::Normalised<{lanes}>"

    def _write_operands(self, hooks: Hooks) -> None:
        out, group, root = hooks.out, hooks.group, hooks.group.root
        (total,) = out.arguments.lower([at(group.operand("b_sums").base, root.axes[2])])
        result, (mean, factor) = sc.hook(RESULT, DType.FLOAT32, root.axes), _moments(root)
        hooks.writes = sc.rewrite(hooks.writes, known={result: (result - mean * total) * factor})
        hooks.constants(bands=upper(group.operand(BAND_MOMENTS).value.shape[2]))
        hooks.constants(centred=int(self.centred))
        hooks.address("moments", BAND_MOMENTS, "batch m band")
        out.hooks.update(mean=f"{RESULT}.mean", factor=f"{RESULT}.factor")
        out.line(f"static constexpr float epsilon = {literal(self.epsilon, DType.FLOAT32).code};")
        super()._write_operands(hooks)
