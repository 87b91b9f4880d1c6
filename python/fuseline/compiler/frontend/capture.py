"""A model as a module, in two stages: all of its exports, and then their import."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import copy_context
from dataclasses import asdict, dataclass, replace
from functools import partial
from operator import attrgetter
from traceback import walk_tb
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec, tree_leaves

from fuseline.compiler.frontend import autocast, structure
from fuseline.compiler.frontend.example import Example
from fuseline.compiler.frontend.example_tensors import ExampleTensors
from fuseline.compiler.frontend.export import (
    Exported,
    Exporter,
    Failed,
    Method,
    already_exported,
    as_module,
    with_signature_of,
)
from fuseline.compiler.frontend.export_errors import is_from_data, needs_a_bool
from fuseline.compiler.frontend.finite_checks import AssumingFinite, warn_of_assumptions
from fuseline.compiler.frontend.fx_importer import ImportOptions, Matcher
from fuseline.compiler.frontend.generators import MARK, Source
from fuseline.compiler.frontend.mixed_precision import (
    MixedPrecision,
    check_paths,
    kept_by_the_model,
)
from fuseline.compiler.frontend.parameters import Parameters, named_tensors
from fuseline.compiler.frontend.program_importer import ProgramImporter, mutated_by
from fuseline.compiler.frontend.pytree_nodes import registering
from fuseline.compiler.frontend.size_cases import ExportedMethod, FixedSizeError, export_cases
from fuseline.compiler.frontend.size_one import Axis
from fuseline.compiler.frontend.specializations import find_specializations
from fuseline.compiler.frontend.torch_patches import (
    compile_turn,
    decided_comparisons,
    symbolic_len,
    symbolic_sqrt,
)
from fuseline.compiler.ir import module as ir
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import CallResult, Origin, Value
from fuseline.compiler.ir.module import Module
from fuseline.compiler.ops.constants import dtype_of
from fuseline.errors import FuselineError, suggestion
from fuseline.format.flat import FORWARD, Json
from fuseline.progress import stage

Context = Callable[[], AbstractContextManager[Any]]


@dataclass
class ExportedModel:
    methods: dict[str, ExportedMethod]
    parameters: Parameters
    narrow_to: DType | None = None  # `dtype` and `keep_float32`, if the export has no casts
    keep_float32: tuple[str, ...] = ()

    def importers(
        self, matcher: Matcher | None = None, refused: list[tuple[Origin, str]] | None = None
    ) -> dict[str, ProgramImporter]:
        """With `refused`, what cannot be compiled is noted there and not raised."""
        exports = (x for method in self.methods.values() for x in method.exports())
        written = (x for exported in exports for x in mutated_by(exported.program))
        states = frozenset(name for is_argument, name in written if name and not is_argument)
        options = ImportOptions(
            self.parameters, states, self.narrow_to, self.keep_float32, matcher, refused
        )
        return {
            name: ProgramImporter(x.general, options, two_is_meant=x.two_is_meant)
            for name, x in self.methods.items()
        }

    def module(
        self, matcher: Matcher | None = None, refused: list[tuple[Origin, str]] | None = None
    ) -> Module:
        methods = {}
        for name, importer in self.importers(matcher, refused).items():
            with stage(f"Importing {name}"), _in_method(name, len(self.methods)):
                found = find_specializations(importer, self.methods[name])
                call = _call(importer, self.methods[name].source())
                methods[name] = ir.Method(found, call, bounds=self.methods[name].bounds())
        return Module(methods)

    def generators(self) -> dict[str, torch.Generator]:
        """For each method that draws from one of the model's own."""
        found = {name: method.source().owned for name, method in self.methods.items()}
        return {name: x for name, x in found.items() if x is not None}

    def records(self) -> dict[str, structure.Records]:
        """For each method, what builds the classes of its result."""
        found: dict[str, structure.Records] = {name: {} for name in self.methods}
        for name, method in self.methods.items():
            for spec in _result_specs(method.general):
                structure.tree(spec, itertools.repeat({}), found[name])
        return found


def export_model(
    model: Any,
    examples: Mapping[str, Example],
    dtype: torch.dtype | None = None,
    keep_float32: Sequence[str] = (),
) -> ExportedModel:
    """`examples` has those of each method by its name. `forward` is a call of the model itself."""
    around = autocast.current()  # export records only the regions that the model enters
    with compile_turn(), registering(arguments_of(examples)):
        if (given := already_exported(model)) is None:
            regions = [partial(autocast.entered, around)] if around else []
            export = partial(_from_python, model, examples)
            return _as_written(export, regions, model, dtype, keep_float32)
        if [*examples] != [FORWARD]:
            raise FuselineError("an exported program has one method. Compile the module itself.")
        if examples[FORWARD].dynamic_shapes is not None:
            raise FuselineError(
                "an exported program has its shapes: pass dynamic_shapes to export."
            )
        return _from_exported(given, dtype, keep_float32)


