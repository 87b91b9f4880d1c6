"""What a target provides, and the way from a graph to its steps."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from fuseline.compiler.backends.arguments import Arguments
from fuseline.compiler.backends.calls import control_step, host_step
from fuseline.compiler.backends.hooks import Hooks
from fuseline.compiler.backends.notes import provenance, work
from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.render import Dialect
from fuseline.compiler.backends.sources import label, module_source
from fuseline.compiler.backends.step_cache import StepCache
from fuseline.compiler.fusion import fuse, scatters_under
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.fusion.limits import Limits
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import (
    CallResult,
    ControlFlow,
    Either,
    Graph,
    HostCall,
    Input,
    Loop,
    Streaming,
    Template,
    Value,
)
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.memory.storage import Buffer, Storage
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.banded_attention import hidden_work, skipping_hidden_keys
from fuseline.compiler.ops.matmul import Matmul
from fuseline.compiler.ops.quantized import QuantizedMatmul
from fuseline.compiler.ops.weight_formats import WeightFormat
from fuseline.errors import FuselineWarning
from fuseline.format.steps import Kernel, KernelStep, LaunchSizes, Step
from fuseline.progress import track

_NOTICEABLE = 1 << 26  # multiplications

KernelConfig = Hashable  # how a target may run a template: a tiling, or a library
LIBRARY = "library"


class Selected(Template):
    """A template whose kernel a target has chosen."""

    def flops(self, value: Value) -> Index:
        raise NotImplementedError


@dataclass(frozen=True)
class SelectedMatmul(Selected):
    format: WeightFormat
    gathered: bool = field(default=False, kw_only=True)  # whether it runs a `GatheredMatmul`

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "a", *self.format.parts, "chosen" if self.gathered else "bias"

    def flops(self, value: Value) -> Index:
        return 2 * value.size * value.inputs[0].shape[-1]


class SelectedConv(Selected):
    @property
    def operand_names(self) -> tuple[str, ...]:
        return "x", "w", "bias"


class SelfWriting(Selected):
    """One that writes its own step, for any target."""

    def flops(self, value: Value) -> Index:
        return 0  # only its author knows

    def write_step(self, target: "Target", group: Group, storage: Storage) -> Step:
        raise NotImplementedError


@dataclass(frozen=True)
class SelectedAttention(Selected):
    attention: Attention

    @property
    def operand_names(self) -> tuple[str, ...]:
        return self.attention.operand_names

    def is_joined(self, name: str) -> bool:
        return name in self.attention.joined

    def flops(self, value: Value) -> Index:
        q, k, v = value.inputs[:3]
        return 2 * ix.product(q.shape[:3]) * k.shape[2] * (q.shape[3] + v.shape[3])

    @property
    def hooks(self) -> tuple[Scalar, ...]:
        return self.attention.hooks


class Frame(NamedTuple):
    source: Callable[[str, list[str]], str]  # from the kernel's name and the lines of its body
    header: str
    sizes: LaunchSizes


@dataclass
class Selector:
    """Chooses among a target's kernels for one template."""

    arch: str
    units: int
    layouts: Layouts

    def configs(self, value: Value) -> list[KernelConfig]:
        """Those worth timing."""
        return []

    def select(self, value: Value, config: KernelConfig | None) -> Value:
        """`value` by that kernel, or by the one that its shape gives, with operands that suit it.

        The result may hold other templates, which get their kernels in turn.
        """
        raise NotImplementedError


