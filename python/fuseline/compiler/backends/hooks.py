"""The struct through which a hand-written template calls generated code."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fuseline.compiler.backends.arguments import Arguments
from fuseline.compiler.backends.render import Dialect, Renderer
from fuseline.compiler.backends.syntax import c_type, infix
from fuseline.compiler.fusion.group import RESULT, Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Index, Shape, Var
from fuseline.compiler.ir.operand import JOINED
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.attention import Attention, score_axes
from fuseline.compiler.ops.weight_formats import WeightFormat


class Hooks:
    """Writes the members of the struct for one template group."""

    def __init__(self, group: Group, arguments: Arguments, dialect: Dialect) -> None:
        self.group = group
        self.pointers = {x.name: arguments.pointer(x.base, "r") for x in group.operands}
        arguments.note(operand.offset for operand in group.operands)
        arguments.note(value.size for value in group.reads())
        if group.has_operand("bias"):  # added to each column before the epilogue
            bias = group.operand("bias")
            column = ix.bind(bias.value.axes, group.root.axes[-1:])
            load, valid = sc.rewrite([bias.load, bias.valid], column)
            result = sc.hook(RESULT, load.dtype, group.root.axes)
            known = {result: result + sc.where(valid, load, 0)}
            group = group.rewritten(lambda roots: sc.rewrite(roots, known=known))
        if group.has_operand("row_scales"):  # and before that, these multiply each row
            scales = group.operand("row_scales")
            (scale,) = sc.rewrite([scales.load], ix.bind(scales.value.axes, group.root.axes[1:2]))
            sums = sc.hook(RESULT, scale.dtype, group.root.axes)
            group = group.rewritten(lambda roots: sc.rewrite(roots, known={sums: sums * scale}))
        self.writes = arguments.lower_stores(group.stores)
        self.expressions = arguments.lower(group.hooks)
        self.out = Renderer(dialect, arguments)
        self.out.line(f"using T = {c_type(group.root.dtype)};")

    def sizes(self, **sizes: Index) -> None:
        kind = c_type(self.out.index_type) if self.out.dialect.wide_indices else "int"
        for name, size in sizes.items():
            self.out.line(
                f"FL_INLINE {kind} {name}() const {{ return {self.out.index(size).code}; }}"
            )

    def constants(self, **constants: int) -> None:
        for name, value in constants.items():
            kind = "bool" if isinstance(value, bool) else "int"
            self.out.line(f"{self.out.dialect.static} {kind} {name} = {str(value).lower()};")

    def format(self, format: WeightFormat) -> None:
        self.out.line(f"using Format = {format.in_kernels};")

    @contextmanager
    def method(
        self, head: str, sizes: Mapping[str, Index], more: str = "", template: str = ""
    ) -> Iterator[Shape]:
        """A member whose parameters are indices below `sizes`."""
        kind = c_type(self.out.index_type)
        parameters = ", ".join([*(f"{kind} {name}" for name in sizes), *([more] if more else [])])
        prefix = f"template <{template}> " if template else ""
        self.out.use_lanes(1)
        with self.out.block(f"{prefix}FL_INLINE {head}({parameters}) const"):
            yield tuple(0 if n == 1 else self.out.declare(name, n) for name, n in sizes.items())

    def aligned(self, name: str, index: Index, multiple: Index) -> Index:
        """`index`, which the template promises is a multiple, in a form that shows it."""
        if not isinstance(index, Var) or multiple == 1:
            return index
        count = index.extent // multiple
        if count == 1:
            return 0
        quotient = infix("div", self.out.index(index), self.out.index(multiple))
        return self.out.declare(name, count, quotient.code) * multiple

    def give(self, result: Scalar) -> None:
        self.out.hoist([result])
        self.out.line(f"return {self.out.names[result].code};")

    def give_lanes(self, variable: str, result: Scalar) -> None:
        self.out.hoist([result])
        with self.out.each_lane():
            self.out.hoist([result])
            self.out.line(f"{self.out.in_lane(variable)} = {self.out.names[result].code};")

    def address_type(self, of: str) -> str:
        return f"{self.out.dialect.space}const {c_type(self.pointers[of].dtype)}*"

    def address(self, name: str, of: str, parameters: str, run: Index = 1) -> None:
        """A member that gives the address of an operand's element, at a multiple of `run`."""
        head = f"{self.address_type(of)} {name}"
        with self._of_element(head, of, parameters, run) as point:
            self.give_address(of, point)

    def presence(self, name: str, of: str, parameters: str, run: Index) -> None:
        """A member that says whether an element is in memory. If not, it is a zero of padding."""
        operand = self.group.operand(of)
        # Behind a short circuit, what all rows share would be computed again for each.
        self.out.short_circuits = False
        with self._of_element(f"bool {name}", of, parameters, run) as point:
            self.give(sc.rewrite([operand.valid], ix.bind(operand.value.axes, point))[0])
        self.out.short_circuits = True

    @contextmanager
    def _of_element(self, head: str, of: str, parameters: str, run: Index) -> Iterator[Shape]:
        operand, names = self.group.operand(of), parameters.split()
        with self.method(head, dict(zip(names, self._sizes(of), strict=False))) as indices:
            if operand.strides() is not None:
                yield indices
                return
            if self.out.dialect.assume:  # dividing is cheaper with no sign to mind
                self.out.line(" ".join(f"{self.out.dialect.assume}({x} >= 0);" for x in names[1:]))
            yield (*indices[:-1], self.aligned("run", indices[-1], run))

    def _is_gathered(self, of: str) -> bool:
        return of != "a" and self.group.has_operand("chosen")

    def _sizes(self, of: str) -> Shape:
        shape = self.group.operand(of).value.shape
        return (self.group.root.shape[0], *shape[1:]) if self._is_gathered(of) else shape

    def chosen(self, batch: Index, column: int) -> Scalar:
        """What a gathered product is told of a batch."""
        operand = self.group.operand("chosen")
        if column == operand.value.shape[1]:
            return sc.const(1, DType.INT32)
        point = ix.bind(operand.value.axes, (batch, column))
        return self.out.arguments.lower(sc.rewrite([operand.load], point))[0]

    def filled(self) -> None:
        """The member that says how many rows of a gathered product's batch are read."""
        with self.method("int filled", {"batch": self.group.root.shape[0]}) as (batch,):
            self.give(self.chosen(batch, 1))

    def matrix(self, batch: Index, count: Index) -> Index:
        """Which of so many a gathered product takes."""
        return self._looked_up(self.chosen(batch, 0), count)

    def _looked_up(self, position: Scalar, size: Index) -> Index:
        index = sc.clamped(position, size)
        self.out.hoist([x.scalar for x in ix.walk(index) if isinstance(x, ix.Lookup)])
        return index

    def give_address(self, of: str, point: Shape) -> None:
        """Axes after those of `point` are 0."""
        operand = self.group.operand(of)
        if self._is_gathered(of):
            point = self.matrix(point[0], operand.value.shape[0]), *point[1:]
        mapping = ix.bind(operand.value.axes, (*point, *[0] * (operand.value.rank - len(point))))
        if self.group.has_operand(of + JOINED):
            with self.out.only_if(~sc.rewrite([operand.valid], mapping)[0]):
                self.give_address(of + JOINED, point)
        offset = ix.substitute(operand.offset, mapping)
        self.out.line(f"return {self.out.address(self.pointers[of], offset)};")

    def across(self, index: Index, lanes: int, hook: str, variable: str) -> Index:
        """Spread the lanes of `variable`, which holds `hook`, from `index` on."""
        first = self.aligned("strip", index, lanes)
        lane = self.out.use_lanes(lanes)
        self.out.hooks[hook] = self.out.in_lane(variable)
        return first + lane

    def epilogue(self, point: Shape) -> list[Scalar]:
        return sc.rewrite(self.writes, ix.bind(self.group.root.axes, point))

    def attention_operands(self, attention: Attention) -> dict[str, Index]:
        """The members that every attention template has. Returns the sizes of a score's axes."""
        q, k, v = (self.group.operand(name).value for name in "qkv")
        batches, heads, queries, size = q.shape
        self.constants(head_size=ix.upper(size), value_size=ix.upper(v.shape[3]))
        self.constants(safe=attention.safe, causal=attention.causal, shrink=attention.shrink)
        self.sizes(batches=batches, heads=heads, queries=queries, keys=k.shape[2])
        self.address("q", "q", "batch head position")
        for name in "kv":
            if attention.slot is None:
                self.address(name, name, "batch head position")
                continue
            sizes = {"batch": batches, "head": heads, "position": k.shape[2]}
            with self.method(f"{self.address_type(name)} {name}", sizes) as (b, h, j):
                self.give_address(name, (self.slot(b), h, j))
        kind = c_type(self.out.index_type) if self.out.dialect.wide_indices else "int"
        for name, edge in zip(("visible", "first"), self.expressions[1:3], strict=True):
            with self.method(f"{kind} {name}", {"batch": batches, "query": queries}) as (b, i):
                self.give(self.of_scores(edge, (b, 0, i, 0)))
        self.sinks(heads)
        return {"batch": batches, "head": heads, "query": queries, "key": k.shape[2]}

    def sinks(self, heads: Index) -> None:
        self.constants(has_sinks=bool(self.expressions[4:]))
        with self.method("float sink", {"head": heads}) as (h,):
            sink, *_ = *self.expressions[4:], sc.const(-math.inf, DType.FLOAT32)
            self.give(self.of_scores(sink, (0, h, 0, 0)))

    def slot(self, batch: Index) -> Index:
        """Where an attention has the keys and values of a batch."""
        if not self.expressions[3:]:
            return batch
        own = self.of_scores(self.expressions[3], (batch, 0, 0, 0))
        return self._looked_up(own, self.group.operand("k").value.shape[0])

    def of_scores(self, expression: Scalar, point: Shape) -> Scalar:
        axes = score_axes(*(self.group.operand(name).value for name in "qk"))
        return sc.rewrite([expression], ix.bind(axes, point))[0]

    def struct(self, kernel: str, members: list[str]) -> str:
        """The whole struct, named after its kernel, with `members` as its data."""
        lines = [*(f"{member};" for member in members), *self.out.lines]
        return "\n".join([f"struct {kernel}_op {{", *(f"  {line}" for line in lines), "};", "", ""])
