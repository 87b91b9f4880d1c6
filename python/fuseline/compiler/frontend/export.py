"""Getting an ExportedProgram, and what `torch.export` by itself would lose."""

import inspect
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend import (
    aliasing,
    autocast,
    experts,
    export_errors,
    key_order,
    pytree_nodes,
    torch_patches,
)
from fuseline.compiler.frontend.aliasing import refuse_writes_in_bodies
from fuseline.compiler.frontend.containers import Path, WatchedArguments, WriteBack
from fuseline.compiler.frontend.generators import Generators, Source, refuse_among
from fuseline.compiler.frontend.key_order import KEYWORDS, KeyOrders
from fuseline.compiler.frontend.keywords import declaring
from fuseline.compiler.frontend.mutation import (
    explicit_instance_norm,
    mutates_shared_memory,
    updates_statistics,
)
from fuseline.compiler.frontend.python_state import unknown
from fuseline.compiler.frontend.python_state.dry_run import is_random, storage_of
from fuseline.compiler.frontend.python_state.finder import (
    SEEDING,
    Invocation,
    StateFinder,
    StateTensor,
    holding,
    snapshot_for_tracing,
)
from fuseline.compiler.frontend.python_state.snapshot import Snapshot
from fuseline.compiler.frontend.python_state.stand_ins import volatile_at
from fuseline.compiler.frontend.python_state.statements import is_only_indexed
from fuseline.compiler.frontend.raw_reads import Memory, raw_reads
from fuseline.compiler.frontend.size_one import at_other_sizes, guards_of
from fuseline.errors import FuselineError


@dataclass(frozen=True)
class KeptInput:
    """A tensor among the arguments that the model holds on to, where a program makes a copy."""

    input: int
    state: str
    calls: int  # the later ones that find it


@dataclass
class Exported:
    """A graph with no mutation and no autocast, and how a call of it differs from the model's."""

    program: ExportedProgram
    conditions: list[torch.SymBool] = field(default_factory=list)  # that the model branched on
    strided: set[str] = field(default_factory=set)  # the inputs whose strides matter
    orders: KeyOrders = field(default_factory=KeyOrders)
    # If there are any, the program returns the model's result and a list of further leaves.
    write_backs: list[WriteBack] = field(default_factory=list)
    kept: list[KeptInput] = field(default_factory=list)
    baked: list[Memory] = field(default_factory=list)  # whose values are in the program
    guards: list[Any] = field(default_factory=list)  # export's, on the dynamic sizes
    guards_in_region: int = 0  # how many of them are checked by whoever chooses the graph
    source: Source | None = None  # of its random numbers

    @classmethod
    def of(cls, program: ExportedProgram) -> "Exported":
        return cls(functional(program), strided=aliasing.inputs_whose_strides_matter(program))


@dataclass
class Failed:
    """An export that did not come to its end, and how far it came."""

    why: str
    shapes: list[torch.Size] | None = None  # of the tensor arguments
    conditions: list[torch.SymBool] = field(default_factory=list)


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    with suppress(ValueError):  # a built-in has none
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    return None


def with_signature_of(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Export names inputs, and finds their dynamic shapes, by the signature."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__dict__["original"] = original
    if signature := signature_of(original):
        forward.__dict__["__signature__"] = signature
    return forward


def _only_indexes(function: Any, path: Path) -> bool:
    """Whether the source shows that the model takes no more from that argument than items."""
    signature = signature_of(function)
    while hasattr(function, "original") or isinstance(function, nn.Module):
        if not isinstance(function, nn.Module):
            function = function.original
        elif function._forward_pre_hooks or type(function).__call__ is not nn.Module.__call__:
            return False
        else:
            function = function.forward
    if signature is None or len(path) != 2:
        return False
    by_position = dict(enumerate(signature.parameters))
    return is_only_indexed(function, str(by_position.get(path[1], path[1])))


def as_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if not callable(model):
        raise FuselineError(
            "the model must be an nn.Module, a function, an ExportedProgram or the path of a "
            f".pt2 file, not {type(model).__name__}."
        )
    module = nn.Module()
    module.forward = with_signature_of(model, model)
    return module


def already_exported(model: Any) -> ExportedProgram | None:
    if not isinstance(model, str | os.PathLike):
        return model if isinstance(model, ExportedProgram) else None
    if not os.path.isfile(model):  # noqa: PTH113
        raise FuselineError(f"there is no file '{model}'. A path must name a .pt2 file.")
    try:
        with torch_patches.silenced("torch.export"):
            return torch.export.load(model)
    except Exception as error:
        raise FuselineError(f"'{model}' is not a .pt2 file that torch can load: {error}") from error


@contextmanager
def _tracing(what: str = "torch.export could not export the model") -> Iterator[None]:
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(),
            torch_patches.quiet_failures(),
            torch_patches.single_frames(),
        ):
            warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own internals
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # by us
            yield
    except FuselineError:
        raise
    except Exception as error:
        raise FuselineError(export_errors.explained(what, error)) from error


