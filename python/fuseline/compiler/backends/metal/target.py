"""Kernels for Metal. They stay source until a Mac loads them."""

from collections.abc import Iterable
from typing import ClassVar

from fuseline.compiler.backends.arguments import Arguments, Pointer
from fuseline.compiler.backends.gpu_loops import write_loops
from fuseline.compiler.backends.gpu_streaming import TileScan, TileSort, select_streaming
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.metal.selectors import (
    MetalAttention,
    MetalConv,
    MetalGatheredMatmul,
    MetalMatmul,
)
from fuseline.compiler.backends.metal.templates import (
    DecodeAttention,
    FlashAttention,
    Gemm,
    Gemv,
)
from fuseline.compiler.backends.nest import Nest
from fuseline.compiler.backends.render import Dialect, Renderer
from fuseline.compiler.backends.sources import module_source, named
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.backends.target import Frame, Target, kernel_step
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Origin, Value
from fuseline.compiler.ir.index import Shape
from fuseline.compiler.memory.storage import Storage
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.matmul import Matmul
from fuseline.errors import FuselineError
from fuseline.format.steps import Kernel, LaunchSizes, Step

OwnTemplate = Gemm | Gemv | FlashAttention | DecodeAttention | TileSort | TileScan

_DIALECT = Dialect(unroll="#pragma unroll", aligned=False, space="device ", static="FL_CONSTANT")
_SLOTS = 31


def _refuse_float64(origin: Origin, dtypes: Iterable[DType]) -> None:
    if DType.FLOAT64 in dtypes:
        raise FuselineError(
            f"cannot compile {str(origin) or 'an input or a result'}: Metal has no float64."
            ' Convert it to float32, or use device="cpu".'
        )


def _declaration(pointer: Pointer) -> str:
    return f"device {'const ' * (pointer.access == 'r')}{c_type(pointer.dtype)}* {pointer.name}"


def _function(name: str, out: Renderer, lines: list[str]) -> str:
    arguments, kind = out.arguments, c_type(out.index_type)
    buffers = [*map(_declaration, arguments.pointers)]
    buffers += ["constant int64_t* sizes"] if arguments.symbols else []
    parameters = [
        *(f"{declaration} [[buffer({n})]]" for n, declaration in enumerate(buffers)),
        "uint3 block_index [[threadgroup_position_in_grid]]",
        "uint thread_index [[thread_index_in_threadgroup]]",
    ]
    sizes = (
        f"const {kind} {x.name} = {kind}(sizes[{n}]);" for n, x in enumerate(arguments.symbols)
    )
    head = f"kernel void {name}({', '.join(parameters)}) {{"
    return "\n".join([head, *(f"  {line}" for line in (*sizes, *lines)), "}", ""])


class MetalTarget(Target):
    name, language, dialect = "metal", "metal", _DIALECT
    folder = "metal_kernels"
    selectors: ClassVar = {
        Matmul: MetalMatmul,
        GatheredMatmul: MetalGatheredMatmul,
        Conv: MetalConv,
        Attention: MetalAttention,
    }
    lacks = (DType.FLOAT64,)
    dispatch_work = 1 << 24
    most_buffers = _SLOTS - 2  # the range flag and the sizes take one each

    def select(self, value: Value) -> Value:
        _refuse_float64(value.origin, [value.dtype])
        return super().select(value)

    def select_streaming(self, value: Value) -> Value:
        return select_streaming(value)

    def frame(self, hooks: Hooks, grid: Shape, threads: int) -> Frame:
        _refuse_float64(hooks.group.origin, (x.dtype for x in hooks.out.arguments.pointers))
        place = ", ".join(f"block_{x} = block_index.{x}" for x in "xyz")
        lines = [f"const int64_t {place};", "const int worker = int(thread_index);"]
        return Frame(
            lambda name, body: _hooked(hooks, name, "out", lines + body),
            "prelude.metal",
            LaunchSizes.of(grid, threads),
        )

    def step(self, group: Group, storage: Storage) -> Step:
        expressions = group.expressions() + (group.prologue.expressions() if group.prologue else [])
        wide = (value.origin for value in group.members if value.dtype is DType.FLOAT64)
        _refuse_float64(next(wide, group.origin), (node.dtype for node in sc.walk(expressions)))
        op, arguments = group.root.op, Arguments(storage)
        if isinstance(op, OwnTemplate):
            return _template_step(group, op, arguments)
        return _loop_step(group, arguments)

    def bundle(self, kernels: list[Kernel]) -> dict[str, list[Kernel]]:
        """One library, since each costs a run of the compiler over its standard headers."""
        return {module_source(self.folder, kernels): kernels} if kernels else {}


def _loop_step(group: Group, arguments: Arguments) -> Step:
    nest = Nest.of(group, arguments)
    out = Renderer(_DIALECT, arguments)
    launch = write_loops(out, nest, wait="")
    head = ["const int block = int(block_index.x), worker = int(thread_index);"]
    if launch.shares_block:
        head += ["threadgroup int64_t words[32];", "const fl::Team scratch{words, worker};"]
    kernel = named(group, lambda name: _function(name, out, head + out.lines), "prelude.metal")
    return kernel_step(kernel, arguments, LaunchSizes.of((launch.blocks,), launch.threads))


def _hooked(hooks: Hooks, name: str, variable: str, lines: list[str]) -> str:
    """The struct of the hooks, and a kernel that has one in this variable."""
    arguments = hooks.out.arguments
    members = {_declaration(x): x.name for x in arguments.pointers}
    members |= {f"{c_type(hooks.out.index_type)} {x.name}": x.name for x in arguments.symbols}
    first = f"const {name}_op {variable}{{{', '.join(members.values())}}};"
    return hooks.struct(name, list(members)) + _function(name, hooks.out, [first, *lines])


def _template_step(group: Group, op: OwnTemplate, arguments: Arguments) -> Step:
    hooks = Hooks(group, arguments, _DIALECT)
    launch = op.write(hooks)
    template = launch.template.title().replace("_", "")

    def source(name: str) -> str:
        parameters = ", ".join([f"{name}_op", *map(str, launch.arguments)])
        call = [
            f"using Kernel = fl::{template}<{parameters}>;",
            "threadgroup Kernel::Word shared[Kernel::words];",
            "Kernel::run(op, shared, block_index, int(thread_index));",
        ]
        return _hooked(hooks, name, "op", call)

    sizes = LaunchSizes.of(launch.grid, launch.threads)
    return kernel_step(named(group, source, f"{launch.template}.metal"), arguments, sizes)
