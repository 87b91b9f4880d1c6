"""A dispatch of loops, made ready to schedule: axes in memory order, and reductions in phases."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuseline.compiler.backends.arguments import Arguments, Pointer, read, write
from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Binary, Index, Var
from fuseline.compiler.ir.scalar import Scalar


def extent(axes: Sequence[Var]) -> Index:
    return ix.product(axis.extent for axis in axes)


def numbered(axes: Sequence[Var], position: Index) -> dict[Var, Index]:
    """The point of `axes` at a row-major position."""
    return ix.bind(axes, ix.unflatten(position, [axis.extent for axis in axes]))


def _weight(access: Scalar) -> int:
    """How much it matters that an access is contiguous. A scattered write costs the most."""
    return ix.upper(access.attr.buffer.value.size) * (3 if access.op == "write" else 1)


@dataclass
class Nest:
    outer: list[Var]
    inner: list[Var]
    writes: list[Scalar]
    lanes_inside: bool = False  # whether the last inner axis has the lanes, or the last outer one

    @staticmethod
    def of(group: Group, arguments: Arguments) -> "Nest":
        nest = Nest(list(group.outer), list(group.inner), arguments.lower_stores(group.stores))
        arguments.note([extent(group.axes)])
        nest._sort()
        nest._coalesce(nest.outer)
        nest._coalesce(nest.inner)
        return nest

    @property
    def lane_axis(self) -> Var | None:
        axes = self.inner if self.lanes_inside else self.outer
        return axes[-1] if axes else None

    def accesses(self) -> list[Scalar]:
        return [node for node in sc.walk(self.writes) if node.op in ("read", "write")]

    def _sort(self) -> None:
        """Order the axes as the largest access has them, and end with the most contiguous."""
        accesses = sorted(self.accesses(), key=_weight, reverse=True)
        key = {}
        for axis in self.outer + self.inner:
            steps = {x: ix.stride(x.indices[0], axis) for x in accesses}
            step = next((abs(ix.upper(step)) for step in steps.values() if step), 0)
            key[axis] = (sum(_weight(x) for x in accesses if steps[x] == 1), -step)
        self.outer.sort(key=key.__getitem__)
        self.inner.sort(key=key.__getitem__)
        across = max((key[axis][0] for axis in self.outer), default=0)
        self.lanes_inside = bool(self.inner) and 3 * key[self.inner[-1]][0] >= across

    def _coalesce(self, axes: list[Var]) -> None:
        """Join neighbouring axes that every index steps through as one."""
        for n in reversed(range(len(axes) - 1)):
            joined = ix.fresh(extent(axes[n : n + 2]))
            mapping = numbered(axes[n : n + 2], joined)
            indices = {index for node in sc.walk(self.writes) for index in node.indices}
            parts = (x for index in indices for x in ix.walk(ix.substitute(index, mapping)))
            if not any(isinstance(x, Binary) and joined in x.vars for x in parts):
                self.writes = sc.rewrite(self.writes, mapping)
                axes[n : n + 2] = [joined]


@dataclass
class Phases:
    """Passes over a row. Each needs the totals of those before it, and the last one writes."""

    passes: list[list[Scalar]]
    row_writes: list[Scalar]  # made once for each row, at the end
    kept: list[Pointer] = field(default_factory=list)

    @staticmethod
    def of(nest: Nest) -> "Phases":
        depth: dict[Scalar, int] = {}
        new: dict[Scalar, Scalar] = {}
        passes: dict[int, list[Scalar]] = {}
        for node in sc.walk(nest.writes):
            depth[node] = max((depth[x] for x in node.children), default=0) + (node.op == "total")
            new[node] = sc.rebuild(node, new, {})
            if node.op == "total":
                name = f"total{sum(map(len, passes.values()))}"
                step = sc.make("accumulate", node.dtype, new[node].args, attr=(name, node.attr))
                passes.setdefault(depth[node], []).append(step)
                new[node] = sc.hook(name, node.dtype, tuple(nest.outer))
        writes = [new[x] for x in nest.writes]
        per_row = [x for x in writes if ix.variables(x.indices[0]).isdisjoint(nest.inner)]
        last = [x for x in writes if x not in per_row]
        return Phases([passes[n] for n in sorted(passes)] + [last] * bool(last), per_row)

    def keep(self, inner: Sequence[Var], slot: Var, most: int, *, reads: bool) -> None:
        """Save at `slot` of an array what one pass computes and a later one needs again.

        A plain read is saved only if `reads`, or if a pass consists of reads alone.
        """
        maker: dict[Scalar, int] = {}
        arrays: dict[Scalar, Pointer] = {}
        saves: list[list[Scalar]] = [[] for _ in self.passes]
        for n, statements in enumerate(self.passes):
            nodes = sc.walk(statements, stop=maker)
            for child in dict.fromkeys(x for node in nodes for x in node.children if x in maker):
                if child not in arrays and len(arrays) < most:
                    arrays[child] = Pointer(f"kept{len(arrays)}", child.dtype)
                    saves[maker[child]].append(child)
            folded = {var for node in nodes if node.op == "fold" for var in node.attr[1]}
            for node in nodes:
                varies = not node.vars.isdisjoint(inner) and node.vars.isdisjoint(folded)
                if varies and node.dtype is DType.FLOAT32 and (reads or node.op != "read"):
                    maker[node] = n
        available: dict[Scalar, Scalar] = {}
        for n, statements in enumerate(self.passes):
            wanted = [x for x in statements if x.op != "read"]
            wanted += [write(arrays[node], slot, node) for node in saves[n]]
            self.passes[n] = sc.rewrite(wanted, known=available)
            available |= {node: read(arrays[node], slot) for node in saves[n]}
        self.kept = list(arrays.values())
