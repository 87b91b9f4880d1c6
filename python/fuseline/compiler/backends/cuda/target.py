"""Kernels for CUDA. Each of ours waits for its predecessor by itself, to be launched early."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from fuseline.compiler.backends.arguments import Arguments, Pointer
from fuseline.compiler.backends.cuda.attention import FlashAttention
from fuseline.compiler.backends.cuda.decode import DecodeAttention, Gemv
from fuseline.compiler.backends.cuda.depthwise import Depthwise
from fuseline.compiler.backends.cuda.epilogue_moments import (
    absorb_moments,
    sources_of,
    stores_patches,
)
from fuseline.compiler.backends.cuda.few_rows import FewRowsGemm
from fuseline.compiler.backends.cuda.folded_norms import fold_norms
from fuseline.compiler.backends.cuda.launch import IF_PORTABLE, WAIT, Forms
from fuseline.compiler.backends.cuda.libraries import (
    LibraryConv,
    LibraryGemm,
    library_step,
    match_epilogue,
)
from fuseline.compiler.backends.cuda.paired_gates import pair_gates
from fuseline.compiler.backends.cuda.products import Product, Products
from fuseline.compiler.backends.cuda.radix_sort import RadixPass, radix_sorted
from fuseline.compiler.backends.cuda.recurrence import ResidentRecurrence, has_recurrence
from fuseline.compiler.backends.cuda.selectors import (
    CudaAttention,
    CudaConv,
    CudaGatheredMatmul,
    CudaMatmul,
    likely_config,
)
from fuseline.compiler.backends.cuda.size_ranges import by_size
from fuseline.compiler.backends.cuda.strip_gemm import StripGemm
from fuseline.compiler.backends.cuda.summed_products import join_summed_products
from fuseline.compiler.backends.cuda.templates import TiledGemm
from fuseline.compiler.backends.gpu_loops import write_loops
from fuseline.compiler.backends.gpu_streaming import (
    TileScan,
    TileSort,
    select_streaming,
    sorts_whole_rows,
)
from fuseline.compiler.backends.gpu_templates import Launch
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.kernel_selection import is_tiled
from fuseline.compiler.backends.nest import Nest
from fuseline.compiler.backends.render import Dialect, Renderer
from fuseline.compiler.backends.sources import named
from fuseline.compiler.backends.syntax import c_type
from fuseline.compiler.backends.target import LIBRARY, Frame, Target, kernel_step
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir.graph import Graph, Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.memory.storage import Buffer, Storage, buffers_of
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.experts import GatheredMatmul
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.recurrent import Recurrence
from fuseline.compiler.ops.sorting import Sort
from fuseline.compiler.ops.spatial_moments import PatchMoments, patch_width
from fuseline.compiler.ops.views import narrow
from fuseline.format.steps import KernelStep, LaunchSizes, Step

OwnTemplate = (
    TiledGemm
    | StripGemm
    | FewRowsGemm
    | Gemv
    | Depthwise
    | FlashAttention
    | DecodeAttention
    | TileSort
    | TileScan
    | RadixPass
    | ResidentRecurrence
)

_DIALECT = Dialect(unroll="#pragma unroll", aligned=True, assume="__builtin_assume", halves=True)


def _pointer_type(pointer: Pointer) -> str:
    return f"{'const ' * (pointer.access == 'r')}{c_type(pointer.dtype)}*"


def _function(
    name: str, arguments: Arguments, attributes: str, lines: list[str], more: Sequence[str] = ()
) -> str:
    # No pointer is __restrict__, not even an output: the compiler would conclude that the inputs
    # never change, and move their loads before the wait.
    pointers = (f"{_pointer_type(x)} {x.name}" for x in arguments.pointers)
    parameters = ", ".join([*pointers, *(f"int64_t {x.name}_" for x in arguments.symbols), *more])
    head = f'extern "C" __global__ void {attributes} {name}({parameters}) {{'
    return "\n".join([head, *(f"  {line}" for line in lines), "}", ""])


class CudaTarget(Target):
    name, language, dialect = "cuda", "cuda", _DIALECT
    folder = "cuda_kernels"
    selectors: ClassVar = {
        Matmul: CudaMatmul,
        GatheredMatmul: CudaGatheredMatmul,
        Conv: CudaConv,
        Attention: CudaAttention,
    }
    has_branches = True
    dispatch_work, prefill_chunk = 1 << 29, 2048

    @property
    def _products(self) -> Products:
        return Products(self.arch, self.units, self.layouts)

    def frame(self, hooks: Hooks, grid: Shape, threads: int) -> Frame:
        place = ", ".join(f"block_{x} = blockIdx.{x}" for x in "xyz")

        def source(name: str, body: list[str]) -> str:
            lines = [f"const int64_t {place};", "const int worker = threadIdx.x;", *body]
            bounds = f"__launch_bounds__({threads})"
            return _struct(hooks, name) + _hooked(hooks, name, "out", bounds, lines)

        return Frame(source, "prelude.cuh", LaunchSizes.of(grid, threads))

    def accepts(self, group: Group, callers: set[Value]) -> bool:
        if not isinstance(group.root.op, LibraryGemm | LibraryConv):
            return True
        epilogue = match_epilogue(group)
        return epilogue is not None and callers.isdisjoint([epilogue.target, epilogue.residual])

    def _in_tiles(self, value: Value) -> Value | None:
        is_plain = is_tiled(value) and not self._products.takes_strips(value)
        config = self._products.config(Product.of(value)) if is_plain else LIBRARY
        return None if config == LIBRARY else self._selector(value).select(value, config)

    def find_shared_weights(self, graphs: Sequence[Graph]) -> None:
        self._products.find_shared_weights(graphs)

    def select_together(self, graphs: Sequence[Graph]) -> None:
        pair_gates(graphs, self._products, self.chosen)
        super().select_together(graphs)

    def select_all(self, graph: Graph) -> None:
        join_summed_products(graph, self._in_tiles)
        fold_norms(graph, self._products, self.chosen)
        super().select_all(graph)
        graph.transform(self._products.realign_rows)

    def steps(self, graph: Graph, given: Mapping[Value, Buffer]) -> list[Step]:
        # State may be read before a wait, so the call or the turn that wrote it must be over.
        steps = super().steps(graph, given)
        has_state = any(x.space == "state" for step in steps for x, _ in buffers_of(step))
        for step in steps if has_state or not given else ():
            if isinstance(step, KernelStep):
                step.dependent = False
            if step.guard == 1:  # or the next may be the first that runs
                break
        return steps

    def select_streaming(self, value: Value) -> Value:
        if isinstance(value.op, Recurrence):
            return replace(value, op=ResidentRecurrence(value.op))
        if isinstance(value.op, Sort) and sorts_whole_rows(value):
            return narrow(radix_sorted(value.inputs[0], value.op.key_bits), 1, 0, value.shape[1])
        return select_streaming(value)

    def has_kernel(self, value: Value) -> bool:
        if not isinstance(value.op, PatchMoments):
            return has_recurrence(value, self.arch, self.units)
        (rows,), columns = value.inputs, value.inputs[0].shape[2]
        sources = [x for x in sources_of(rows) if x.shape[-1] == columns]
        configs = [self.chosen.get(x) or likely_config(x, self._products) for x in sources]
        width = patch_width(value, rows.shape[1], columns)
        return bool(configs) and stores_patches(configs[0], columns, width)

    def regroup(self, groups: list[Group]) -> list[Group]:
        return absorb_moments(groups)

    def by_size(self, group: Group) -> list[tuple[Index, Group]]:
        return by_size(group, self.arch, self.units)

    def step(self, group: Group, storage: Storage) -> Step:
        op, arguments = group.root.op, Arguments(storage)
        if isinstance(op, LibraryGemm | LibraryConv):
            return library_step(group, storage)
        if isinstance(op, OwnTemplate):
            return replace(_template_step(group, op, arguments), dependent=True)
        return replace(_loop_step(group, arguments), dependent=True)


def _loop_step(group: Group, arguments: Arguments) -> KernelStep:
    nest = Nest.of(group, arguments)
    out = Renderer(_DIALECT, arguments)
    launch = write_loops(out, nest, WAIT)
    head = [
        "fl::launch_dependents();",
        *(["__shared__ int64_t scratch[32];"] if launch.shares_block else []),
        *(f"const {c_type(out.index_type)} {x.name} = {x.name}_;" for x in arguments.symbols),
        "const int block = blockIdx.x, worker = threadIdx.x;",
    ]
    bounds, lines = f"__launch_bounds__({launch.threads})", head + out.lines
    kernel = named(group, lambda name: _function(name, arguments, bounds, lines), "prelude.cuh")
    return kernel_step(kernel, arguments, LaunchSizes.of((launch.blocks,), launch.threads))


def _members(hooks: Hooks) -> dict[str, str]:
    """The declaration of each of the struct's data, and its value."""
    arguments, index_type = hooks.out.arguments, c_type(hooks.out.index_type)
    members = {f"{_pointer_type(x)} {x.name}": x.name for x in arguments.pointers}
    return members | {
        f"{index_type} {x.name}": f"{index_type}({x.name}_)" for x in arguments.symbols
    }