def _nodes(module: GraphModule) -> Iterator[Any]:
    return (
        x for part in module.modules() if isinstance(part, GraphModule) for x in part.graph.nodes
    )


def functional(program: ExportedProgram) -> ExportedProgram:
    """Make mutation and autocast explicit. That costs more than the export, so only if need be."""
    graph, table = program.graph_module, dict[Any, Any]()
    if any(map(updates_statistics, _nodes(graph))):
        table[torch.ops.aten.instance_norm.default] = explicit_instance_norm
    if not (table or mutates_shared_memory(graph) or autocast.is_used(graph)):
        return program
    try:
        with torch_patches.symbolic_draws(), _tracing(), autocast.showing_casts(graph):
            explicit: ExportedProgram = program.run_decompositions(table)
    except FuselineError:
        refuse_writes_in_bodies(graph)
        raise
    return explicit


@dataclass
class Method(Invocation):
    """A function of the model, with examples."""

    dynamic_shapes: Any = None
    checks_guards: bool = False  # whether the caller does, so that export need not prove them


def _kept_inputs(
    inputs: list[Tensor], state: Sequence[StateTensor], old: list[Tensor], new: list[Tensor]
) -> list[KeptInput]:
    """A call finds `old` as its state, and leaves `new`."""
    kept = []
    for n, x in enumerate(inputs if state else ()):
        memory, names = {storage_of(x)}, list[str]()
        while len(names) < len(state) and (
            holders := [k for k, y in enumerate(new) if storage_of(y) in memory]
        ):
            names.append(state[holders[0]].name)
            memory = {storage_of(old[k]) for k in holders}
        kept += [KeptInput(n, names[0], len(names))] if names else []
    return kept


class _Root(nn.Module):
    """What is exported: one method of the model, whose state it owns as buffers."""

    def __init__(
        self, model: nn.Module, method: Method, state: Sequence[StateTensor], snapshot: Snapshot
    ) -> None:
        super().__init__()
        self.model = model
        self.names = {f"state{n}": x.name for n, x in enumerate(state)}
        for name, x in zip(self.names, state, strict=True):
            self.register_buffer(name, x.initial.detach().clone())
        may_seed = bool(snapshot.names & {*SEEDING, "seed"})
        given = method.args, method.kwargs
        self.trace = trace = _Trace(Generators(given, snapshot.generators, may_seed=may_seed))

        def forward(*args: Any, **kwargs: Any) -> Any:
            before = snapshot.again()  # export has put fakes in it
            args, kwargs = trace.generators.unmarked((args, kwargs))
            trace.arguments = watched = WatchedArguments(args, kwargs)
            inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            trace.shapes = [x.shape for x in inputs]
            buffers = [getattr(self, name) for name in self.names]
            try:
                with holding(state, copies := [x.clone() for x in buffers]) as left:
                    versions = [x._version for x in copies]
                    with trace.generators.watched():
                        result = method.function(*args, **kwargs)
                pytree_nodes.register_among(result)
                refuse_among(result)
                trace.kept = _kept_inputs(inputs, state, copies, left)
                for buffer, copy, version, new in zip(buffers, copies, versions, left, strict=True):
                    if new is not copy or copy._version != version:
                        buffer.copy_(new)
            finally:
                trace.changes = bool(before.changes())
                before.restore()
            result, more = watched.finish(result)
            return (result, more) if watched.write_backs else result

        self.forward = with_signature_of(method.function, forward)
        if method.dynamic_shapes is not None and (signature := signature_of(method.function)):
            vars(self.forward)["__signature__"] = declaring(signature, method.kwargs)

    def unnest(self, program: ExportedProgram) -> None:
        """Gives modules and tensors the names that the model has for them."""

        def own(path: str) -> str:
            return self.names.get(path) or f"{path}.".removeprefix("model.").removesuffix(".")

        for node in _nodes(program.graph_module):
            stack = node.meta.get("nn_module_stack", {})
            node.meta["nn_module_stack"] = {key: (own(x), kind) for key, (x, kind) in stack.items()}
        signature = program.graph_signature
        inputs = {x.arg.name for x in signature.input_specs if x.kind is InputKind.USER_INPUT}
        for spec in (*signature.input_specs, *signature.output_specs):
            if spec.target and not (spec.kind.name.startswith("USER") and spec.target in inputs):
                spec.target = own(spec.target)
        for table in (program.state_dict, program.constants):
            renamed = {own(name): x for name, x in table.items()}
            table.clear()
            table.update(renamed)