def arguments_of(examples: Mapping[str, Example]) -> list[Any]:
    return [(tuple(x.args), dict(x.kwargs or {})) for x in examples.values()]


def _as_written(
    export: Callable[..., ExportedModel], contexts: Sequence[Context], *options: Any
) -> ExportedModel:
    """Some patches of how Python treats sizes have a cost, so a model gets only those it needs."""
    while True:
        try:
            return _with_dtype(partial(export, contexts), *options)
        except FuselineError as error:
            cure: Context | None = decided_comparisons if needs_a_bool(error) else None
            cure = symbolic_len if isinstance(error, FixedSizeError) else cure
            if cure is symbolic_len and cure in contexts and symbolic_sqrt not in contexts:
                with suppress(FuselineError):  # as with `int(math.sqrt(n))`, which fixes it too
                    return _as_written(export, [*contexts, symbolic_sqrt], *options)
            if cure is None or cure in contexts:
                raise
            contexts = [*contexts, cure]


def _with_dtype(
    export: Callable[..., ExportedModel],
    model: Any,
    dtype: torch.dtype | None,
    keep_float32: Sequence[str],
) -> ExportedModel:
    """Dynamo traces the bodies of branches and loops, and cannot follow our casts into them.
    And some models look at their values only in float16, to catch an overflow.

    Such a model is exported as it is, and its products are narrowed when they are imported.
    """
    if dtype is None:
        return _as_it_is(export)
    try:
        return copy_context().run(export, dtype, keep_float32)
    except FuselineError as error:
        if not (_is_from_control_flow(error) or is_from_data(error)):
            raise
    kept = (*keep_float32, *kept_by_the_model(module_of(model), dtype))
    return replace(_as_it_is(export), narrow_to=dtype_of(dtype), keep_float32=kept)


def _as_it_is(export: Callable[..., ExportedModel]) -> ExportedModel:
    try:
        return copy_context().run(export, None, ())
    except FuselineError as error:
        if not is_from_data(error):
            raise
    exported = copy_context().run(export, None, (), assumes_finite=True)
    warn_of_assumptions(x.general.program for x in exported.methods.values())
    return exported


def _is_from_control_flow(error: BaseException | None) -> bool:
    frames = walk_tb(error.__traceback__) if error else ()
    inside = any("/_higher_order_ops/" in frame.f_code.co_filename for frame, _ in frames)
    return inside or (error is not None and _is_from_control_flow(error.__cause__))


@contextmanager
def _in_method(name: str, count: int) -> Iterator[None]:
    try:
        yield
    except FuselineError as error:
        if count == 1:
            raise
        kind = FixedSizeError if isinstance(error, FixedSizeError) else FuselineError
        raise kind(f"in the method '{name}': {error}") from error


def _from_exported(
    given: ExportedProgram, dtype: torch.dtype | None, keep_float32: Sequence[str]
) -> ExportedModel:
    tensors = [x for x in tree_leaves(given.example_inputs) if isinstance(x, torch.Tensor)]
    if len(set(map(id, tensors))) < len(tensors):
        raise FuselineError(
            "one tensor was two of the examples, so export took both for the same input. "
            "Export again with a clone of it."
        )
    check_paths(keep_float32, [entry.fqn for entry in given.module_call_graph])
    failed = Failed("the graph does not hold, and it came exported: compile the module itself")
    method = export_cases(Exported.of(given), {}, lambda *_: failed, two_is_meant=True)
    parameters = Parameters(method.general.program.state_dict)
    narrow_to = None if dtype is None else dtype_of(dtype)
    return ExportedModel({FORWARD: method}, parameters, narrow_to, tuple(keep_float32))


def module_of(model: Any) -> nn.Module:
    """The one that owns the weights: the model, or the object of a bound method."""
    owner, name = getattr(model, "__self__", None), getattr(model, "__name__", "")
    if isinstance(owner, nn.Module) and getattr(owner, name, None) == model:
        return owner
    return as_module(model)


def _function(model: Any, module: nn.Module, name: str) -> Any:
    """`module` may be a copy of the model's own."""
    if name == FORWARD:
        is_bound = not isinstance(model, nn.Module) and module_of(model) is getattr(
            model, "__self__", None
        )
        return getattr(module, model.__name__) if is_bound else module
    if not isinstance(model, nn.Module):
        raise FuselineError(f"methods are those of an nn.Module, not of a {type(model).__name__}.")
    with suppress(AttributeError):
        if callable(found := attrgetter(name)(module)):
            return found
    known = [x for x in dir(type(module)) if x not in dir(nn.Module)] + [*module._modules]
    raise FuselineError(f"the model has no method '{name}'.{suggestion(name, known)}")