class Target:
    name: str
    language: str
    dialect: Dialect
    folder: str  # of its hand-written sources
    selectors: ClassVar[Mapping[type, type[Selector]]]  # by template
    lacks: tuple[DType, ...] = ()
    has_branches = False  # whether independent steps can run side by side
    most_buffers = sys.maxsize  # that a dispatch may read and write
    dispatch_work = 1 << 16  # the multiplications that it does in the time of a small dispatch
    prefill_chunk = 512  # tokens at a time: enough to keep it busy, with a small arena

    def __init__(self, arch: str, units: int = 1, gpu: str | None = None) -> None:
        """`gpu` is the device that it stands for, if PyTorch can use that too."""
        self.arch, self.units, self.gpu = arch, units, gpu
        self.layouts, self._cache = Layouts(), StepCache()
        self.chosen: dict[Value, KernelConfig] = {}  # by tuning; other templates go by their shape

    def find_shared_weights(self, graphs: Sequence[Graph]) -> None:
        """See all the graphs of a module, before any choice for their templates."""

    def configs(self, value: Value) -> list[KernelConfig]:
        """Those worth timing for a template."""
        return [] if isinstance(value.op, Streaming) else self._selector(value).configs(value)

    def _selector(self, value: Value) -> Selector:
        kind = Matmul if isinstance(value.op, QuantizedMatmul) else type(value.op)
        return self.selectors[kind](self.arch, self.units, self.layouts)

    def has_kernel(self, value: Value) -> bool:
        """For a template that has an alternative."""
        return False

    def _settled(self, value: Value) -> Value | None:
        if not isinstance(value.op, Either):
            return None
        return value.inputs[not self.has_kernel(template_under(value.inputs[0]))]

    def select_streaming(self, value: Value) -> Value:
        assert isinstance(value.op, Streaming)
        return value.op.decompose(value)

    def select(self, value: Value) -> Value:
        if isinstance(value.op, Streaming):
            return self.select_streaming(value)
        config = self.chosen.pop(value, None)
        if hidden_work(value) > 2 * self.dispatch_work:
            value = skipping_hidden_keys(value)
        selected = self._selector(value).select(value, config)
        if config is not None:
            self.chosen[template_under(selected)] = config
        return selected

    def select_together(self, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            self.select_all(graph)

    def select_all(self, graph: Graph) -> None:
        while any(_awaits_kernel(value) for value in graph.nodes()):
            graph.transform(lambda value: self.select(value) if _awaits_kernel(value) else None)

    def frame(self, hooks: Hooks, grid: Shape, threads: int) -> Frame:
        """For a kernel that runs a body once for each block of `grid`.

        The body has `out`, which is the struct of the hooks, `block_x` to `block_z` and `worker`.
        """
        raise NotImplementedError

    def accepts(self, group: Group, callers: set[Value]) -> bool:
        """Whether a template can run this epilogue. `callers` live in the caller's memory."""
        del group, callers
        return True

    def regroup(self, groups: list[Group]) -> list[Group]:
        """The dispatches, after any fusion that only this target has."""
        return groups

    def by_size(self, group: Group) -> list[tuple[Index, Group]]:
        """Forms of a dispatch, each with a guard that is positive for the sizes that it serves."""
        return [(1, group)]

    def step(self, group: Group, storage: Storage) -> Step:
        raise NotImplementedError

    def bundle(self, kernels: list[Kernel]) -> dict[str, list[Kernel]]:
        """The source of each module, and its kernels."""
        return {module_source(self.folder, [kernel]): [kernel] for kernel in kernels}

    def lower(self, graphs: Sequence[Graph]) -> list[list[Step]]:
        """The steps of each. They are lowered together, so that a weight gets one form for all."""
        for graph in (x for outer in graphs for x in outer.with_bodies()):
            graph.transform(self._settled)
        everything = [x for graph in graphs for x in graph.with_bodies()]
        self.find_shared_weights(everything)
        self.select_together(everything)
        for graph in everything:
            self.layouts.share(graph)
        return [self.steps(graph, {}) for graph in graphs]

    def steps(self, graph: Graph, given: Mapping[Value, Buffer]) -> list[Step]:
        def accepts(group: Group) -> bool:
            inputs = [x for x in graph.inputs if isinstance(x.op, Input)]
            handed = [*graph.outputs, *(graph.updates[x] for x in inputs if x in graph.updates)]
            chains = (y for new in handed for x in scatters_under(new) for y in (x, x.inputs[0]))
            callers = {*inputs, *handed, *chains}
            return self.accepts(group, callers)

        groups = self.regroup(fuse(graph, accepts, Limits(self.most_buffers)))
        storage = Storage(graph, groups, given)
        results: dict[Value, dict[int, Value]] = defaultdict(dict)
        for value in graph.nodes():
            if isinstance(value.op, CallResult):
                results[value.inputs[0]][value.op.position] = value
        steps: list[Step] = []
        forms = [form for group in storage.groups for form in self.by_size(group)]
        for guard, group in track(forms, f"Writing kernels for {self.name}"):
            if isinstance(op := group.root.op, HostCall):
                step: Step = host_step(group, storage, results[group.root])
            elif isinstance(op, ControlFlow):
                step = control_step(group, storage, self.steps)
            elif isinstance(op, SelfWriting):
                step = op.write_step(self, group, storage)
            else:
                step = self._cache.step(group, storage, self.step)
            step.label, step.notes = label(group), (step.notes or work(group)) | provenance(group)
            step.module, step.source = group.origin.module, group.origin.source
            step.guard = guard
            steps.append(step)
        return steps


def template_under(value: Value) -> Value:
    """What a template has become, under the views and the bias that selection put after it."""
    while isinstance(value.op, Loop):
        value = value.inputs[0]
    return value


def _awaits_kernel(value: Value) -> bool:
    return isinstance(value.op, Template) and not isinstance(value.op, Selected)


def as_loops(value: Value, lack: str = "") -> Value:
    """A template's decomposition. If that is for `lack` of a kernel and will be felt, say so."""
    assert isinstance(value.op, Template)
    work = ix.upper(value.size * value.inputs[0].shape[-1])
    if lack and work >= _NOTICEABLE:
        message = f"{value.origin} runs on general kernels, which are slower: {lack}."
        warnings.warn(message, FuselineWarning, stacklevel=2)
    return value.op.decompose(value)


def kernel_step(kernel: Kernel, arguments: Arguments, sizes: LaunchSizes) -> KernelStep:
    scalars = list(arguments.symbols)
    return KernelStep(kernel=kernel, buffers=arguments.refs(), scalars=scalars, **vars(sizes))
