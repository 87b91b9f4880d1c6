"""The struct through which a hand-written template calls generated code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fuseline.backends.arguments import Arguments
from fuseline.backends.render import Dialect, Renderer
from fuseline.backends.syntax import c_type, infix
from fuseline.fusion.group import RESULT, Group
from fuseline.ir import index as ix
from fuseline.ir import scalar as sc
from fuseline.ir.index import Index, Shape, Var
from fuseline.ir.scalar import Scalar
from fuseline.kernels.attention import Attention, score_axes


class Hooks:
    """Writes the members of the struct for one template group."""

    def __init__(self, group: Group, arguments: Arguments, dialect: Dialect) -> None:
        self.group = group
        self.pointers = [arguments.pointer(operand.base, "r") for operand in group.operands]
        arguments.note(operand.offset for operand in group.operands)
        arguments.note(value.size for value in group.reads())
        if (bias := group.operands[-1]).value.rank == 1:  # added to each column before the epilogue
            column = ix.bind(bias.value.axes, group.root.axes[-1:])
            load, valid = sc.rewrite([bias.load, bias.valid], column)
            result = sc.hook(RESULT, load.dtype, group.root.axes)
            known = {result: result + sc.where(valid, load, 0)}
            group = group.rewritten(lambda roots: sc.rewrite(roots, known=known))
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

    @contextmanager
    def method(self, head: str, sizes: Mapping[str, Index], more: str = "") -> Iterator[Shape]:
        """A member whose parameters are indices below `sizes`."""
        kind = c_type(self.out.index_type)
        parameters = ", ".join([*(f"{kind} {name}" for name in sizes), *[more] * bool(more)])
        prefix, _, head = head.rpartition("> ") if head.startswith("template") else ("", "", head)
        self.out.use_lanes(1)
        with self.out.block(f"{prefix}{'> ' * bool(prefix)}FL_INLINE {head}({parameters}) const"):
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

    def address_type(self, number: int) -> str:
        return f"{self.out.dialect.space}const {c_type(self.pointers[number].dtype)}*"

    def address(self, name: str, number: int, parameters: str, run: Index = 1) -> None:
        """A member that gives the address of an operand's element, at a multiple of `run`."""
        head = f"{self.address_type(number)} {name}"
        with self._of_element(head, number, parameters, run) as point:
            self.give_address(number, point)

    def presence(self, name: str, number: int, parameters: str, run: Index) -> None:
        """A member that says whether an element is in memory. If not, it is a zero of padding."""
        operand = self.group.operands[number]
        with self._of_element(f"bool {name}", number, parameters, run) as point:
            start = len(self.out.lines)
            self.give(sc.rewrite([operand.valid], ix.bind(operand.value.axes, point))[0])
            # Behind a short circuit, what all rows share would be computed again for each.
            self.out.lines[start:] = [x.replace(" && ", " & ") for x in self.out.lines[start:]]

    @contextmanager
    def _of_element(self, head: str, number: int, parameters: str, run: Index) -> Iterator[Shape]:
        operand, names = self.group.operands[number], parameters.split()
        with self.method(head, dict(zip(names, operand.value.shape, strict=False))) as indices:
            if operand.strides() is not None:
                yield indices
                return
            if self.out.dialect.assume:  # dividing is cheaper with no sign to mind
                self.out.line(" ".join(f"{self.out.dialect.assume}({x} >= 0);" for x in names[1:]))
            yield (*indices[:-1], self.aligned("run", indices[-1], run))

    def give_address(self, number: int, point: Shape) -> None:
        """Axes after those of `point` are 0."""
        operand = self.group.operands[number]
        mapping = ix.bind(operand.value.axes, (*point, *[0] * (operand.value.rank - len(point))))
        offset = ix.substitute(operand.offset, mapping)
        self.out.line(f"return {self.out.address(self.pointers[number], offset)};")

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
        q, k, v = (operand.value for operand in self.group.operands)
        batches, heads, queries, size = q.shape
        self.constants(head_size=ix.upper(size), value_size=ix.upper(v.shape[3]))
        self.constants(safe=attention.safe, causal=attention.causal, shrink=attention.shrink)
        self.sizes(batches=batches, heads=heads, queries=queries, keys=k.shape[2])
        for number, name in enumerate("qkv"):
            self.address(name, number, "batch head position")
        kind = c_type(self.out.index_type) if self.out.dialect.wide_indices else "int"
        with self.method(f"{kind} visible", {"batch": batches, "query": queries}) as (b, i):
            self.give(self.of_scores(self.expressions[1], (b, 0, i, 0)))
        return {"batch": batches, "head": heads, "query": queries, "key": k.shape[2]}

    def of_scores(self, expression: Scalar, point: Shape) -> Scalar:
        axes = score_axes(*(operand.value for operand in self.group.operands[:2]))
        return sc.rewrite([expression], ix.bind(axes, point))[0]

    def struct(self, members: list[str]) -> str:
        """The whole struct, named `NAME_op`, with `members` as its data."""
        lines = [*(f"{member};" for member in members), *self.out.lines]
        return "\n".join(["struct NAME_op {", *(f"  {line}" for line in lines), "};", "", ""])
