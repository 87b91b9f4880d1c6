"""Kernels for Metal. The runtime has no Metal device yet, and every template becomes loops."""

from fuseline.backends.arguments import Arguments
from fuseline.backends.backend import Backend, as_loops, kernel_step
from fuseline.backends.gpu_loops import write_loops
from fuseline.backends.nest import Nest
from fuseline.backends.render import Dialect, Renderer
from fuseline.backends.sources import named
from fuseline.backends.syntax import c_type
from fuseline.errors import FuselineError
from fuseline.fusion.group import Group
from fuseline.ir import scalar as sc
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Value
from fuseline.program.flat import Json
from fuseline.program.storage import Storage

_DIALECT = Dialect(unroll="#pragma unroll", aligned=False)


class MetalBackend(Backend):
    target = "metal"
    folder = "metal_kernels"

    def place(self, value: Value) -> Value:
        return as_loops(value)

    def step(self, group: Group, storage: Storage) -> Json:
        if any(node.dtype is DType.FLOAT64 for node in sc.walk(group.expressions())):
            raise FuselineError(f"cannot compile {group.root.origin}: Metal has no float64.")
        arguments = Arguments(storage)
        nest = Nest.of(group, arguments)
        out = Renderer(_DIALECT, arguments)
        launch = write_loops(out, nest, wait="")
        buffers = [
            f"device {'const ' * (x.access == 'r')}{c_type(x.dtype)}* {x.name}"
            for x in arguments.pointers
        ] + ["constant int64_t* sizes"] * bool(arguments.symbols)
        parameters = [
            *(f"{declaration} [[buffer({n})]]" for n, declaration in enumerate(buffers)),
            "uint group_index [[threadgroup_position_in_grid]]",
            "uint thread_index [[thread_position_in_threadgroup]]",
        ]
        index_type = c_type(out.index_type)
        head = [
            *["threadgroup int64_t words[32];", "const fl::Team scratch{words, thread_index};"]
            * launch.shares_block,
            *(
                f"const {index_type} {x.name} = {index_type}(sizes[{n}]);"
                for n, x in enumerate(arguments.symbols)
            ),
            "const int block = int(group_index), worker = int(thread_index);",
        ]
        lines = [
            f"kernel void NAME({', '.join(parameters)}) {{",
            *(f"  {x}" for x in head + out.lines),
            "}",
            "",
        ]
        kernel = named(group, "\n".join(lines), "prelude.metal")
        return kernel_step(kernel, arguments, (launch.blocks,), launch.threads)