def _struct(hooks: Hooks, name: str) -> str:
    return hooks.struct(name, list(_members(hooks)))


def _hooked(
    hooks: Hooks,
    name: str,
    variable: str,
    attributes: str,
    lines: list[str],
    more: Sequence[str] = (),
) -> str:
    """A kernel that has the struct of the hooks in this variable."""
    first = f"const {name}_op {variable}{{{', '.join(_members(hooks).values())}}};"
    return _function(name, hooks.out.arguments, attributes, [first, *lines], more)


def _template_kernel(hooks: Hooks, name: str, launch: Launch) -> str:
    bounds = f"{launch.threads}, {launch.resident}" if launch.resident else launch.threads
    attributes = f"__launch_bounds__({bounds})"
    attributes += f" __cluster_dims__{launch.cluster}" if launch.cluster else ""
    maps = [f"map{n}" for n in range(len(launch.tensor_maps))]
    template = f"fl::{launch.template}<{name}_op, {', '.join(map(str, launch.arguments))}>"
    lines = [f"{template}({', '.join(['op', *maps])});"]
    parameters = [f"const __grid_constant__ fl::TensorMap {x}" for x in maps]
    return _hooked(hooks, name, "op", attributes, lines, parameters)


def _template_step(group: Group, op: OwnTemplate, arguments: Arguments) -> KernelStep:
    hooks = Hooks(group, arguments, _DIALECT)
    forms = op.write(hooks)
    forms = forms if isinstance(forms, Forms) else Forms(forms, forms)
    native, portable = forms

    def source(name: str) -> str:
        own, other = (_template_kernel(hooks, name, x) for x in forms)
        both = f"{IF_PORTABLE}\n{other}#else\n{own}#endif\n"
        return _struct(hooks, name) + (own if portable == native else both)

    own, other = (LaunchSizes.of(x.grid, x.threads, x.scratch) for x in forms)
    step = kernel_step(named(group, source, f"{native.template}.cuh"), arguments, own)
    return replace(
        step, portable=None if portable == native else other, tensor_maps=native.tensor_maps
    )
