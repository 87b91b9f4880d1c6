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


def hint(size: int | torch.SymInt) -> int:
    """Its value in the example."""
    return size if isinstance(size, int) else int(size.node.hint)


def affine(size: int | torch.SymInt) -> tuple[Any, int, int] | None:
    """Its symbol, scale and offset, if the size is `scale * symbol + offset`."""
    if isinstance(size, int) or (symbol := symbol_of(size)) is None:
        return None
    offset, term = size.node.expr.as_coeff_Add()
    scale, rest = term.as_coeff_Mul()
    return (symbol, int(scale), int(offset)) if rest == symbol and scale.is_Integer else None


def example_values(sizes: Iterable[Any]) -> dict[Any, int]:
    """Those of their symbols."""
    forms = ((size, affine(size)) for size in sizes)
    return {form[0]: (hint(size) - form[2]) // form[1] for size, form in forms if form}


def size_at(size: int | torch.SymInt, values: dict[Any, int]) -> int | None:
    """None if it depends on the data, or on other symbols."""
    if isinstance(size, int):
        return size
    found = size.node.expr.subs(values)
    return None if found.free_symbols else int(found)


def guards_of(shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """All those of the trace that the shapes are from."""
    sizes = (size for shape in shapes for size in shape if isinstance(size, torch.SymInt))
    return next((list(size.node.shape_env.guards) for size in sizes), [])


class _ShapeCheck(Interpreter):
    """Runs a graph on fake tensors, and raises where a shape is not the one that export noted."""

    def __init__(self, program: ExportedProgram, values: dict[Any, int]) -> None:
        super().__init__(program.graph_module)
        self._values = values

    def run_node(self, n: Node) -> Any:
        noted = n.meta.get("val")
        if n.op == "placeholder" and isinstance(noted, torch.Tensor):
            shape: Any = [size_at(size, self._values) for size in noted.shape]
            return torch.empty(shape, dtype=noted.dtype, device=noted.device)
        result = noted if n.op == "placeholder" else super().run_node(n)
        for x, like in zip(tree_leaves(result), tree_leaves(noted), strict=False):
            if isinstance(x, torch.Tensor) and isinstance(like, torch.Tensor):
                noted_sizes = (size_at(size, self._values) for size in like.shape)
                sizes = zip(x.shape, noted_sizes, strict=True)
                if any(isinstance(size, int) and due not in (None, size) for size, due in sizes):
                    raise ValueError(n.name)
        return result


def holds_at(program: ExportedProgram, values: dict[Any, int]) -> bool:
    """Whether its operators take those sizes, and give the shapes that export noted."""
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
                examples |= example_values([size])
                if program.range_constraints[symbol].lower <= 2:
                    axes.setdefault(symbol, set()).add((n, axis))
    tested = [x for x in {x.node.expr for x in conditions} if x.free_symbols <= examples.keys()]
    found: list[set[Any]] = []
    for count in range(1, len(axes) + 1):
        for ones in map(set, itertools.combinations(axes, count)):
            if not any(fewer <= ones for fewer in found):
                values = examples | dict.fromkeys(ones, 1)
                turns = any(x.subs(values) != x.subs(examples) for x in tested)
                if turns or (count in (1, len(axes)) and not holds_at(program, values)):
                    found.append(ones)
    return [{axis for symbol in ones for axis in axes[symbol]} for ones in found]


def at_other_sizes(program: ExportedProgram, args: Any, kwargs: Any) -> list[tuple[Any, Any]]:
    """The examples again, without values: with each dynamic size one off, and with each at 1."""
    fakes = tensor_arguments(program)
    examples = example_values(size for x in fakes for size in x.shape)
    ranges = program.range_constraints
    near = {x: n + 1 if n < ranges[x].upper else n - 1 for x, n in examples.items()}
    ones = {x: 1 if ranges[x].lower <= 2 else n for x, n in examples.items()}

    def resized(values: dict[Any, int]) -> tuple[Any, Any]:
        shapes: Any = ([size_at(size, values) for size in x.shape] for x in fakes)
        return tree_map_only(torch.Tensor, lambda x: x.new_empty(next(shapes)), (args, kwargs))  # type: ignore[no-any-return]

    return [resized(values) for values in (near, ones) if values != examples]
