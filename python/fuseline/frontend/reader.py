"""Walking an ATen graph: each node is folded, read, decomposed or left to PyTorch."""

import operator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.errors import FuselineError
from fuseline.frontend import known
from fuseline.frontend.arguments import Call, complete, origin_of
from fuseline.frontend.decompose import decompose
from fuseline.frontend.fallback import host_call
from fuseline.frontend.mutation import is_in_place, out_of_place
from fuseline.frontend.narrowing import PRODUCTS, saturate
from fuseline.frontend.sizes import Sizes
from fuseline.ir.build import at, loop
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Origin, Value, originating
from fuseline.ir.index import Index
from fuseline.kernels.constants import dtype_of, torch_dtype
from fuseline.kernels.pointwise import convert
from fuseline.plugins.registry import Reader, Result, UnsupportedError, find_reader

_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # where the subgraph is
_NO_EFFECT = ("_assert_tensor_metadata", "sym_constrain_range", "_record_function")


class GraphReader:
    """Values, known tensors and sizes stand in for the results of nodes."""

    def __init__(
        self, sizes: Sizes, narrow_to: DType | None, keep_float32: tuple[str, ...]
    ) -> None:
        """For a graph that came exported: the type of its products, and the modules to spare."""
        self.sizes, self.narrow_to, self.keep_float32 = sizes, narrow_to, keep_float32
        self.constants = known.Constants()
        self.requires: list[tuple[Index, str]] = []

    def values(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, self.constants, tree)

    def run(self, module: GraphModule, inputs: list[Any], origin: Origin | None = None) -> Any:
        results: dict[Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                results[node] = next(given)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                results[node] = found.detach().cpu() if isinstance(found, torch.Tensor) else found
            elif node.op == "output":
                return map_arg(node.args[0], results.__getitem__)
            elif origin:  # within a decomposition, whose operator takes the blame
                results[node] = self._node(node, results, origin)
            else:
                results[node] = self._attributed(node, results)
        raise AssertionError("a graph ends with its output")

    def _attributed(self, node: Node, results: dict[Node, Any]) -> Any:
        origin = origin_of(node)
        try:
            with originating(origin):
                return self._node(node, results, origin)
        except (UnsupportedError, FuselineError) as error:
            raise FuselineError(f"cannot compile {origin}: {error}") from error

    def _node(self, node: Node, results: dict[Node, Any], origin: Origin) -> Any:
        args: Any = map_arg(node.args, results.__getitem__)
        kwargs = map_arg(node.kwargs, results.__getitem__)
        target, example = node.target, node.meta.get("val")
        name = getattr(target, "__name__", str(target))
        if node.op == "call_module" or name.startswith(_NO_EFFECT):
            return None
        if isinstance(example, torch.SymInt):
            return self.sizes.index(example)
        if isinstance(example, torch.SymBool):
            return self.sizes.condition(example)
        if name.startswith("_assert_scalar"):
            self.requires.append((int(args[0]) if isinstance(args[0], bool) else args[0], args[1]))
            return None
        if isinstance(example, int | float):
            return example
        if target is operator.getitem:
            return args[0][args[1]] if node.users else None
        if name in _REGIONS:
            if name == "wrap_with_autocast" and args[2]:
                raise UnsupportedError("autocast is not supported. Use dtype= instead.")
            return self.run(args[_REGIONS[name]], list(args[_REGIONS[name] + 1 :]))
        if not isinstance(target, OpOverload):
            raise UnsupportedError("it is not an operator on tensors")
        function = out_of_place(target) if is_in_place(target) else target
        assert function is not None, "other mutations have been made explicit"
        call = complete(function, args, dict(kwargs), example)
        return self._operator(node, call, [results[x] for x in node.all_input_nodes], origin)

    def _operator(self, node: Node, call: Call, operands: list[Any], origin: Origin) -> Any:
        reader = find_reader(call.target._schema.name, call.target._schema.overload_name)
        if known.can_fold(call, has_reader=reader is not None):
            return known.fold(call)
        self._note_assumptions(node, call)
        reason = "it has no kernel"
        try:
            if reader is not None:
                return self._read(node, reader, call, origin)
        except UnsupportedError as error:
            reason = str(error)
        with suppress(UnsupportedError):
            return self.run(decompose(node, call.target), operands, origin)
        if node.meta.get("decomposed"):  # let the whole operator fall back
            raise UnsupportedError(reason)
        try:
            call.args, call.kwargs = self.values((call.args, call.kwargs))
            return host_call(call, self.sizes)
        except UnsupportedError as error:
            raise UnsupportedError(f"{reason}, and it cannot fall back: {error}.") from None

    def _note_assumptions(self, node: Node, call: Call) -> None:
        """Two operators mean more than their graph says."""
        name = call.target.overloadpacket.__name__
        if name.startswith("as_strided"):
            source = node.all_input_nodes[0].meta["val"]
            if not source.is_contiguous() or source.storage_offset() != 0:
                raise UnsupportedError("it depends on eager's strides. Apply it to a .clone().")
        if name == "squeeze" and isinstance(x := call.args[0], Value) and x.rank:
            dims = tree_leaves(call.args[1:]) or range(x.rank)
            sizes = (x.shape[dim] for dim in dims if not isinstance(x.shape[dim], int))
            self.requires += [(n - 1, "a size above 1 where it has a squeeze") for n in sizes]

    def _read(self, node: Node, reader: Reader, call: Call, origin: Origin) -> Any:
        examples = tree_leaves(call.example)
        out = Result(self.sizes.shape(examples[0]), dtype_of(examples[0].dtype))
        args, computed = call.args, out
        if self._narrows(call, out, origin):
            assert self.narrow_to is not None
            narrow, computed = torch_dtype(self.narrow_to), Result(out.shape, self.narrow_to)
            args = [saturate(x, narrow) if _is_float(x) else x for x in args]
        keywords = {name: x for name, x in call.kwargs.items() if name in reader.keywords}
        result = reader.function(computed, *self.values(args), **self.values(keywords))
        values = result if isinstance(result, list) else [result]
        if isinstance(call.example, torch.Tensor):
            return _shaped(convert(values[0], out.dtype), out)
        taken = [user.args[1] for user in node.users if user.users]
        if any(isinstance(position, int) and position >= len(values) for position in taken):
            raise UnsupportedError("only its first result has a kernel")
        return values

    def _narrows(self, call: Call, out: Result, origin: Origin) -> bool:
        kept = any(f"{origin.module}.".startswith(f"{path}.") for path in self.keep_float32)
        product = call.target.overloadpacket.__name__ in PRODUCTS
        return self.narrow_to is not None and product and out.dtype.is_float and not kept


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _shaped(value: Value, out: Result) -> Value:
    """Give a value PyTorch's spelling of its sizes, so that equal sizes compare equal."""
    for ours, theirs in zip(value.shape, out.shape, strict=True):
        assert ours == theirs or not isinstance(ours + theirs, int), f"{value} is not {out}"
    return value if value.shape == out.shape else loop(out.shape, out.dtype, partial(at, value))