def check_methods(model: Any, names: Iterable[str]) -> None:
    for name in names:
        _function(model, module_of(model), name)


def _within(contexts: Sequence[Context], inner: Callable[..., Any]) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            return inner(*args, **kwargs)

    return with_signature_of(inner, forward)


def _from_python(
    model: Any,
    examples: Mapping[str, Example],
    contexts: Sequence[Context],
    dtype: torch.dtype | None,
    keep_float32: Sequence[str],
    *,
    assumes_finite: bool = False,
) -> ExportedModel:
    module = module_of(model)
    parameters = Parameters(named_tensors(module))
    parameters.name_as(module)
    functions = {name: _function(model, module, name) for name in examples}
    if dtype is not None:
        mixed = MixedPrecision(module, dtype, keep_float32)
        parameters.add_casts(module := mixed.module)
        functions = {name: mixed.wrap(_function(model, module, name)) for name in examples}
    if contexts := [*contexts, *([AssumingFinite] if assumes_finite else [])]:
        functions = {name: _within(contexts, x) for name, x in functions.items()}
    tensors = {
        name: ExampleTensors.of(
            as_module(functions[name]), tuple(x.args), dict(x.kwargs or {}), x.dynamic_shapes
        )
        for name, x in examples.items()
    }

    def method(name: str, x: ExampleTensors) -> Method:
        return Method(functions[name], x.args, x.kwargs, x.dynamic_shapes, bool(x.dims_by_axis()))

    def again(name: str, sizes: Mapping[Axis, int], static: set[Axis]) -> Exported | Failed:
        return exporter.again(method(name, tensors[name].resized(sizes, static)))

    with stage(f"Exporting {', '.join(examples)}"):
        exporter, methods = Exporter(module, [method(name, x) for name, x in tensors.items()]), {}
        for name, exported in zip(examples, exporter.exported, strict=True):
            dims = tensors[name].dims_by_axis()
            two = any(getattr(dim, "min", None) == 2 for dim in dims.values())
            with _in_method(name, len(examples)):
                methods[name] = export_cases(exported, dims, partial(again, name), two_is_meant=two)
    return ExportedModel(methods, parameters)


def _result_specs(exported: Exported) -> list[TreeSpec]:
    """That of the result, and those of the arguments that are written back."""
    whole = exported.program.call_spec.out_spec
    return [
        whole.child(0) if exported.write_backs else whole,
        *(x.spec for x in exported.write_backs),
    ]


def _leaves(values: list[Any]) -> list[Json]:
    count = itertools.count()

    def leaf(x: Any) -> Json:
        match x:
            case Value(op=CallResult(slot=int(slot))):
                return {"held": slot}
            case Value():
                return {"tensor": next(count)}
        return structure.fixed(x)

    return [*map(leaf, values)]


def _call(importer: ProgramImporter, source: Source) -> Json:
    exported, specs = importer.exported, importer.program.call_spec
    records: structure.Records = {}
    arguments = _leaves(importer.arguments)
    for n, x in enumerate(importer.arguments):
        if isinstance(x, str) and x.startswith(MARK):
            arguments[n] = {"generator": x == f"{MARK}{source.argument}"}
    given = structure.tree(specs.in_spec, iter(arguments), None)
    positional, keywords = given["tuple"]
    top, count = importer.program.module_call_graph[0].signature, len(positional["tuple"])
    names = ((top and top.forward_arg_names) or [f"arg{n}" for n in range(count)])[:count]
    results = _leaves(importer.returned)
    call = {
        "args": positional["tuple"],
        "names": names,
        "kwargs": dict(keywords["dict"]),
        "result": structure.tree(_result_specs(exported)[0], iter(results), records),
        **importer.conversions,
    }
    for path, keys in exported.orders.fixed.items():
        call.setdefault("ordered", []).append({"path": path, "keys": keys})
    for result, path in exported.orders.followed.items():
        call.setdefault("followed", []).append({"path": path, "result": result})
    if exported.kept:
        call["kept"] = [*map(asdict, exported.kept)]
    for each in exported.write_backs:
        leaves = (results[x] if isinstance(x, int) else {"argument": x} for x in each.leaves)
        contents = structure.tree(each.spec, leaves, records)
        written = {"path": each.path, "moved": each.moved, "maxlen": each.maxlen}
        call.setdefault("written", []).append(written | {"contents": contents})
    return call
