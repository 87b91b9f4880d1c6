"""An exported program as a graph: which of its inputs are arguments, weights and state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.constant_folding import Constants, is_supported
from fuseline.compiler.frontend.counted_sizes import CountedSizes
from fuseline.compiler.frontend.example_tensors import tensor_of
from fuseline.compiler.frontend.export import Exported
from fuseline.compiler.frontend.fx_importer import SQUEEZED, FxImporter, ImportOptions
from fuseline.compiler.frontend.generators import DEFAULT
from fuseline.compiler.frontend.padding import Padding, always_holds, is_counted
from fuseline.compiler.frontend.size_one import Axis, tensor_arguments
from fuseline.compiler.frontend.type_promotion import saturated_weight
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Graph, Input, Origin, State, Value
from fuseline.compiler.ir.index import Index, Symbolic
from fuseline.compiler.ir.weight import Literal, fixed_value
from fuseline.compiler.ops.complex import Complex
from fuseline.compiler.ops.constants import dtype_of
from fuseline.compiler.ops.counted import Counts
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.random_bits import drawing_from, next_key
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError
from fuseline.format.flat import Json


def _written(output: OutputSpec) -> tuple[bool, str | None]:
    """Whether it is an argument that is mutated, and its name, which a buffer may have too."""
    return output.kind is OutputKind.USER_INPUT_MUTATION, output.target


def mutated_by(program: ExportedProgram) -> set[tuple[bool, str | None]]:
    outputs = program.graph_signature.output_specs
    return {_written(x) for x in outputs if x.kind is not OutputKind.USER_OUTPUT}


def inputs_of(
    program: ExportedProgram, arguments: Sequence[Any], weights: Mapping[str, Any]
) -> list[Any]:
    """For PyTorch to run its graph on, from the leaves of a call. What it may write is a copy."""
    given, stored = iter(arguments), {**program.constants, **program.state_dict, **weights}
    written, inputs = {name for _, name in mutated_by(program)}, []
    for spec in program.graph_signature.input_specs:
        own = spec.kind is InputKind.USER_INPUT
        x = next(given) if own else stored[spec.target or ""]
        inputs.append(x.clone() if torch.is_tensor(x) and (own or spec.target in written) else x)
    return inputs


def _is_planned(x: Any) -> bool:
    return isinstance(x, Value) and not x.is_held


class ProgramImporter:
    """Imports one program, as many times as there are methods to make of it."""

    def __init__(self, exported: Exported, options: ImportOptions, *, two_is_meant: bool) -> None:
        self.exported, self.options, self.two_is_meant = exported, options, two_is_meant
        self.program = program = exported.program
        self._refused, self.narrows = options.refused, options.narrow_to is not None
        self._tensors = {**program.constants, **program.state_dict}
        self.mutated = mutated_by(program)
        # The leaves of the call and of its result, as last read: values, and plain Python ones.
        self.arguments: list[Any] = []
        self.returned: list[Any] = []
        self.results: dict[Node, Any] = {}  # of each node
        self.conversions: Json = {}  # of outputs to results, as docs/format.md has them in `call`

    def ordered(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The leaves of a call, as tensors, in the order that the program takes them."""
        names = self.program.call_spec.in_spec.children()[1].context
        if set(names) != set(kwargs):
            raise FuselineError(f"the model takes the keyword arguments {names}, not {[*kwargs]}.")
        leaves = tree_leaves((tuple(args), [kwargs[name] for name in names]))
        if len(leaves) != (count := self.program.call_spec.in_spec.num_leaves):
            raise FuselineError(f"the model takes {count} values, not {len(leaves)}.")
        return [*map(tensor_of, leaves)]

    def graph(self, fixed: Mapping[Axis, Index] | None = None) -> Graph:
        """`fixed` gives other values to the symbols of the arguments' dynamic axes."""
        known = len(self._refused or ())
        graph = self._read(fixed, counts := Counts())
        try:
            return self._padded(graph, Padding(counts)) if counts.values else graph
        except UnsupportedError:  # Then PyTorch holds every tensor whose size is from the data.
            del (self._refused or [])[known:]
            return self._read(fixed, None)

    def _padded(self, graph: Graph, padding: Padding) -> Graph:
        sizes = (x for x in self.returned if isinstance(x, Symbolic))
        checks = [(x, why) for x, why in graph.requires if is_counted(x) and not always_holds(x)]
        # Eager accepts more than these do: it squeezes a count of 1, or broadcasts it.
        if is_counted(*sizes) or any(why == SQUEEZED or " Eq(" in why for _, why in checks):
            raise UnsupportedError("a result's number or shape turns on the data")
        outputs, counted = [*map(padding.zeroed, graph.outputs)], []
        for n, x in enumerate(graph.outputs):
            for axis in (d for d, size in enumerate(x.shape) if is_counted(size)):
                counted.append({"output": n, "axis": axis, "size": len(outputs)})
                outputs.append(padding.size(x.shape[axis]))
        updates = {target: padding(x) for target, x in graph.updates.items()}
        effects = [*map(padding, graph.effects)]
        effects += (padding.check(x) for x, _ in checks)
        self.conversions |= {"counted": counted} if counted else {}
        self.results = {
            node: padding.done(x) if isinstance(x, Value) else x for node, x in self.results.items()
        }
        requires = [x for x in graph.requires if not is_counted(x[0])]
        return Graph(graph.inputs, outputs, updates, requires, effects)

    def _read(self, fixed: Mapping[Axis, Index] | None, counts: Counts | None) -> Graph:
        signature = self.program.graph_signature
        nodes = self.program.graph.find_nodes(op="placeholder")
        examples = list(zip(signature.input_specs, (x.meta.get("val") for x in nodes), strict=True))
        sizes = CountedSizes(
            self.program, two_is_meant=self.two_is_meant, refused=self._refused, counts=counts
        )
        for (n, axis), size in (fixed or {}).items():
            sizes.fix(tensor_arguments(self.program)[n].shape[axis], size)
        has_generator = self.exported.source not in (None, DEFAULT)
        importer = FxImporter(sizes, self.options, has_generator=has_generator)
        for memory in self.exported.baked:
            self.options.parameters.fix(memory)
        self._states: dict[str, Value] = {}
        self._pairs: dict[str, Value] = {}  # the inputs that hold complex numbers
        given = [(spec, self._placeholder(spec, example, importer)) for spec, example in examples]
        key = Value(State("fuseline.random", None, random=True), (), (), DType.INT64)
        with drawing_from(key) as stream:
            ends = importer.run(self.program.graph_module, [x for _, x in given])
        results = map(importer.result, ends)

        self.results = importer.results
        targets = {
            (spec.kind is InputKind.USER_INPUT, spec.target or spec.arg.name): x
            for spec, x in given
        }
        own = ((spec.arg.name, x) for spec, x in given if spec.kind is InputKind.USER_INPUT)
        self.arguments = [self._pairs.get(name, x) for name, x in own]
        self.returned, updates = [], {key: next_key(key)} if stream.is_used else {}
        for output, result in zip(signature.output_specs, results, strict=True):
            if output.kind is OutputKind.USER_OUTPUT:
                self.returned.append(result)
            else:
                target = targets[_written(output)]
                if result.is_held or is_counted(*result.shape):
                    raise FuselineError(f"'{output.target}' gets a size that depends on the data.")
                updates[target] = convert(result, target.dtype)
        tensors = (x for x in self.returned if isinstance(x, Complex) or _is_planned(x))
        paired = [n for n, x in enumerate(tensors) if isinstance(x, Complex)]
        self.conversions = {"complex": paired} if paired else {}
        self.returned = [x.pairs() if isinstance(x, Complex) else x for x in self.returned]
        inputs, outputs = ([*filter(_is_planned, xs)] for xs in (self.arguments, self.returned))
        if self._pairs:
            self.conversions["complex_inputs"] = [*map(inputs.index, self._pairs.values())]
        return Graph(
            inputs,
            outputs,
            updates,
            [*sizes.guards(self.exported.guards_in_region), *importer.requires],
            importer.effects,
        )

    def _placeholder(self, spec: InputSpec, example: Any, importer: FxImporter) -> Any:
        """What stands for an input of the ATen graph: a value, a known tensor or a Python value."""
        name, sizes = spec.target or spec.arg.name, importer.sizes
        try:
            if spec.kind is not InputKind.USER_INPUT:
                return self._tensor(name, importer.constants)
            if isinstance(example, torch.SymInt):
                raise UnsupportedError("it is a dynamic int. Pass it as a tensor instead")
            if not isinstance(example, torch.Tensor):
                return getattr(spec.arg, "value", None)
            if example.layout is not torch.strided:
                raise UnsupportedError("it is sparse. Pass its .to_dense(), or its parts")
            sizes.declare(name, example.shape)
            matter = spec.arg.name in self.exported.strided
            strides = tuple(map(sizes.index, example.stride())) if matter else None
            if example.is_complex():
                if matter or (True, name) in self.mutated or example.dtype is torch.complex32:
                    raise UnsupportedError(
                        f"it is {example.dtype}, and has 16 bits, is changed or has strides that "
                        "matter. Pass its torch.view_as_real"
                    )
                shape, part = (*sizes.shape(example), 2), dtype_of(example.dtype.to_real())
                pairs = self._pairs[spec.arg.name] = Value(Input(name), (), shape, part)
                return Complex.of_pairs(pairs)
            return Value(Input(name, strides), (), sizes.shape(example), dtype_of(example.dtype))
        except UnsupportedError as error:
            if self._refused is None:
                raise FuselineError(f"cannot compile '{name}': {error}.") from None
            return importer.stand_in(Origin(f"'{name}'"), error, object())

    def _tensor(self, name: str, constants: Constants) -> torch.Tensor | Value:
        data = self._tensors.get(name)
        if not isinstance(data, torch.Tensor):
            raise UnsupportedError(
                "it is an object that only PyTorch can use. If it is the torch.Generator of an "
                "exported program, compile the module itself"
            )
        if data.is_meta:
            raise UnsupportedError("it is on the meta device, and has no values. Load the weights")
        parameters = self.options.parameters
        if (False, name) in self.mutated or name in self.options.states:
            named = parameters.bindings.get(name)  # what was exported may be a copy of it
            initial = (
                saturated_weight(named.weight, data.dtype)
                if named
                else Literal(data.detach().cpu())
            )
            state = Value(State(name, initial), (), tuple(data.shape), dtype_of(data.dtype))
            return self._states.setdefault(name, state)
        if (weight := parameters.weight_of(data, name)) is None:
            data = self._tensors[name] = data.detach().cpu()
            return data
        if is_supported(data):
            return constants.of_weight(weight)
        return fixed_value(weight, f"to stay as it is, since no kernel takes {data.dtype}")
