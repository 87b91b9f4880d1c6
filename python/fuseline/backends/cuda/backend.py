"""Kernels for CUDA. Each of ours waits for its predecessor by itself, to be launched early."""

from fuseline.backends.arguments import Arguments, Pointer
from fuseline.backends.backend import LIBRARY, Backend, kernel_step
from fuseline.backends.cuda.choice import Chooser
from fuseline.backends.cuda.decode import DecodeAttention, Gemv
from fuseline.backends.cuda.depthwise import Depthwise
from fuseline.backends.cuda.folded_norms import absorb_moments, fold_norms
from fuseline.backends.cuda.launch import IF_PORTABLE, WAIT, Launch
from fuseline.backends.cuda.libraries import LibraryConv, LibraryGemm, library_step, match_epilogue
from fuseline.backends.cuda.products import Product
from fuseline.backends.cuda.summed_products import join_summed_products
from fuseline.backends.cuda.templates import FlashAttention, TiledGemm
from fuseline.backends.gpu_loops import write_loops
from fuseline.backends.hooks import Hooks
from fuseline.backends.nest import Nest
from fuseline.backends.placing import is_tiled
from fuseline.backends.render import Dialect, Renderer
from fuseline.backends.sources import named
from fuseline.backends.syntax import c_type
from fuseline.fusion.group import Group
from fuseline.ir.graph import Graph, Value
from fuseline.ir.index import Shape
from fuseline.program.flat import Json
from fuseline.program.storage import Storage

OwnTemplate = TiledGemm | Gemv | Depthwise | FlashAttention | DecodeAttention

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
    target, language, dialect = "cuda", "cuda", _DIALECT
    folder = "cuda_kernels"
    has_branches = True

    def __init__(self, arch: str, units: int) -> None:
        super().__init__(arch)
        self.chooser = Chooser(arch, units, self.layouts)

    def frame(
        self, hooks: Hooks, body: list[str], grid: Shape, threads: int
    ) -> tuple[str, str, Shape]:
        place = ", ".join(f"block_{x} = blockIdx.{x}" for x in "xyz")
        lines = [f"const int64_t {place};", "const int worker = threadIdx.x;", *body]
        function = _hooked(hooks, "out", f"__launch_bounds__({threads})", lines)
        return _struct(hooks) + function, "prelude.cuh", grid

    def accepts(self, group: Group, callers: set[Value]) -> bool:
        if not isinstance(group.root.op, LibraryGemm | LibraryConv):
            return True
        epilogue = match_epilogue(group)
        return epilogue is not None and callers.isdisjoint([epilogue.target, epilogue.residual])

    def _in_tiles(self, value: Value) -> Value | None:
        way = self.chooser.products.way(Product.of(value)) if is_tiled(value) else LIBRARY
        return None if way == LIBRARY else self.chooser.matmul(value, way)

    def survey(self, graph: Graph) -> None:
        self.chooser.products.survey(graph, shares_all=self.shares_weights)

    def place_all(self, graph: Graph) -> None:
        if not self.shares_weights:
            join_summed_products(graph, self._in_tiles)
            fold_norms(graph, self.chooser.products, self.chosen)
        super().place_all(graph)
        graph.transform(self.chooser.products.mend)

    def lower(self, graph: Graph, repeats: int = 1) -> list[Json]:
        steps = super().lower(graph, repeats)
        # State may be read before a wait, so the call that wrote it must be over by then.
        if steps and "dependent" in steps[0]:
            steps[0] = {**steps[0], "dependent": False}
        return steps

    def regroup(self, groups: list[Group]) -> list[Group]:
        return absorb_moments(groups)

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


def _members(hooks: Hooks) -> dict[str, str]:
    """The declaration of each of the struct's data, and its value."""
    arguments, index_type = hooks.out.arguments, c_type(hooks.out.index_type)
    members = {f"{_pointer_type(x)} {x.name}": x.name for x in arguments.pointers}
    return members | {
        f"{index_type} {x.name}": f"{index_type}({x.name}_)" for x in arguments.symbols
    }


def _struct(hooks: Hooks) -> str:
    return hooks.struct(list(_members(hooks)))


def _hooked(hooks: Hooks, name: str, attributes: str, lines: list[str]) -> str:
    """A kernel that has the struct of the hooks by this name."""
    first = f"const NAME_op {name}{{{', '.join(_members(hooks).values())}}};"
    return _function(hooks.out.arguments, attributes, [first, *lines])


def _template_kernel(hooks: Hooks, launch: Launch) -> str:
    attributes = (
        f"__launch_bounds__({launch.threads}{f', {launch.resident}' * bool(launch.resident)})"
    )
    attributes += f" __cluster_dims__{launch.cluster}" if launch.cluster else ""
    lines = [f"fl::{launch.template}<NAME_op, {', '.join(map(str, launch.arguments))}>(op);"]
    return _hooked(hooks, "op", attributes, lines)


def _template_step(group: Group, op: OwnTemplate, arguments: Arguments) -> Json:
    hooks = Hooks(group, arguments, _DIALECT)
    native, portable = op.write(hooks)
    source = _template_kernel(hooks, native)
    if portable != native:
        source = f"{IF_PORTABLE}\n{_template_kernel(hooks, portable)}#else\n{source}#endif\n"
    kernel = named(group, _struct(hooks) + source, f"{native.template}.cuh")
    step, other = (
        kernel_step(kernel, arguments, x.grid, x.threads, x.scratch) for x in (native, portable)
    )
    if portable != native:
        step["portable"] = {key: other[key] for key in ("grid", "block", "scratch")}
    return step
