"""An exported program as a graph: which of its inputs are arguments, weights and state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fuseline.errors import FuselineError
from fuseline.frontend.examples import tensor_of
from fuseline.frontend.export import Exported
from fuseline.frontend.reader import GraphReader
from fuseline.frontend.size_one import Axis, tensor_arguments
from fuseline.frontend.sizes import Sizes
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Graph, Input, Origin, State, Value
from fuseline.ir.index import Index
from fuseline.kernels.constants import dtype_of
from fuseline.kernels.pointwise import convert
from fuseline.plugins.readers import UnsupportedError
from fuseline.plugins.validation import usable


def _written(output: OutputSpec) -> tuple[bool, str | None]:
    """Whether it is an argument that is mutated, and its name, which a buffer may have too."""
    return output.kind is OutputKind.USER_INPUT_MUTATION, output.target


class Reading:
    """Reads one program, as many times as there are methods to make of it."""

    def __init__(
        self,
        exported: Exported,
        narrow_to: DType | None = None,
        keep_float32: Sequence[str] = (),
        *,
        two_is_meant: bool = False,
        plain: bool = False,
        refused: list[tuple[Origin, str]] | None = None,
    ) -> None:
        """If `plain`, no plugin's kernel is looked for."""
        self.exported, self._two_is_meant = exported, two_is_meant
        self.program = program = exported.program
        self._options = (
            narrow_to,
            tuple(keep_float32),
            [] if plain else [*usable("kernels").values()],
        )
        self._refused, self.narrows = refused, narrow_to is not None
        self._tensors = {**program.constants, **program.state_dict}
        outputs = program.graph_signature.output_specs
        self.mutated = {_written(x) for x in outputs if x.kind is not OutputKind.USER_OUTPUT}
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
        sizes = Sizes(self.program, two_is_meant=self._two_is_meant, refused=self._refused)
        for (n, axis), size in (fixed or {}).items():
            sizes.fix(tensor_arguments(self.program)[n].shape[axis], size)
        reader = GraphReader(sizes, *self._options, self._refused)
        self._states: dict[str, Value] = {}
        given = [(spec, self._placeholder(spec, example, reader)) for spec, example in examples]
        results = map(reader.result, reader.run(self.program.graph_module, [x for _, x in given]))

        self.results = reader.results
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
        return Graph(inputs, outputs, updates, [*sizes.guards(), *reader.requires], reader.effects)

    def _placeholder(self, spec: InputSpec, example: Any, reader: GraphReader) -> Any:
        """What stands for an input of the ATen graph: a value, a known tensor or a Python value."""
        name, sizes = spec.target or spec.arg.name, reader.sizes
        try:
            if spec.kind is not InputKind.USER_INPUT:
                return self._tensor(name)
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
            return reader.stand_in(Origin(f"'{name}'"), error, object())

    def _tensor(self, name: str) -> torch.Tensor | Value:
        data = self._tensors.get(name)
        if not isinstance(data, torch.Tensor):
            raise UnsupportedError("it is not a tensor")
        if data.is_meta:
            raise UnsupportedError("it is on the meta device, and has no values. Load the weights")
        data = self._tensors[name] = data.detach().cpu()
        if (False, name) in self.mutated:
            state = Value(State(name, data), (), tuple(data.shape), dtype_of(data.dtype))
            return self._states.setdefault(name, state)
        return data
