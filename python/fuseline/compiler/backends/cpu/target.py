"""Kernels for the CPU."""

import os
from typing import ClassVar

from fuseline.compiler.backends.arguments import Arguments
from fuseline.compiler.backends.cpu import streaming, templates
from fuseline.compiler.backends.cpu.integer_gemm import IntegerGemm, RoundRows
from fuseline.compiler.backends.cpu.loops import write_loops
from fuseline.compiler.backends.cpu.selectors import CpuAttention, CpuConv, CpuMatmul
from fuseline.compiler.backends.cpu.tiling import float_lanes
from fuseline.compiler.backends.cpu.winograd import Winograd
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.nest import Nest
from fuseline.compiler.backends.render import Dialect, Renderer
from fuseline.compiler.backends.sources import module_source, named
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.backends.target import Frame, Target, kernel_step
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Shape, product
from fuseline.compiler.memory.storage import Storage
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.matmul import Matmul
from fuseline.format.steps import Kernel, LaunchSizes, Step

OwnTemplate = (
    templates.PackedGemm
    | IntegerGemm
    | RoundRows
    | templates.BlockedAttention
    | Winograd
    | streaming.RowSort
    | streaming.LineScan
    | streaming.DirectAccumulate
)

_DIALECT = Dialect(unroll="", aligned=False, wide_indices=True, masks=True, jams=True)
_SIGNATURE = (
    "void* const* buffers, const int64_t* scalars, int64_t begin, int64_t end, void* scratch"
)
_KERNELS_PER_MODULE = 6  # fewer would not repay parsing the headers again


def _parameters(arguments: Arguments) -> dict[str, str]:
    """The declaration of each parameter, and where its value is."""
    found = {}
    for n, pointer in enumerate(arguments.pointers):
        kind = f"{'const ' * (pointer.access == 'r')}{c_type(pointer.dtype)}*"
        found[f"{kind} __restrict {pointer.name}"] = f"static_cast<{kind}>(buffers[{n}])"
    return found | {f"int64_t {x.name}": f"scalars[{n}]" for n, x in enumerate(arguments.symbols)}


def _function(name: str, lines: list[str]) -> str:
    head = f'extern "C" void {name}({_SIGNATURE}) {{'
    return "\n".join([head, *(f"  {line}" for line in lines), "}", ""])


def _hooked(hooks: Hooks, name: str, variable: str, lines: list[str]) -> str:
    """The struct of the hooks, and a kernel that has one in this variable."""
    parameters = _parameters(hooks.out.arguments)
    first = f"const {name}_op {variable}{{{', '.join(parameters.values())}}};"
    return hooks.struct(name, list(parameters)) + _function(name, [first, *lines])


class CpuTarget(Target):
    name, language, dialect = "cpu", "cpp", _DIALECT
    folder = "cpu_kernels"
    selectors: ClassVar = {
        Matmul: CpuMatmul,
        GatheredMatmul: CpuMatmul,
        Conv: CpuConv,
        Attention: CpuAttention,
    }

    def frame(self, hooks: Hooks, grid: Shape, threads: int) -> Frame:
        hooks.sizes(across=grid[0], down=grid[1])

        def source(name: str, body: list[str]) -> str:
            lines = [
                "const int worker = 0;",
                "const auto block = [&](int64_t block_x, int64_t block_y, int64_t block_z) {",
                *(f"  {line}" for line in body),
                "};",
                "for (int64_t task = begin; task < end; ++task) {",
                "  const int64_t row = task / out.across();",
                "  block(task % out.across(), row % out.down(), row / out.down());",
                "}",
            ]
            return _hooked(hooks, name, "out", lines)

        return Frame(source, "math.hpp", LaunchSizes.of((product(grid),)))

    def select_streaming(self, value: Value) -> Value:
        return streaming.select_streaming(value)

    def step(self, group: Group, storage: Storage) -> Step:
        arguments, lanes, op = Arguments(storage), float_lanes(self.arch), group.root.op
        if not isinstance(op, OwnTemplate):
            nest = Nest.of(group, arguments)
            out = Renderer(_DIALECT, arguments)
            tasks = write_loops(out, nest, lanes)
            head = [f"{name} = {value};" for name, value in _parameters(arguments).items()]
            kernel = named(group, lambda name: _function(name, head + out.lines), "math.hpp")
            return kernel_step(kernel, arguments, LaunchSizes.of((tasks,)))
        hooks = Hooks(group, arguments, _DIALECT)
        template, given, tasks, scratch = op.write(hooks, lanes)
        tiles = ", ".join(map(str, given))

        def source(name: str) -> str:
            call = f"fl::{template}<{name}_op, {tiles}>(op, begin, end, scratch);"
            return _hooked(hooks, name, "op", [call])

        sizes = LaunchSizes.of((tasks,), scratch=scratch)
        return kernel_step(named(group, source, f"{template}.hpp"), arguments, sizes)

    def bundle(self, kernels: list[Kernel]) -> dict[str, list[Kernel]]:
        count = min(-(-len(kernels) // _KERNELS_PER_MODULE), os.cpu_count() or 1)
        modules = (kernels[n::count] for n in range(count))
        prelude = Kernel("", "", "math.hpp")
        return {module_source(self.folder, [prelude, *module]): module for module in modules}
