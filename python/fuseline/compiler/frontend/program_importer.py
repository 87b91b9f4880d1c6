"""An exported program as a graph: which of its inputs are arguments, weights and state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fuseline.compiler.frontend.constant_folding import Constants, is_supported
from fuseline.compiler.frontend.example_tensors import tensor_of
from fuseline.compiler.frontend.export import Exported
from fuseline.compiler.frontend.fx_importer import FxImporter, ImportOptions
from fuseline.compiler.frontend.size_one import Axis, tensor_arguments
from fuseline.compiler.frontend.sizes import Sizes
from fuseline.compiler.frontend.type_promotion import saturated_weight
from fuseline.compiler.ir.graph import Graph, Input, Origin, State, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.weight import Literal, fixed_value
from fuseline.compiler.ops.constants import dtype_of
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import UnsupportedError
from fuseline.errors import FuselineError


def _written(output: OutputSpec) -> tuple[bool, str | None]:
    """Whether it is an argument that is mutated, and its name, which a buffer may have too."""
    return output.kind is OutputKind.USER_INPUT_MUTATION, output.target


def mutated_by(program: ExportedProgram) -> set[tuple[bool, str | None]]:
    outputs = program.graph_signature.output_specs
    return {_written(x) for x in outputs if x.kind is not OutputKind.USER_OUTPUT}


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

    def ordered(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The leaves of a call, as tensors, in the order that the program takes them."""
        names = self.program.call_spec.in_spec.children()[1].context
        if set(names) != set(kwargs):
            raise FuselineError(f"the model takes the keyword arguments {names}, not {[*kwargs]}.")
        leaves = tree_leaves((tuple(args), [kwargs[name] for name in names]))
        if len(leaves) != len(self.arguments):
            raise FuselineError(f"the model takes {len(self.arguments)} values, not {len(leaves)}.")
        return [*map(tensor_of, leaves)]

    def graph(self, fixed: Mapping[Axis, Index] | None = None) -> Graph:
        """`fixed` gives other values to the symbols of the arguments' dynamic axes."""
        signature = self.program.graph_signature
        nodes = self.program.graph.find_nodes(op="placeholder")
        examples = list(zip(signature.input_specs, (x.meta.get("val") for x in nodes), strict=True))
        sizes = Sizes(self.program, two_is_meant=self.two_is_meant, refused=self._refused)
        for (n, axis), size in (fixed or {}).items():
            sizes.fix(tensor_arguments(self.program)[n].shape[axis], size)
        importer = FxImporter(sizes, self.options)
        for memory in self.exported.baked:
            self.options.parameters.fix(memory)
        self._states: dict[str, Value] = {}
        given = [(spec, self._placeholder(spec, example, importer)) for spec, example in examples]
        results = map(
            importer.result, importer.run(self.program.graph_module, [x for _, x in given])
        )

        self.results = importer.results
        targets = {
            (spec.kind is InputKind.USER_INPUT, spec.target or spec.arg.name): x
            for spec, x in given
        }
        self.arguments = [x for spec, x in given if spec.kind is InputKind.USER_INPUT]
        self.returned, updates = [], {}
        for output, result in zip(signature.output_specs, results, strict=True):
            if output.kind is OutputKind.USER_OUTPUT:
                self.returned.append(result)
            else:
                target = targets[_written(output)]
                if result.is_held:
                    raise FuselineError(f"'{output.target}' gets a size that depends on the data.")
                updates[target] = convert(result, target.dtype)
        inputs, outputs = (
            [x for x in xs if isinstance(x, Value) and not x.is_held]
            for xs in (self.arguments, self.returned)
        )
        return Graph(
            inputs, outputs, updates, [*sizes.guards(), *importer.requires], importer.effects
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
            return Value(Input(name, strides), (), sizes.shape(example), dtype_of(example.dtype))
        except UnsupportedError as error:
            if self._refused is None:
                raise FuselineError(f"cannot compile '{name}': {error}.") from None
            return importer.stand_in(Origin(f"'{name}'"), error, object())

    def _tensor(self, name: str, constants: Constants) -> torch.Tensor | Value:
        data = self._tensors.get(name)
        if not isinstance(data, torch.Tensor):
            raise UnsupportedError(
                "it is an object that only PyTorch can use, such as a torch.Generator. Pass what "
                "the model takes from it as a tensor"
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
