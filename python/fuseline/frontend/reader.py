"""Walking an ATen graph: each node is folded, read, decomposed or left to PyTorch."""

import operator
from collections.abc import Iterator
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
from fuseline.frontend.fallback import Fallback, name_of, needs_pytorch
from fuseline.frontend.matching import declined, matches
from fuseline.frontend.meeting import PRODUCTS, saturate
from fuseline.frontend.mutation import is_in_place, out_of_place
from fuseline.frontend.sizes import Sizes
from fuseline.frontend.storage import in_storage_order
from fuseline.ir import scalar as sc
from fuseline.ir.build import at, copy, loop
from fuseline.ir.deferred import ITEMS, Deferred
from fuseline.ir.dtype import DType
from fuseline.ir.graph import Origin, Value, originating
from fuseline.ir.index import Index, Symbolic
from fuseline.kernels.constants import dtype_of, torch_dtype
from fuseline.kernels.pointwise import convert
from fuseline.plugins.readers import Reader, Result, UnsupportedError, find_reader
from fuseline.plugins.view import node_of

_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # where the subgraph is
_NO_EFFECT = ("_assert_tensor_metadata", "sym_constrain_range", "_record_function")
_NUMBERS: dict[type, type] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}


class GraphReader:
    """Values, known tensors and numbers stand in for the results of nodes."""

    def __init__(
        self,
        sizes: Sizes,
        narrow_to: DType | None,
        keep_float32: tuple[str, ...],
        kernels: list[Any],
        refused: list[tuple[Origin, str]] | None,
    ) -> None:
        """The two options serve a graph that came exported. `kernels` are those of plugins."""
        self._kernels, self._refused = kernels, refused
        self.results: dict[Node, Any] = {}
        self.sizes, self.narrow_to, self.keep_float32 = sizes, narrow_to, keep_float32
        self.constants = known.Constants()
        self.fallback = Fallback(sizes, self.constants)
        self.requires: list[tuple[Index, str]] = []
        self.effects: list[Value] = []
        self._decomposing: list[OpOverload] = []

    def result(self, x: Any) -> Any:
        """What the graph returns, as a value, a size or a plain Python value."""
        if isinstance(x, torch.Tensor) and self.fallback.planned(x):
            return self.constants(x)
        if isinstance(x, torch.Tensor | Deferred):
            x = x if isinstance(x, Deferred) else Deferred("aten.clone.default", (x,), torch.Tensor)
            with originating(Origin(x.function)):
                x = self.fallback.call(x.function, x.args, {}, object())[1]
        if isinstance(x, Value) and x.is_held:
            self.effects.append(x)
        return x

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
                self.results = results  # the outermost graph ends last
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
            if self._refused is None:
                raise FuselineError(f"cannot compile {origin}: {error}") from error
            return self.stand_in(origin, error, node.meta.get("val"))

    def stand_in(self, origin: Origin, error: Exception, example: Any) -> Any:
        """Note what cannot be compiled, and give results that let the reading go on."""
        assert self._refused is not None
        self._refused.append((origin, str(error)))
        with originating(origin):
            return self.fallback.call("refused", (), {}, example)[1]

    def _node(self, node: Node, results: dict[Node, Any], origin: Origin) -> Any:
        args: Any = map_arg(node.args, results.__getitem__)
        kwargs: Any = map_arg(node.kwargs, results.__getitem__)
        target, example = node.target, node.meta.get("val")
        name = getattr(target, "__name__", str(target))
        if node.op == "call_module" or name.startswith(_NO_EFFECT):
            return None
        if target is operator.getitem:
            return args[0][args[1]] if node.users else None
        if type(example) in _NUMBERS:
            return self._number(target, args, kwargs, example)
        if isinstance(example, int | float):
            return example
        if name.startswith(("_assert_scalar", "_assert_async")):
            return self._assertion(name_of(target), *args)
        if name in _REGIONS:
            return self.run(args[_REGIONS[name]], list(args[_REGIONS[name] + 1 :]))
        if name == "cond" and isinstance(args[0], int | torch.Tensor):
            return self.run(args[1] if args[0] else args[2], list(args[3]))
        if not isinstance(target, OpOverload):
            return self._in_pytorch(name_of(target), args, kwargs, example)
        if self._kernels and (plugged := self._plugged(node, results)):
            return plugged
        function = out_of_place(target) if is_in_place(target) else target
        assert function is not None, "other mutations have been made explicit"
        call = complete(function, args, dict(kwargs), example)
        return self._operator(node, call, [results[x] for x in node.all_input_nodes], origin)

    def _plugged(self, node: Node, results: dict[Node, Any]) -> Value | None:
        """A plugin's kernel in place of a node. What only that node needed is then dead."""
        for kernel, nodes in matches(self._kernels, node):
            given, planned = (
                [results[x] for x in nodes],
                self.fallback.planned(node.meta.get("val")),
            )
            try:
                if planned is None or any(map(needs_pytorch, given)):
                    raise UnsupportedError("a kernel has one result, and tensors of known sizes")
                if any(isinstance(x, Value) for x in given):  # or it is folded
                    inputs = tree_map_only(torch.Tensor, self.constants, given)
                    return node_of(kernel, inputs, Result(*planned))
            except UnsupportedError as error:
                declined(type(kernel), node, error)
        return None

    def _number(self, target: Any, args: Any, kwargs: Any, example: Any) -> Any:
        kind = _NUMBERS[type(example)]
        with suppress(UnsupportedError):
            if kind is int:
                return self.sizes.index(example)
            if kind is bool:
                holds = self.sizes.condition(example)
                return holds > 0 if isinstance(holds, int) else Deferred("gt", (holds, 0), bool)
        name = name_of(target)
        if kwargs or (isinstance(target, OpOverload) and name not in ITEMS and "sym_" not in name):
            return self._in_pytorch(name, args, kwargs, example)
        if name in ITEMS and isinstance(args[0], torch.Tensor):
            return args[0].item()
        return Deferred(name, args, kind)

    def _assertion(self, name: str, holds: Any, message: str = "") -> None:
        match holds:
            case Deferred("gt", (Symbolic() as size, 0)):
                self.requires.append((size, message))
            case int() | torch.Tensor():
                self.requires.append((int(bool(holds)), message))
            case Value(is_held=False):
                truth = convert(holds, DType.BOOL)
                self._check(at(truth, *truth.axes))
            case Deferred(is_native=True):
                self._check(holds.scalar(DType.BOOL))
            case _ if not isinstance(holds, Deferred) or any(_reads_data(holds)):
                # The others are export's own notes on the sizes that PyTorch returns.
                self._in_pytorch(name, (holds, message), {}, None)

    def _check(self, condition: sc.Scalar) -> None:
        self.effects.append(copy(loop((), DType.BOOL, lambda: sc.checked(condition))))

    def _operator(self, node: Node, call: Call, operands: list[Any], origin: Origin) -> Any:
        reader = find_reader(call.target._schema.name, call.target._schema.overload_name)
        if known.can_fold(call, has_reader=reader is not None):
            return known.fold(call)
        self._note_assumptions(node, call)
        if self.fallback.suits_kernels((call.args, call.kwargs), call.example):
            with suppress(UnsupportedError):
                if reader is not None:
                    return self._read(node, reader, call, origin)
            with suppress(UnsupportedError):
                return self._decomposed(node, call.target, operands, origin)
        elif not any(map(needs_pytorch, tree_leaves((call.args, call.kwargs)))):
            with suppress(UnsupportedError):  # it may only look as if a size came from the data
                return self._decomposed(node, call.target, operands, origin)
        return self._in_pytorch(name_of(call.target), call.args, call.kwargs, call.example)

    def _decomposed(
        self, node: Node, target: OpOverload, operands: list[Any], origin: Origin
    ) -> Any:
        if target in self._decomposing:
            raise UnsupportedError("it decomposes into itself")
        counts = len(self.requires), len(self.effects)
        self._decomposing.append(target)
        try:
            return self.run(decompose(node, target), operands, origin)
        except UnsupportedError:
            del self.requires[counts[0] :], self.effects[counts[1] :]
            raise
        finally:
            self._decomposing.pop()

    def _in_pytorch(self, name: str, args: Any, kwargs: Any, example: Any) -> Any:
        if self._decomposing:
            raise UnsupportedError("a part has no kernel, so the whole operator falls back")
        call, results = self.fallback.call(name, args, kwargs, example)
        if all(x is None for x in tree_leaves(results)):
            self.effects.append(call)
        return results

    def _note_assumptions(self, node: Node, call: Call) -> None:
        """Two operators mean more than their graph says."""
        name = call.target.overloadpacket.__name__
        if name in ("as_strided", "as_strided_copy", "as_strided_scatter"):
            in_storage_order(call, node.all_input_nodes[0].meta["val"], self.sizes)
        if name == "squeeze" and isinstance(x := call.args[0], Value) and x.rank and not x.is_held:
            dims = tree_leaves(call.args[1:]) or range(x.rank)
            sizes = (x.shape[dim] for dim in dims if not isinstance(x.shape[dim], int))
            self.requires += [(n - 1, "a size above 1 where it has a squeeze") for n in sizes]

    def _read(self, node: Node, reader: Reader, call: Call, origin: Origin) -> Any:
        examples = tree_leaves(call.example)
        out = self._result_like(examples[0])
        args, computed = call.args, out
        if self._narrows(call, out, origin):
            assert self.narrow_to is not None
            narrow, computed = torch_dtype(self.narrow_to), Result(out.shape, self.narrow_to)
            args = [saturate(x, narrow) if _is_float(x) else x for x in args]
        keywords = {name: x for name, x in call.kwargs.items() if name in reader.keywords}
        args, keywords = tree_map_only(torch.Tensor, self.constants, (args, keywords))
        try:
            result = reader.function(computed, *args, **keywords)
        except (TypeError, AttributeError):
            if any(isinstance(x, Deferred | Symbolic) for x in tree_leaves((args, keywords))):
                raise UnsupportedError("it needs a number that is known when compiling") from None
            raise
        values = result if isinstance(result, list) else [result]
        if isinstance(call.example, torch.Tensor):
            return _as(values[0], out)
        taken = [
            user.args[1] for user in node.users if user.users and user.target is operator.getitem
        ]
        if any(isinstance(position, int) and position >= len(values) for position in taken):
            raise UnsupportedError("only its first result has a kernel")
        pairs = enumerate(zip(values, examples, strict=False))
        return [_as(x, self._result_like(like)) if n in taken else x for n, (x, like) in pairs]

    def _result_like(self, example: torch.Tensor) -> Result:
        return Result(self.sizes.shape(example), dtype_of(example.dtype))

    def _narrows(self, call: Call, out: Result, origin: Origin) -> bool:
        kept = any(f"{origin.module}.".startswith(f"{path}.") for path in self.keep_float32)
        product = call.target.overloadpacket.__name__ in PRODUCTS
        return self.narrow_to is not None and product and out.dtype.is_float and not kept


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _reads_data(number: Deferred) -> Iterator[bool]:
    yield number.function in ITEMS
    for part in number.args:
        yield from _reads_data(part) if isinstance(part, Deferred) else ()


def _as(value: Value, out: Result) -> Value:
    """Give a value PyTorch's type, and its spelling of sizes, so that equal sizes compare equal."""
    value = convert(value, out.dtype)
    for ours, theirs in zip(value.shape, out.shape, strict=True):
        assert ours == theirs or not isinstance(ours + theirs, int), f"{value} is not {out}"
    return value if value.shape == out.shape else loop(out.shape, out.dtype, partial(at, value))
