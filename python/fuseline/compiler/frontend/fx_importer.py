"""Walking an ATen graph: each node is folded, lowered, decomposed or left to PyTorch."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fuseline.compiler.frontend import constant_folding, higher_order
from fuseline.compiler.frontend.arguments import Call, complete, origin_of
from fuseline.compiler.frontend.constant_folding import known_tensor
from fuseline.compiler.frontend.counted_sizes import CountedSizes
from fuseline.compiler.frontend.decompose import decompose
from fuseline.compiler.frontend.fallback import Fallback, name_of, needs_pytorch
from fuseline.compiler.frontend.mutation import is_in_place, may_alias, out_of_place
from fuseline.compiler.frontend.parameters import Parameters
from fuseline.compiler.frontend.recurrent_operators import ATEN_OPERATORS
from fuseline.compiler.frontend.storage import in_storage_order
from fuseline.compiler.frontend.type_promotion import PRODUCTS, saturate, saturated_weight
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop, through_views
from fuseline.compiler.ir.deferred import ITEMS, Deferred
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Origin, Value, current_origin, originating
from fuseline.compiler.ir.index import Index, Symbolic
from fuseline.compiler.ops import complex as complex_ops
from fuseline.compiler.ops.complex import Complex
from fuseline.compiler.ops.constants import dtype_of, is_known, torch_dtype, weight_of
from fuseline.compiler.ops.control_flow import open_body
from fuseline.compiler.ops.norms import in_training
from fuseline.compiler.ops.pointwise import convert
from fuseline.compiler.ops.registry import Lowering, Result, UnsupportedError, find_lowering
from fuseline.errors import FuselineError

_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}  # where the subgraph is
_NO_EFFECT = (
    "_assert_tensor_metadata",
    "sym_constrain_range",
    "_record_function",
    "promote_types",
    "result_type",
)
SQUEEZED = "a size above 1 where it has a squeeze"
# Eager refuses to make elements from none with these, where a trace may not.
_NEEDS_ELEMENTS = re.compile(r"a?(min|max|minmax)|arg(min|max)|_?(upsample|adaptive)_.*")
_NUMBERS: dict[type, type] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}

# Gives a value in place of a node, from the results of the nodes before it, or else None.
Matcher = Callable[["FxImporter", Node, Mapping[Node, Any]], Value | None]


@dataclass(frozen=True)
class ImportOptions:
    parameters: Parameters = field(default_factory=lambda: Parameters({}))
    states: frozenset[str] = frozenset()  # the tensors that other methods write
    narrow_to: DType | None = None  # this and the next serve a graph that came exported
    keep_float32: tuple[str, ...] = ()
    matcher: Matcher | None = None
    refused: list[tuple[Origin, str]] | None = None  # takes what cannot be compiled, if not raised


class FxImporter:
    """Values, known tensors and numbers stand in for the results of nodes."""

    def __init__(
        self, sizes: CountedSizes, options: ImportOptions, *, has_generator: bool = False
    ) -> None:
        self._has_generator = has_generator
        self._matcher, self._refused = options.matcher, options.refused
        self.narrow_to, self.keep_float32 = options.narrow_to, options.keep_float32
        self.sizes, self.results = sizes, dict[Node, Any]()
        self.constants = constant_folding.Constants()
        self.fallback = Fallback(sizes, self.constants)
        self.requires: list[tuple[Index, str]] = []
        self.effects: list[Value] = []
        self._decomposing: list[OpOverload] = []

    def result(self, x: Any) -> Any:
        """What the graph returns, as a value, a size or a plain Python value."""
        if isinstance(x, torch.Tensor) and self.fallback.planned(x):
            return self.constants(x)
        with suppress(UnsupportedError):
            x = self._paired(x)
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
        if open_body():
            origin = replace(origin, module=current_origin().module, node="")
        try:
            with originating(origin):
                return self._node(node, results, origin)
        except (UnsupportedError, FuselineError) as error:
            if open_body():  # the operator around it takes the blame
                raise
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
        if name == "cond" and isinstance(holds := known_tensor(args[0]), int | torch.Tensor):
            return self.run(args[1] if holds else args[2], list(args[3]))
        if name in higher_order.NAMES and not kwargs:
            with suppress(UnsupportedError), self._attempt():
                lowering = higher_order.HigherOrder(self.run, self.constants, self.fallback)
                return lowering.lower(name, args, example)
        if not isinstance(target, OpOverload):
            return self._in_pytorch(name_of(target), args, kwargs, example)
        if self._matcher and (matched := self._matcher(self, node, results)):
            return matched
        function = (
            out_of_place(target) if is_in_place(target) else ATEN_OPERATORS.get(target, target)
        )
        assert function is not None, "other mutations have been made explicit"
        call = complete(function, args, dict(kwargs), example)
        return self._operator(node, call, [results[x] for x in node.all_input_nodes], origin)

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
        if name in ITEMS and isinstance(known := known_tensor(args[0]), torch.Tensor):
            return known.item()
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
        effects = body.effects if (body := open_body()) else self.effects
        effects.append(copy(loop((), DType.BOOL, lambda: sc.checked(condition))))

    def _operator(self, node: Node, call: Call, operands: list[Any], origin: Origin) -> Any:
        lowering = find_lowering(call.target._schema.name, call.target._schema.overload_name)
        if lowering is None and constant_folding.may_write_statistics(call):
            raise in_training("batch norm changes its statistics")

        def lower() -> Any:
            if lowering is None:
                return self._decomposed(node, call.target, operands, origin)
            return self._lower(node, lowering, call, origin)

        if (folded := self._folded(call, lower, has_lowering=lowering is not None)) is not None:
            return self.sizes.adopt(folded, call.example)
        self._note_assumptions(node, call)
        leaves, routes = tree_leaves((call.args, call.kwargs)), list[Callable[[], Any]]()
        if any(map(_is_complex, (*leaves, *tree_leaves(call.example)))):
            routes.append(partial(self._complex, lowering, call))
        else:
            if lowering is not None and self.fallback.suits_kernels(leaves, call.example):
                routes.append(partial(self._lower, node, lowering, call, origin))
            if not open_body():
                routes.append(partial(self.sizes.lower, call, self.constants))
        routes.append(partial(self._decomposed, node, call.target, operands, origin))
        if not any(needs_pytorch(x) and not _is_complex(x) for x in leaves):
            for route in routes:
                with suppress(UnsupportedError):
                    return route()
        if self._has_generator and higher_order.draws(node):
            raise UnsupportedError(
                "PyTorch has to run it, and cannot be given the torch.Generator. Draw without one"
            )
        return self._in_pytorch(name_of(call.target), call.args, call.kwargs, call.example)

    def _paired(self, x: Any) -> Any:
        """A known complex tensor as its two parts."""
        if not (isinstance(x, torch.Tensor) and x.is_complex()):
            return x
        return Complex.of_pairs(self.constants(torch.view_as_real(x.resolve_conj())))

    def _complex(self, lowering: Lowering | None, call: Call) -> Any:
        example = next(iter(tree_leaves(call.example)), None)
        if not isinstance(example, torch.Tensor) or example.dtype is torch.complex32:
            raise UnsupportedError("it gives no tensor, or one of 16 bits")
        if call.target.namespace not in ("aten", "prims"):
            raise UnsupportedError("its name may mean anything")
        out = Result(self.sizes.shape(example), dtype_of(example.dtype.to_real()))
        args = tree_map_only(torch.Tensor, self.constants, tree_map(self._paired, call.args))
        name, is_complex = call.target.overloadpacket.__name__, example.is_complex()
        try:
            found = complex_ops.lower(
                name, lowering, out, args, call.kwargs, gives_complex=is_complex
            )
        except (TypeError, AttributeError):
            raise UnsupportedError("no kernel takes these arguments") from None
        conformed = partial(_as, out=out)
        if isinstance(found, Complex):
            return found.map(conformed)
        return conformed(found) if isinstance(found, Value) else found

    def _folded(self, call: Call, lower: Callable[[], Any], *, has_lowering: bool) -> Any:
        """None unless all its arguments are known. A view of a weight stays a view."""
        if not constant_folding.can_fold(call, has_lowering=has_lowering):
            return None
        name = call.target.overloadpacket.__name__
        if any(isinstance(x, Value) for x in tree_leaves(call.args)):
            if has_lowering and name.startswith("as_strided"):
                return None
            if may_alias(call.target) or name in ("clone", "_to_copy"):
                with suppress(UnsupportedError):
                    view = lower()
                    if all(isinstance(x, Value) and is_known(x) for x in tree_leaves(view)):
                        return view
        return constant_folding.fold(call, self.constants)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """What turns out to be unsupported leaves no requirement and no check behind."""
        effects = body.effects if (body := open_body()) else self.effects
        counts = len(self.requires), len(effects)
        try:
            yield
        except UnsupportedError:
            del self.requires[counts[0] :], effects[counts[1] :]
            raise

    def _decomposed(
        self, node: Node, target: OpOverload, operands: list[Any], origin: Origin
    ) -> Any:
        if target in self._decomposing:
            raise UnsupportedError("it decomposes into itself")
        self._decomposing.append(target)
        try:
            with self._attempt():
                results = self.run(decompose(node, target), operands, origin)
                return self.sizes.adopt(results, node.meta.get("val"))
        finally:
            self._decomposing.pop()

    def _in_pytorch(self, name: str, args: Any, kwargs: Any, example: Any) -> Any:
        if self._decomposing or open_body():
            raise UnsupportedError("a part has no kernel, so the whole operator falls back")
        call, results = self.fallback.call(name, args, kwargs, example)
        if all(x is None for x in tree_leaves(results)):
            self.effects.append(call)
        return results

    def _note_assumptions(self, node: Node, call: Call) -> None:
        """Some operators mean more than their graph says."""
        name = call.target.overloadpacket.__name__
        if name in ("as_strided", "as_strided_copy", "as_strided_scatter"):
            in_storage_order(call, node.all_input_nodes[0].meta["val"], self.sizes)
        if name == "squeeze" and isinstance(x := call.args[0], Value) and x.rank and not x.is_held:
            dims = tree_leaves(call.args[1:]) or range(x.rank)
            sizes = (x.shape[dim] for dim in dims if not isinstance(x.shape[dim], int))
            self.requires += [(n - 1, SQUEEZED) for n in sizes]
        if _NEEDS_ELEMENTS.fullmatch(name) or (name.endswith("median") and call.args[1:]):
            self._require_elements(call)

    def _require_elements(self, call: Call) -> None:
        x, results = call.args[0], self.fallback.planned(tree_leaves(call.example)[0])
        if isinstance(x, Value) and not x.is_held and results and ix.lower(x.size) < 1:
            holds = ix.maximum(x.size, 1 - ix.product(results[0]))
            if ix.upper(holds) < 1:
                raise FuselineError("its input is empty.")
            self.requires.append((holds, f"an input of {call.target} that is not empty"))

    def _lower(self, node: Node, lowering: Lowering, call: Call, origin: Origin) -> Any:
        examples = tree_leaves(call.example)
        out = self._result_like(examples[0])
        args, computed = call.args, out
        if self._narrows(call, out, origin):
            assert self.narrow_to is not None
            narrow, computed = torch_dtype(self.narrow_to), Result(out.shape, self.narrow_to)
            args = [self._narrowed(x, narrow) for x in args]
        keywords = {name: x for name, x in call.kwargs.items() if name in lowering.keywords}
        args, keywords = tree_map_only(torch.Tensor, self.constants, (args, keywords))
        try:
            result = lowering.function(computed, *args, **keywords)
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

    def _narrowed(self, x: Any, dtype: torch.dtype) -> Any:
        if isinstance(x, Value) and x.dtype.is_float and is_known(x):
            load = through_views(at(x, *x.axes))
            base = self.constants.of_weight(saturated_weight(weight_of(load.attr), dtype))
            return loop(x.shape, base.dtype, lambda *_: at(base, *load.indices))
        return saturate(x, dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x

    def _result_like(self, example: torch.Tensor) -> Result:
        return Result(self.sizes.shape(example), dtype_of(example.dtype))

    def _narrows(self, call: Call, out: Result, origin: Origin) -> bool:
        kept = any(f"{origin.module}.".startswith(f"{path}.") for path in self.keep_float32)
        kept |= bool(self.keep_float32 and open_body())  # whose nodes lack their modules' paths
        product = call.target.overloadpacket.__name__ in PRODUCTS
        return self.narrow_to is not None and product and out.dtype.is_float and not kept


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex | complex) or (isinstance(x, torch.Tensor) and x.is_complex())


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
