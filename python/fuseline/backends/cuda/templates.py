"""CUDA's templates for products and attention, and the hooks that each is given."""

from dataclasses import dataclass

from fuseline.backends.backend import Placed, PlacedAttention
from fuseline.backends.cuda.launch import Forms, Launch, write_fetch
from fuseline.backends.cuda.tiling import AttentionTiling, GemmTiling
from fuseline.backends.cuda.warpgroup_tiling import PackedTiling, WarpgroupTiling
from fuseline.backends.gpu_templates import CHUNK, write_attention, write_gemm_operands
from fuseline.backends.hooks import Hooks
from fuseline.backends.syntax import literal
from fuseline.fusion.group import RESULT
from fuseline.ir import scalar as sc
from fuseline.ir.build import at
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Constant, Value
from fuseline.ir.index import Index, upper
from fuseline.ir.scalar import Scalar

_SECTOR = 16  # elements


def _moments(product: Value) -> tuple[Scalar, Scalar]:
    mean, factor = (sc.hook(name, DType.FLOAT32, product.axes[:2]) for name in ("mean", "factor"))
    return mean, factor


def _write_two_parts(hooks: Hooks) -> None:
    batches, rows, columns = hooks.group.root.shape
    first, rest = (hooks.group.operands[n].value.shape[2] for n in (0, 2))
    hooks.sizes(batches=batches, rows=rows, columns=columns, depth=first + rest)
    for number, part in ((0, "first"), (2, "rest")):
        hooks.address(f"a_{part}", number, "batch m k", CHUNK)
        hooks.presence(f"has_{part}", number, "batch m k", CHUNK)
    for kind, name in ((hooks.address_type(0), "a"), ("bool", "has")):
        with hooks.method(f"{kind} {name}", {"batch": batches, "m": rows, "k": first + rest}):
            choices = f"{name}_first(batch, m, k) : {name}_rest(batch, m, k - {first})"
            hooks.out.line(f"return k < {first} ? {choices};")
    hooks.address("b", 1, "batch n k", CHUNK)


def _product_launch(
    template: str,
    arguments: tuple[int, ...],
    tiles: GemmTiling | WarpgroupTiling | PackedTiling,
    shape: tuple[Index, Index, Index],
) -> Launch:
    cluster = (tiles.split, 1, 1) if tiles.split > 1 else None
    return Launch(template, arguments, tiles.grid(*shape), tiles.threads, tiles.scratch, cluster)


@dataclass(frozen=True)
class TiledGemm(Placed):
    """For warpgroups, its second operand is packed, and goes by batch, slab and band."""

    tiles: GemmTiling | WarpgroupTiling
    epsilon: float = 0  # of a folded layer norm. Then the weight's sums and the moments follow it.
    measures: bool = False  # whether its last store is of the moments of that value's bands
    continues: bool = False  # whether the third operand is the rest of the first one's depth

    def flops(self, value: Value) -> Index:
        rest = value.inputs[2].shape[2] if self.continues else 0
        return 2 * value.size * (value.inputs[0].shape[2] + rest)

    def side_store(self, value: Value, side: Value) -> tuple[Scalar, Scalar, Scalar]:
        column = value.axes[2]
        moment = sc.where(sc.below(column, 1), *_moments(value))
        return at(side, *value.axes), moment, sc.below(column, 2)

    def _normalise(self, hooks: Hooks) -> None:
        out, root, operand = hooks.out, hooks.group.root, hooks.group.operands[2]
        (total,) = out.arguments.lower([at(operand.base, root.axes[2])])
        result, (mean, factor) = sc.hook(RESULT, DType.FLOAT32, root.axes), _moments(root)
        hooks.writes = sc.rewrite(hooks.writes, known={result: (result - mean * total) * factor})
        hooks.constants(bands=upper(hooks.group.operands[3].value.shape[2]))
        hooks.address("moments", 3, "batch m band")
        out.hooks.update(mean=f"{RESULT}.mean", factor=f"{RESULT}.factor")
        out.line(f"static constexpr float epsilon = {literal(self.epsilon, DType.FLOAT32).code};")

    def write(self, hooks: Hooks) -> Forms:
        batches, rows, columns = hooks.group.root.shape
        b, tiles = hooks.group.operands[1], self.tiles
        if isinstance(tiles, GemmTiling):
            bits, lanes = tiles.bits, next(n for n in (8, 4, 2, 1) if columns % n == 0)
        else:
            bits, lanes = 0, tiles.lanes(upper(columns))
        hooks.constants(constant_b=isinstance(b.base.op, Constant), store_lanes=lanes)
        if bits:
            hooks.constants(bits=bits)
        if self.epsilon:
            self._normalise(hooks)
        if self.continues:
            _write_two_parts(hooks)
        else:
            write_gemm_operands(hooks, bits, CHUNK, CHUNK)

        def epilogue(i: Index, m: Index, n: Index) -> list[Scalar]:
            return hooks.epilogue((i, m, hooks.across(n, lanes, RESULT, RESULT)))

        sizes = {"batch": batches, "m": rows, "n": columns}
        sums = f"fl::Normalised<{lanes}>" * bool(self.epsilon)
        reads = write_fetch(hooks, sizes, lanes, epilogue, sums, returns_last=self.measures)
        if self.measures:
            with hooks.method("float* measured", sizes) as point:
                last = hooks.epilogue(point)[-1]
                hooks.out.line(f"return {hooks.out.address(last.attr, last.indices[0])};")
        shape = batches, rows, columns
        if isinstance(tiles, GemmTiling):
            native, portable = (
                _product_launch("gemm", x.arguments, x, shape) for x in (tiles, tiles.portable())
            )
            return Forms(native, portable)
        hooks.constants(scattered=not hooks.group.operands[0].has_runs(_SECTOR, _SECTOR))
        by_row = sum(n for x, n in reads if any(var.name == "m" for var in x.vars))
        arguments = tiles.arguments(lanes, sum(n for _, n in reads) - by_row, by_row)
        packed = tiles.portable()
        return Forms(
            _product_launch("warpgroup_gemm", arguments, tiles, shape)._replace(resident=1),
            _product_launch("packed_gemm", packed.arguments, packed, shape),
        )


@dataclass(frozen=True)
class FlashAttention(PlacedAttention):
    tiles: AttentionTiling

    def write(self, hooks: Hooks) -> Forms:
        write_attention(hooks, self.attention, 2)

        def launch(tiles: AttentionTiling) -> Launch:
            grid = tiles.grid(*hooks.group.operands[0].value.shape[:3])
            shape = grid, tiles.threads, tiles.scratch
            # Left alone, ptxas starves the main loop of registers to speed up `redo_queries`.
            resident = 65536 // (tiles.threads * tiles.registers)
            return Launch("attention", tiles.arguments, *shape, resident=resident)

        return Forms(launch(self.tiles), launch(self.tiles.portable()))
