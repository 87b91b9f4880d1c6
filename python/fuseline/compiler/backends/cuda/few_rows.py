"""The product of a few rows with weights in strips, and the hooks that it is given."""

from dataclasses import dataclass
from functools import partial

from fuseline.compiler.backends.cuda.few_rows_tiling import (
    HALF_BYTES,
    WARPS,
    FewRowsTiling,
    Work,
    few_rows_tiling,
    prologue_team,
)
from fuseline.compiler.backends.cuda.launch import IF_PORTABLE, WAIT, Forms, write_fetch
from fuseline.compiler.backends.cuda.strips import STRIP, Strips
from fuseline.compiler.backends.cuda.tiling import PORTABLE
from fuseline.compiler.backends.gpu_loops import WARP, write_block_row
from fuseline.compiler.backends.gpu_templates import (
    CHUNK,
    Launch,
    unit_epilogue,
    units_of,
    write_columns,
    write_prologue,
)
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.nest import Nest
from fuseline.compiler.backends.target import SelectedMatmul
from fuseline.compiler.fusion.few_rows import FewRowProduct, is_interleaved, row_axis
from fuseline.compiler.fusion.heads import head_size, local_arrays
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.graph import Scratch, Value
from fuseline.compiler.ir.operand import Operand


def _write_heads(hooks: Hooks) -> None:
    """Each stage is a row of a loop, for the heads that it covers."""
    out, group = hooks.out, hooks.group
    size, arrays = head_size(group), local_arrays(group)
    hooks.constants(head_size=size, locals=len(arrays))
    sizes = {"row": group.root.shape[1], "head": group.root.shape[2] // size}
    with hooks.method("void finish", sizes, "float* local") as (row, _):
        out.line(f"const int worker = threadIdx.x % {WARP};")
        for n, name in enumerate(arrays):
            out.line(f"float* {name} = local + {n * size};")
        for stage in group.stages:
            first, count = stage.hooks[0].attr, ix.product(x.extent for x in stage.outer)
            with out.block(f"if (uint32_t(head - {first}) < {count})"):
                own = [out.declare("own", count, f"head - {first}") for _ in stage.outer]
                placed = stage.substituted(ix.bind([row_axis(group), *stage.outer], [row, *own]))
                placed.outer = ()
                write_block_row(out, Nest.of(placed, out.arguments), "", WARP)
            out.line("__syncwarp();")


@dataclass(frozen=True)
class FewRowsGemm(SelectedMatmul, FewRowProduct):
    format: Strips
    arch: str
    multiprocessors: int  # for each row, if it is gathered
    rows: int  # the most that a block takes
    run, takes_heads = STRIP, True

    def reads_in_place(self, x: Operand) -> bool:
        return not x.is_padded and x.has_runs(x.value.shape[2], CHUNK)

    def write(self, hooks: Hooks) -> Forms:
        group, (units, span) = hooks.group, units_of(hooks)
        head, arrays = (head_size(group) // 16, local_arrays(group)) if group.stages else (0, [])
        tiles = ix.ceil_div(units * span, 2 * STRIP)
        work = Work(
            self.format, tiles, head, len(arrays), group.prologue is not None, self.gathered
        )
        native, portable = (
            few_rows_tiling(x, self.multiprocessors, work, self.rows) for x in (self.arch, PORTABLE)
        )
        self.format.write(hooks)
        hooks.sizes(rows=group.root.shape[1])
        write_columns(hooks)
        hooks.constants(interleaved=is_interleaved(group))
        if not group.prologue:
            with hooks.method("const T* x", {"row": group.root.shape[1]}) as (row,):
                hooks.give_address("a", (0, row))
        else:
            self._write_prologue(hooks, native, portable)
        if group.stages:
            _write_heads(hooks)
        else:
            sizes = {"row": group.root.shape[1], "unit": units}
            write_fetch(hooks, sizes, span, partial(unit_epilogue, hooks))

        def launch(tiles: FewRowsTiling) -> Launch:
            scratch = tiles.scratch(work)
            grid = tiles.blocks, group.root.shape[1] if self.gathered else 1
            shape = grid, WARP * tiles.warps, scratch, tiles.cluster(work)
            is_half = scratch <= HALF_BYTES and tiles.warps <= WARPS
            return Launch("few_rows", tiles.arguments, *shape, resident=2 if is_half else 1)

        return Forms(launch(native), launch(portable))

    def _write_prologue(self, hooks: Hooks, native: FewRowsTiling, portable: FewRowsTiling) -> None:
        out, root = hooks.out, hooks.group.root
        if not (native.resident and portable.resident):
            spilled = Value(Scratch(), (), root.inputs[0].shape[1:], root.dtype)
            name = out.arguments.pointer(spilled, "w").name
            out.line(f"FL_INLINE T* x(int row) const {{ return {name} + row * depth; }}")

        def by(team: int) -> None:
            hooks.constants(team=team)
            sizes = {"row": root.shape[1]}
            with hooks.method("void prologue", sizes, "T* x, fl::Team scratch") as (row,):
                write_prologue(hooks, row, f"threadIdx.x % {team}", WAIT, team)

        own, other = (
            min(prologue_team(self.format.depth), WARP * x.warps) for x in (native, portable)
        )
        if other != own:
            out.line(IF_PORTABLE)
            by(other)
            out.line("#else")
        by(own)
        if other != own:
            out.line("#endif")
