"""Kernels for CUDA. Every one waits for its predecessor by itself, so it can be launched early."""

from fuseline.backends.arguments import Arguments, Pointer
from fuseline.backends.backend import Backend, kernel_step
from fuseline.backends.cuda.decode import DecodeAttention, Gemv
from fuseline.backends.cuda.launch import WAIT
from fuseline.backends.cuda.libraries import LibraryConv, LibraryGemm, library_step, match_epilogue
from fuseline.backends.cuda.templates import Chooser, FlashAttention, TiledGemm
from fuseline.backends.gpu_loops import write_loops
from fuseline.backends.hooks import Hooks
from fuseline.backends.nest import Nest
from fuseline.backends.render import Dialect, Renderer
from fuseline.backends.sources import named
from fuseline.backends.syntax import c_type
from fuseline.fusion.group import Group
from fuseline.ir.graph import Graph, Value
from fuseline.kernels.attention import Attention
from fuseline.kernels.convolution import Conv
from fuseline.kernels.quantized import QuantizedMatmul
from fuseline.program.flat import Json
from fuseline.program.storage import Storage

OwnTemplate = TiledGemm | Gemv | FlashAttention | DecodeAttention

_DIALECT = Dialect(unroll="#pragma unroll", aligned=True, assume="__builtin_assume")


def _pointer_type(pointer: Pointer) -> str:
    return f"{'const ' * (pointer.access == 'r')}{c_type(pointer.dtype)}*"


def _function(arguments: Arguments, attributes: str, lines: list[str]) -> str:
    # No pointer is __restrict__, not even an output: the compiler would conclude that the inputs
    # never change, and move their loads before the wait.
    pointers = (f"{_pointer_type(x)} {x.name}" for x in arguments.pointers)
    parameters = ", ".join([*pointers, *(f"int64_t {x.name}_" for x in arguments.symbols)])
    head = f'extern "C" __global__ void {attributes} NAME({parameters}) {{'
    return "\n".join([head, *(f"  {line}" for line in lines), "}", ""])


class CudaBackend(Backend):
    target = "cuda"
    folder = "cuda_kernels"

    def __init__(self, arch: str, units: int) -> None:
        super().__init__(arch)
        self._chooser = Chooser(arch, units, self.layouts)

    def place(self, value: Value) -> Value:
        if isinstance(value.op, Attention):
            return self._chooser.attention(value)
        if isinstance(value.op, Conv):
            return self._chooser.conv(value)
        if isinstance(value.op, QuantizedMatmul):
            return self._chooser.quantized(value)
        return self._chooser.matmul(value)

    def accepts(self, group: Group, callers: set[Value]) -> bool:
        if not isinstance(group.root.op, LibraryGemm | LibraryConv):
            return True
        epilogue = match_epilogue(group)
        return epilogue is not None and callers.isdisjoint([epilogue.target, epilogue.residual])

    def lower(self, graph: Graph) -> list[Json]:
        steps = super().lower(graph)
        # State may be read before a wait, so the call that wrote it must be over by then.
        return [
            {**x, "dependent": False} if x is steps[0] and "dependent" in x else x for x in steps
        ]

    def step(self, group: Group, storage: Storage) -> Json:
        op, arguments = group.root.op, Arguments(storage)
        if isinstance(op, LibraryGemm | LibraryConv):
            return library_step(group, storage)
        if isinstance(op, OwnTemplate):
            return {**_template_step(group, op, arguments), "dependent": True}
        return {**_loop_step(group, arguments), "dependent": True}


def _loop_step(group: Group, arguments: Arguments) -> Json:
    nest = Nest.of(group, arguments)
    out = Renderer(_DIALECT, arguments)
    launch = write_loops(out, nest, WAIT)
    head = [
        "fl::launch_dependents();",
        *["__shared__ int64_t scratch[32];"] * launch.shares_block,
        *(f"const {c_type(out.index_type)} {x.name} = {x.name}_;" for x in arguments.symbols),
        "const int block = blockIdx.x, worker = threadIdx.x;",
    ]
    source = _function(arguments, f"__launch_bounds__({launch.threads})", head + out.lines)
    return kernel_step(
        named(group, source, "prelude.cuh"), arguments, (launch.blocks,), launch.threads
    )


def _template_step(group: Group, op: OwnTemplate, arguments: Arguments) -> Json:
    hooks = Hooks(group, arguments, _DIALECT)
    launch, index_type = op.write(hooks), c_type(hooks.out.index_type)
    members = {f"{_pointer_type(x)} {x.name}": x.name for x in arguments.pointers}
    members |= {f"{index_type} {x.name}": f"{index_type}({x.name}_)" for x in arguments.symbols}
    attributes = f"__launch_bounds__({launch.threads})"
    attributes += f" __cluster_dims__{launch.cluster}" if launch.cluster else ""
    call = [
        f"const NAME_op op{{{', '.join(members.values())}}};",
        f"fl::{launch.template}<NAME_op, {', '.join(map(str, launch.arguments))}>(op);",
    ]
    source = hooks.struct(list(members)) + _function(arguments, attributes, call)
    kernel = named(group, source, f"{launch.template}.cuh")
    return kernel_step(kernel, arguments, launch.grid, launch.threads, launch.scratch)