@dataclass
class _Trace:
    generators: Generators
    arguments: WatchedArguments | None = None
    shapes: list[torch.Size] | None = None
    changes: bool = False  # whether the call changed any Python state
    clocks: list[str] = field(default_factory=list)  # and sources of noise, that it asked
    kept: list[KeptInput] = field(default_factory=list)


class Exporter:
    """Exports methods of one model, which it leaves as it was. They agree on what is state."""

    def __init__(self, model: nn.Module, methods: Sequence[Method]) -> None:
        self._model, self._methods = model, methods
        self._locks_arrays = True
        try:
            self._export()
        except FuselineError as error:
            if "read-only" not in str(error):
                raise
            self._locks_arrays = False
            self._export()

    def _export(self) -> None:
        methods = self._methods
        self._state: list[StateTensor] = []
        with self._prepared() as snapshot:
            traces = [self._trace(x, snapshot) for x in methods]
            if self._may_keep_state(traces, snapshot):
                self._state = self._find_state(snapshot, methods, traces)
            if self._state:
                traces = [self._trace(x, snapshot) for x in methods]
            self.exported = [self._finish(*x, snapshot) for x in zip(methods, traces, strict=True)]

    def again(self, method: Method) -> Exported | Failed:
        """One of the methods, for other sizes."""
        with self._prepared() as snapshot:
            trace = self._trace(method, snapshot)
            try:
                if self._may_keep_state([trace], snapshot):
                    known = {x.name for x in self._state}
                    found = self._find_state(snapshot, [*self._methods, method], [])
                    if more := [x.name for x in found if x.name not in known and not x.in_place]:
                        raise FuselineError(f"the model changes '{more[0]}'")
                return self._finish(method, trace, snapshot)
            except FuselineError as error:
                cause, why = error.__cause__, str(error).partition("\n")[0].rstrip(".")
                why = export_errors.in_one_line(cause) if cause else why
                return Failed(why, trace.root.trace.shapes, trace.conditions)

    @contextmanager
    def _prepared(self) -> Iterator[Snapshot]:
        """A transformers decoder returns its cache object by default, and that does not export."""
        with torch_patches.compile_lock, torch_patches.recurrent_layers(), ExitStack() as stack:
            stack.enter_context(torch_patches.causal_masks())
            stack.enter_context(experts.gathering(self._model))
            for config in (getattr(part, "config", None) for part in self._model.modules()):
                if getattr(config, "use_cache", 0) is True:
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False  # type: ignore[union-attr]
            roots = [self._model, *(x.function for x in self._methods)]
            yield stack.enter_context(snapshot_for_tracing(roots, lock_arrays=self._locks_arrays))

    def _trace(
        self,
        method: Method,
        snapshot: Snapshot,
        patch: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> "_Attempt":
        """`patch` takes the place of watching what the model asks about strides."""
        root = _Root(self._model, method, self._state, snapshot)

        def attempt() -> _Attempt:
            questions, asked = aliasing.LayoutQuestions(), list[torch.SymBool]()
            try:
                with (
                    _tracing(),
                    torch_patches.for_export(),
                    torch_patches.unproved_guards() if method.checks_guards else nullcontext(),
                    patch() if patch else questions.watching(snapshot.names),
                    torch_patches.size_conditions() as asked,
                    raw_reads(snapshot) as read,
                    volatile_at(snapshot.volatile, root.trace.clocks),
                ):
                    given, shapes = root.trace.generators.marked, method.dynamic_shapes
                    program = torch.export.export(root, *given, dynamic_shapes=shapes, strict=False)
            except FuselineError as error:
                return _Attempt(root, error, asked, questions)
            return _Attempt(root, program, asked, questions, read)

        on_cuda = any(
            getattr(x, "is_cuda", False) for x in tree_leaves((method.args, method.kwargs))
        )
        if on_cuda and method.dynamic_shapes is not None:
            # Eager's other CUDA kernels pad a mask, which would fix a dynamic length modulo 8. But
            # the model may `view` a result in a way that needs the strides of eager's own choice.
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
                if isinstance((first := attempt()).program, ExportedProgram):
                    return first
        return attempt()

    def _may_keep_state(self, traces: Sequence["_Attempt"], snapshot: Snapshot) -> bool:
        """Whether they do more than export follows, which is to write into a buffer of its own."""
        programs = [x.program for x in traces if isinstance(x.program, ExportedProgram)]
        hides = programs and (
            any(x.root.trace.clocks for x in traces) or unknown.arbitrary_unknowns
        )
        if hides or any(x.root.trace.changes for x in traces):
            return True
        draws = (is_random(x.target) for program in programs for x in _nodes(program.graph_module))
        if snapshot.names & SEEDING and any(draws):
            return True
        holders = Counter(storage_of(x) for _, x in snapshot.tensors)
        for program in programs:
            written = aliasing.written_inputs(program)
            for spec in program.graph_signature.input_specs:
                if spec.arg.name in written and spec.kind is not InputKind.USER_INPUT:
                    x = (program.state_dict | program.constants)[spec.target]
                    if spec.kind is InputKind.CONSTANT_TENSOR or holders[storage_of(x)] > 1:
                        return True
        return False

    def _find_state(
        self, snapshot: Snapshot, methods: Sequence[Method], traces: Sequence["_Attempt"]
    ) -> list[StateTensor]:
        others = [
            Invocation(method.function, *sized)
            for method, trace in zip(methods, traces, strict=False)
            if isinstance(trace.program, ExportedProgram)
            for sized in at_other_sizes(trace.program, method.args, method.kwargs)
        ]
        try:
            with _tracing("the model changes Python state, and a further call to check it failed"):
                return StateFinder(snapshot, methods).find(others)
        except FuselineError as error:
            failed = [x.program for x in traces if isinstance(x.program, FuselineError)]
            if failed and error.__cause__:
                raise failed[0] from failed[0].__cause__
            raise

    def _finish(self, method: Method, trace: "_Attempt", snapshot: Snapshot) -> Exported:
        if isinstance(trace.program, FuselineError):
            raise trace.program
        for place, array in snapshot.arrays:
            if aliasing.updates_array(trace.program, array):
                raise FuselineError(
                    f"the model writes into the NumPy array '{place.name}' through a tensor, and a "
                    "program keeps only tensors from call to call.\n"
                    "Make that tensor once, in __init__, and keep it in an attribute."
                )
        traced = trace.root.trace
        assert traced.arguments is not None
        strided = trace.questions.strided_inputs(trace.program)
        if trace.questions.hide_a_copy(trace.program):
            shown = self._trace(method, snapshot, aliasing.showing_idle_contiguous).program
            if isinstance(shown, FuselineError):
                raise shown
            strided |= aliasing.inputs_whose_strides_matter(shown)
        source = traced.generators.take_from(trace.program)
        program = functional(trace.program)
        trace.root.unnest(program)
        orders = self._key_orders(method, snapshot, len(program.graph.nodes))
        write_backs = traced.arguments.write_backs
        baked = self._baked(program, trace.read)
        guards = guards_of(traced.shapes or [])
        found = trace.conditions, strided, orders, write_backs, traced.kept, baked, guards
        return Exported(program, *found, source=source)

    def _baked(self, program: ExportedProgram, read: list[Memory]) -> list[Memory]:
        """What was read, and the first values of the state that has no name in `state_dict`."""
        state = {x.name: x for x in self._state}
        for name in program.graph_signature.buffers_to_mutate.values() if read else ():
            if name in state and not state[name].in_place:
                continue
            x = state[name].initial if name in state else self._model.get_buffer(name)
            if alias := next(filter(Memory.of(x).overlaps, read), None):
                raise FuselineError(
                    f"the model writes into '{name}', and reads its values through '{alias.name}', "
                    "which a program cannot follow.\nUse the tensor itself."
                )
        loose = (x for x in self._state if not x.places[0].is_registered)
        return [*read, *(Memory.of(x.initial, x.name) for x in loose)]

    def _key_orders(self, method: Method, snapshot: Snapshot, size: int) -> KeyOrders:
        signature, orders = signature_of(method.function), KeyOrders()
        dicts = key_order.dicts_among(method)
        named = signature.parameters if signature else {}  # the model sees the others' order
        dicts[KEYWORDS] = [name for name in method.kwargs if name not in named]
        paths = {x for x in dicts if len(dicts[x]) > 1 and not _only_indexes(method.function, x)}
        if not paths:
            return orders
        fingerprint = partial(StateFinder(snapshot, []).fingerprint, state=self._state)
        if paths != {KEYWORDS}:
            sees_types = bool(snapshot.names & {"type", "__class__"})
            paths &= {KEYWORDS, *key_order.iterated(method, fingerprint, sees_types=sees_types)}
        for path in filter(paths.__contains__, dicts):
            orders.add(method, path, dicts[path], fingerprint, size)
        return orders


@dataclass
class _Attempt:
    root: _Root
    program: ExportedProgram | FuselineError
    conditions: list[torch.SymBool]
    questions: aliasing.LayoutQuestions
    read: list[Memory] = field(default_factory=list)


def export(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> Exported:
    return Exporter(module, [Method(module, args, kwargs, dynamic_shapes)]).exported[0]
