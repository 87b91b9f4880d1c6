"""From export's symbols for sizes that depend on the data to the counts that stand for them."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fuseline.compiler.frontend.arguments import Call
from fuseline.compiler.frontend.constant_folding import Constants, known_tensor
from fuseline.compiler.frontend.padding import is_counted
from fuseline.compiler.frontend.sizes import Sizes
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ops.constants import filled, is_known
from fuseline.compiler.ops.counted import COUNTING, Counts, is_mask, repeated
from fuseline.compiler.ops.registry import Result, UnsupportedError


class CountedSizes(Sizes):
    """With no `counts`, such sizes stay unknown, and PyTorch holds the tensors that have them."""

    def __init__(self, *args: Any, counts: Counts | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.counts, self._adopted = counts, dict[Any, Index]()

    def _convert(self, expr: Any) -> Index:
        return self._adopted[expr] if expr in self._adopted else super()._convert(expr)

    def adopt(self, results: Any, examples: Any) -> Any:
        """Gives export's new symbols the sizes of these results, and holds the rest to them."""
        found = dict[Any, Index]()
        for x, example in zip(tree_leaves(results), tree_leaves(examples), strict=False):
            is_ours = isinstance(x, torch.Tensor) or (isinstance(x, Value) and not x.is_held)
            if self.counts is None or not is_ours or not isinstance(example, torch.Tensor):
                continue
            for ours, theirs in zip(x.shape, example.shape, strict=False):
                if isinstance(theirs, torch.SymInt) and self._is_new(theirs.node.expr):
                    found[theirs.node.expr] = ours
                elif is_counted(ours) and ours != self.index(theirs):
                    raise UnsupportedError("export took two sizes from the data to be equal")
        self._adopted |= found
        return results

    def _is_new(self, expr: Any) -> bool:
        return bool(expr.is_Symbol and expr not in self._adopted and expr not in self._symbols)

    def lower(self, call: Call, constants: Constants) -> Any:
        """An operator whose result has such a size, or that takes a mask."""
        name, args = call.target._schema.name, [*call.args]
        if self.counts is None or not (name in COUNTING or name == "aten::repeat_interleave"):
            raise UnsupportedError("it counts nothing")
        if name.startswith("aten::index"):
            args[1] = [y for x in args[1] for y in _known_positions(x)]
        args = tree_map_only(torch.Tensor, constants, args)
        if name == "aten::repeat_interleave":
            padded: list[Any] = [*args, None, None]
            x, repeats, dim = padded[:3]
            return self.adopt(repeated(self.counts, x, repeats, dim, _bound(call)), call.example)
        results = COUNTING[name](self.counts, *args)
        if isinstance(results, list):  # Those that nobody asked for are empty.
            results = [
                filled(Result((0,), x.dtype), 0) if _is_empty(example) else x
                for x, example in zip(results, call.example, strict=True)
            ]
        return self.adopt(results, call.example)


def _is_empty(example: torch.Tensor) -> bool:
    return example.ndim == 1 and isinstance(example.shape[0], int) and example.shape[0] == 0


def _known_positions(x: Any) -> list[Any]:
    """A mask that is known picks a known number of elements."""
    x = known_tensor(x) if is_mask(x) and is_known(x) else x
    is_known_mask = isinstance(x, torch.Tensor) and x.dtype is torch.bool and x.ndim > 0
    return [*x.nonzero(as_tuple=True)] if is_known_mask else [x]


def _bound(call: Call) -> int:
    size = None
    if call.target._overloadname == "self_Tensor" and call.kwargs.get("output_size") is None:
        size = call.example.shape[call.args[2] or 0]
    if isinstance(size, torch.SymInt):
        most = size.node.shape_env.bound_sympy(size.node.expr).upper
        if most.is_Integer and most < 1 << 30:
            return int(most)
    raise UnsupportedError("nothing bounds its size")
