"""Export takes a dynamic size to be above 1. This finds where that has shaped its graph.

The model may have branched on it, and PyTorch may have simplified a size with it: `x[:2]` has two
rows. It is then exported again with such sizes fixed at 1.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.frontend.torch_patches import silenced

Axis = tuple[int, int]  # which of the tensor arguments, and which of its axes


def tensor_arguments(program: ExportedProgram) -> list[torch.Tensor]:
    """As fake tensors, with symbolic sizes."""
    names = set(program.graph_signature.user_inputs)
    nodes = (x for x in program.graph.find_nodes(op="placeholder") if x.name in names)
    return [x.meta["val"] for x in nodes if isinstance(x.meta.get("val"), torch.Tensor)]


def symbol_of(size: int | torch.SymInt) -> Any:
    """The one SymPy symbol that the size of an argument depends on, or None."""
    symbols = () if isinstance(size, int) else size.node.expr.free_symbols
    return next(iter(symbols)) if len(symbols) == 1 else None


def _solved(size: Any) -> dict[Any, int]:
    """The value of its symbol in the example."""
    if (symbol := symbol_of(size)) is None:
        return {}
    offset, at_one = (int(size.node.expr.subs(symbol, k)) for k in (0, 1))
    return {symbol: (size.node.hint - offset) // (at_one - offset)}


def _at(size: int | torch.SymInt, values: dict[Any, int]) -> int | None:
    """None if it depends on the data."""
    if isinstance(size, int):
        return size
    return (
        int(size.node.expr.subs(values)) if size.node.expr.free_symbols <= values.keys() else None
    )


class _ShapeCheck(Interpreter):
    """Runs a graph on fake tensors, and raises where a shape is not the one that export noted."""

    def __init__(self, program: ExportedProgram, values: dict[Any, int]) -> None:
        super().__init__(program.graph_module)
        self._values = values

    def run_node(self, n: Node) -> Any:
        noted = n.meta.get("val")
        if n.op == "placeholder" and isinstance(noted, torch.Tensor):
            shape: Any = [_at(size, self._values) for size in noted.shape]
            return torch.empty(shape, dtype=noted.dtype, device=noted.device)
        result = noted if n.op == "placeholder" else super().run_node(n)
        for x, like in zip(tree_leaves(result), tree_leaves(noted), strict=False):
            if isinstance(x, torch.Tensor) and isinstance(like, torch.Tensor):
                sizes = zip(x.shape, (_at(size, self._values) for size in like.shape), strict=True)
                if any(isinstance(size, int) and due not in (None, size) for size, due in sizes):
                    raise ValueError(n.name)
        return result


def _holds(program: ExportedProgram, values: dict[Any, int]) -> bool:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    try:
        with mode, silenced(FakeTensorMode.__module__), torch.no_grad():
            _ShapeCheck(program, values).run()
    except Exception:
        return False
    return True


def turning_points(
    program: ExportedProgram, conditions: Sequence[torch.SymBool] = ()
) -> list[set[Axis]]:
    """Sets of axes. The graph may not hold where the symbols of all in a set are 1."""
    axes: dict[Any, set[Axis]] = {}
    examples: dict[Any, int] = {}
    for n, x in enumerate(tensor_arguments(program)):
        for axis, size in enumerate(x.shape):
            if isinstance(size, torch.SymInt) and (symbol := symbol_of(size)) is not None:
                examples |= _solved(size)
                if program.range_constraints[symbol].lower <= 2:
                    axes.setdefault(symbol, set()).add((n, axis))
    tested = [x for x in {x.node.expr for x in conditions} if x.free_symbols <= examples.keys()]
    found: list[set[Any]] = []
    for count in range(1, len(axes) + 1):
        for ones in map(set, itertools.combinations(axes, count)):
            if not any(fewer <= ones for fewer in found):
                values = examples | dict.fromkeys(ones, 1)
                turns = any(x.subs(values) != x.subs(examples) for x in tested)
                if turns or (count in (1, len(axes)) and not _holds(program, values)):
                    found.append(ones)
    return [{axis for symbol in ones for axis in axes[symbol]} for ones in found]


def sizes_at_one(
    program: ExportedProgram, axes: Iterable[Axis], *, two_is_meant: bool
) -> dict[Axis, int] | None:
    """Those of these axes where their symbols are 1. None if the model never has them."""
    sizes = {(n, d): tensor_arguments(program)[n].shape[d] for n, d in sorted(axes)}
    ones = dict.fromkeys(map(symbol_of, sizes.values()), 1)
    if two_is_meant and any(program.range_constraints[x].lower > 1 for x in ones):
        return None
    return {axis: _at(size, ones) or 0 for axis, size in sizes.items()}


def at_other_sizes(program: ExportedProgram, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """The examples again, without values: with each dynamic size one off, and with each at 1."""
    fakes = tensor_arguments(program)
    sizes = (size for x in fakes for size in x.shape if isinstance(size, torch.SymInt))
    examples = {symbol: value for size in sizes for symbol, value in _solved(size).items()}
    ranges = program.range_constraints
    near = {x: n + 1 if n < ranges[x].upper else n - 1 for x, n in examples.items()}
    ones = {x: 1 if ranges[x].lower <= 2 else n for x, n in examples.items()}

    def resized(values: dict[Any, int]) -> tuple[Any, Any]:
        shapes: Any = ([_at(size, values) for size in x.shape] for x in fakes)
        return tree_map_only(torch.Tensor, lambda x: x.new_empty(next(shapes)), (args, kwargs))  # type: ignore[no-any-return]

    return [resized(values) for values in (near, ones) if values != examples]
