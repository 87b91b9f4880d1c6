"""Expressions as C-like source.

A thread works on several consecutive elements at once, its lanes. What all lanes share is computed
before the loop over them, contiguous reads become one wide load before it, and contiguous writes
one wide store after it. A GPU unrolls that loop, and a CPU's compiler turns it into vector code.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from fuseline.compiler.backends import syntax
from fuseline.compiler.backends.arguments import Arguments, Pointer
from fuseline.compiler.backends.syntax import Text, c_type, lanes_type, operation
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.index import Atom, Binary, Index, Lookup, Sum, Symbol, Var
from fuseline.compiler.ir.scalar import Scalar

_LONGEST_INLINE = 48  # characters; a longer expression gets a name
_GATHERS_AHEAD = 4  # turns of a fold whose length comes from data, to overlap their loads
_STATEMENTS = ("write", "accumulate")
_INT32_SAFE = 1 << 30  # leaves room for rounding a size up


@dataclass(frozen=True)
class Dialect:
    unroll: str  # the line before a loop that must be unrolled
    aligned: bool  # whether a wide access must start at a multiple of its width
    assume: str = ""  # tells the compiler that a condition holds
    wide_indices: bool = False  # whether 64-bit indices cost nothing
    masks: bool = False  # whether a choice vectorises only if its condition has lanes too
    jams: bool = False  # whether folds over the same points share one loop
    halves: bool = False  # whether it has `store_evens`
    space: str = ""  # comes before the type of a pointer to a buffer
    static: str = "static constexpr"  # declares a constant of a struct


def _as_typed(running: str, dtype: DType) -> Text:
    """A running total of a narrow integer type is held wider."""
    return Text(running if dtype.itemsize >= 4 else f"{c_type(dtype)}({running})")


def _in_step(fold: Scalar, others: Iterable[Scalar]) -> list[Scalar]:
    """`fold`, and the others that run over the same points and need the result of no fold."""

    def matches(x: Scalar) -> bool:
        alike = x is not fold and (x.op, x.attr, x.args[1:]) == ("fold", fold.attr, fold.args[1:])
        return alike and all(part.op != "fold" for part in sc.walk(x.args))

    return [fold, *filter(matches, others)]


class Renderer:
    """Writes lines, and knows what has a name in the current scope."""

    def __init__(self, dialect: Dialect, arguments: Arguments) -> None:
        self.dialect, self.arguments = dialect, arguments
        wide = dialect.wide_indices or arguments.largest >= _INT32_SAFE
        self.index_type = DType.INT64 if wide else DType.INT32
        self.lines: list[str] = []
        self.hooks: dict[str, str] = {}
        self.names: ChainMap[Any, Text] = ChainMap()
        self.lane: Var | None = None
        self.short_circuits = True  # whether a conjunction skips its second half
        self._depth, self._flag = 0, "*flag"
        self._counts: Counter[str] = Counter()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def later(self) -> Callable[[str], None]:
        """Leaves room for a line whose text is known only after some that follow it."""
        position, indent = len(self.lines), "  " * self._depth
        self.lines.append("")
        return lambda text: self.lines.__setitem__(position, indent + text)

    @contextmanager
    def block(self, head: str, tail: str = "}") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth, self.names = self._depth + 1, self.names.new_child()
        yield
        self._depth, self.names = self._depth - 1, self.names.parents
        self.line(tail)

    def only_if(self, condition: Scalar) -> AbstractContextManager[None]:
        self.hoist([condition])
        return (
            nullcontext()
            if condition is sc.TRUE
            else self.block(f"if ({self.names[condition].code})")
        )

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def let(self, name: str, dtype: DType, code: str) -> Text:
        self.line(f"const {c_type(dtype)} {name} = {code};")
        return Text(name)

    def declare(self, name: str, extent: Index, code: str | None = None) -> Var:
        """A variable below `extent`: computed by `code`, or in scope already."""
        var = Var(name, extent)
        self.names[var] = Text(name) if code is None else self.let(name, self.index_type, code)
        return var

    @contextmanager
    def loop(
        self,
        var: Var,
        start: str = "0",
        end: str = "",
        step: int = 1,
        *,
        unroll: bool | int = False,
    ) -> Iterator[None]:
        name = var.name if var is self.lane or not var.name[-1].isdigit() else self.fresh("k")
        kind = "int" if var is self.lane else c_type(self.index_type)
        advance = f"++{name}" if step == 1 else f"{name} += {step}"
        end = end or self.index(var.extent).code
        if unroll and self.dialect.unroll:
            self.line(self.dialect.unroll if unroll is True else f"{self.dialect.unroll} {unroll}")
        with self.block(f"for ({kind} {name} = {start}; {name} < {end}; {advance})"):
            self.names[var] = Text(name)
            yield

    def use_lanes(self, count: int) -> Index:
        """Work on `count` elements at once from here on. Returns the number of the lane."""
        self.lane = Var("l", count) if count > 1 else None
        return self.lane or 0

    def each_lane(self) -> AbstractContextManager[None]:
        return self.loop(self.lane, unroll=True) if self.lane else nullcontext()

    def in_lane(self, name: str) -> str:
        return f"{name}[{'l' if self.lane else 0}]"

    def index(self, x: Index) -> Text:
        if isinstance(x, int):
            return (
                Text(str(x), syntax.UNARY)
                if abs(x) < _INT32_SAFE >> 4
                else Text(f"{c_type(self.index_type)}({x})")
            )
        if isinstance(x, Sum):
            return self._sum(x)
        if isinstance(x, Symbol):
            self.arguments.symbols[x] = None
            return Text(x.name)
        if x not in self.names:
            assert isinstance(x, Lookup | Binary), f"{x} is not in scope"
            text = self._atom(x)
            self.names[x] = (
                self.let(self.fresh("j"), self.index_type, text.code) if x.vars else text
            )
        return self.names[x]

    def _sum(self, x: Sum) -> Text:
        # By text, so that the source does not depend on the order that atoms were made in.
        products = []
        for monomial, coefficient in x.terms.items():
            factors = sorted(self.index(atom).within(syntax.UNARY) for atom in monomial)
            factors += [self.index(abs(coefficient)).code] * (abs(coefficient) != 1 or not factors)
            products.append((coefficient < 0, not monomial, -abs(coefficient), " * ".join(factors)))
        code = "".join(f" {'-' if p[0] else '+'} {p[-1]}" for p in sorted(products))
        code = code[3:] if code[1] == "+" else f"-{code[3:]}"
        return Text(code, syntax.SUM if len(products) > 1 else syntax.PRODUCT)

    def _atom(self, x: Atom) -> Text:
        if isinstance(x, Lookup):
            return operation("cast", self.index_type, self.names[x.scalar])
        assert isinstance(x, Binary)
        a, b = x.parts
        if x.op not in "/%":
            left, right = self.index(a), self.index(b)
            order = (left, right) if x.op == "min" else (right, left)
            choice = operation("where", self.index_type, syntax.infix("lt", left, right), *order)
            return Text(choice.within(syntax.SUM))  # callers paste any index beside a comparison
        # C rounds toward zero, so a dividend that may be negative is lifted first.
        b = ix.maximum(b, 1)
        lift = max(-(ix.lower(a) // ix.lower(b)), 0)
        text = syntax.infix(
            "div" if x.op == "/" else "rem", self.index(a + lift * b), self.index(b)
        )
        return syntax.infix("sub", text, self.index(lift)) if lift and x.op == "/" else text

    def address(self, pointer: Pointer, offset: Index) -> str:
        return pointer.name + (
            f" + {self.index(offset).within(syntax.PRODUCT)}" if offset != 0 else ""
        )

    def _wide_start(self, access: Scalar) -> Index | None:
        """The first lane's offset, if the lanes of a read or write lie side by side."""
        if self.lane is None or access.attr.buffer is None or self.lane in access.args[-1].vars:
            return None
        start = access.indices[0] - self.lane
        aligned = not self.dialect.aligned or start % self.lane.extent == 0
        return start if aligned and self.lane not in ix.variables(start) else None

    def _halved_start(self, write: Scalar) -> Index | None:
        """The same for a write in which each two lanes have one element."""
        if self.lane is None or self.lane.extent % 2 != 0 or not self.dialect.halves:
            return None
        start = write.indices[0] - self.lane // 2
        is_own = self.lane not in ix.variables(start) | write.args[1].vars
        return (
            start if is_own and write.attr.buffer and start % (self.lane.extent // 2) == 0 else None
        )

    def fetch(self, reads: Sequence[Scalar]) -> dict[Scalar, str]:
        """Make these reads, all lanes as stored. Gives the variable of each that can be."""
        self.hoist(reads, "fl::load_stored")
        return {
            x: self.names.get(("lanes", x), self.names[x]).code for x in reads if x in self.names
        }

    def hoist(self, roots: Sequence[Scalar], wide_load: str = "fl::load_lanes") -> None:
        """Compute all of `roots` that the variables in scope allow."""
        nodes = sc.walk(roots, stop=self.names)
        missing = {node: {var for var in node.vars if var not in self.names} for node in nodes}
        uses = Counter(roots)
        for node in nodes:
            uses.update(dict.fromkeys(node.children, 2) if missing[node] else node.children)
        for node in nodes:
            if node in self.names or node.op in _STATEMENTS:
                continue
            if not missing[node]:
                text = self._compute(node)
                named = uses[node] > 1 or len(text.code) > _LONGEST_INLINE or node.op == "read"
                if named and node.op not in ("const", "hook", "fold", "check"):
                    text = self.let(self.fresh("t"), node.dtype, text.code)
                self.names[node] = text
            elif missing[node] == {self.lane} and node.op == "fold":
                if all(self.lane not in count.vars for count in node.args[1:]):
                    ready = (x for x in nodes if missing[x] == {self.lane} and x not in self.names)
                    folds = _in_step(node, ready) if self.dialect.jams else [node]
                    self.names.update(zip(folds, self._fold(folds, wide=True), strict=True))
            elif missing[node] == {self.lane} and node.op == "read":
                self._wide_read(node, wide_load)
            elif missing[node] == {self.lane} and node.op == "swap":
                self._swap(node)
            elif missing[node] == {self.lane} and node.op == "where" and self.dialect.masks:
                self._mask(node.args[0])

    def _swap(self, node: Scalar) -> None:
        assert self.lane
        (x,), own, other = node.args, self.fresh("pair"), self.fresh("pair")
        self.line(f"{lanes_type(x.dtype, str(self.lane.extent))} {own};")
        with self.each_lane():
            self.hoist([x])
            self.line(f"{self.in_lane(own)} = {self.names[x].code};")
        self.line(f"const auto {other} = fl::swap_pairs({own});")
        self.names[x], self.names[node] = Text(self.in_lane(own)), Text(self.in_lane(other))

    def _mask(self, condition: Scalar) -> None:
        if self.lane and self.lane not in condition.vars and ("mask", condition) not in self.names:
            name, code = self.fresh("m"), self.names[condition].code
            self.line(f"const auto {name} = fl::splat<{self.lane.extent}>(int32_t({code}));")
            self.names["mask", condition] = Text(f"{self.in_lane(name)} != 0", syntax.OTHER)

    def _compute(self, node: Scalar) -> Text:
        if node.op == "fold":
            return self._fold([node], wide=False)[0]
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "const":
                return syntax.literal(node.attr, node.dtype)
            case "hook":
                return Text(self.hooks[node.attr])
            case "index":
                return operation("cast", node.dtype, self.index(node.indices[0]))
            case "nonnegative":
                x = node.indices[0]
                negative = ix.from_terms({m: -c for m, c in ix.terms(x).items() if c < 0})
                return syntax.infix("le", self.index(negative), self.index(x + negative))
            case "check":
                faulty = f"!{args[0].within(syntax.ATOM)}"
                wanted = "" if node.args[1] is sc.TRUE else f" && {args[1].within(syntax.SUM)}"
                self.line(f"if ({faulty}{wanted}) {self._flag} = 1;")
                return args[0]
            case "and" if node.dtype is DType.BOOL and not self.short_circuits:
                return syntax.infix("and", *args)
            case "where" if self.lane in node.vars:
                args[0] = self.names.get(("mask", node.args[0]), args[0])
            case "read" if node.attr.buffer is None:
                return Text(f"{node.attr.name}[{self.index(node.indices[0]).code}]")
            case "read":
                load = Text(f"fl::load({self.address(node.attr, node.indices[0])})")
                return self._guarded(
                    node, load, syntax.literal(sc.const(0, node.dtype).attr, node.dtype)
                )
        return operation(node.op, node.dtype, *args)

    def _guarded(self, node: Scalar, load: Text, zero: Text) -> Text:
        valid = node.args[0]
        return (
            load
            if valid is sc.TRUE
            else operation("where", node.dtype, self.names[valid], load, zero)
        )

    def _wide_read(self, node: Scalar, wide_load: str) -> None:
        start = self._wide_start(node)
        if self.lane and start is not None:
            count, address, valid = self.lane.extent, self.address(node.attr, start), node.args[0]
            if self.dialect.masks and valid is not sc.TRUE:
                load = Text(f"fl::load_lanes_if<{count}>({self.names[valid].code}, {address})")
            else:
                zeros = Text(lanes_type(node.dtype, str(count)) + "{}")
                load = self._guarded(node, Text(f"{wide_load}<{count}>({address})"), zeros)
            name = self.fresh("v")
            self.line(f"const auto {name} = {load.code};")
            self.names[node], self.names["lanes", node] = Text(self.in_lane(name)), Text(name)

    def accumulator(self, name: str, combiner: str, dtype: DType, lanes: Index | None) -> None:
        start = syntax.literal(sc.identity(combiner, dtype).attr, dtype).code
        self.line(f"auto {name} = {start if lanes is None else f'fl::splat<{lanes}>({start})'};")

    def _accumulate(self, running: str, combiner: str, term: Scalar) -> None:
        old = _as_typed(running, term.dtype)
        self.line(f"{running} = {operation(combiner, term.dtype, old, self.names[term]).code};")

    @contextmanager
    def _deferring_checks(self, roots: Sequence[Scalar]) -> Iterator[None]:
        """A store to the flag inside a loop would keep each turn's loads from starting early."""
        outer = self._flag
        if any(x.op == "check" for x in sc.walk(roots, stop=self.names)):
            self._flag = self.fresh("fault")
            self.line(f"int {self._flag} = 0;")
        yield
        if self._flag != outer:
            self.line(f"if ({self._flag}) {outer} = 1;")
        self._flag = outer

    def _fold(self, folds: Sequence[Scalar], *, wide: bool) -> list[Text]:
        """One loop for folds that differ only in their terms."""
        (combiner, over), running = folds[0].attr, list[str]()
        for fold in folds:
            name, lanes = self.fresh("fold"), self.lane.extent if self.lane and wide else None
            self.accumulator(name, combiner, fold.dtype, lanes)
            running.append(self.in_lane(name) if wide else name)
        end = "".join(self.names[count].within(syntax.SUM) for count in folds[0].args[1:])
        parts = [x for fold in folds for x in fold.args]

        def nest(variables: Sequence[Var]) -> None:
            self.hoist(parts)
            if variables:
                short = isinstance(variables[0].extent, int) and variables[0].extent <= 8
                unroll = _GATHERS_AHEAD if end else short and len(variables) <= 2
                with self.loop(variables[0], end=end, unroll=unroll):
                    nest(variables[1:])
                return
            with self.each_lane() if wide else nullcontext():
                self.hoist(parts)
                for fold, total in zip(folds, running, strict=True):
                    self._accumulate(total, combiner, fold.args[0])

        with self._deferring_checks(parts):
            nest(over)
        return [_as_typed(x, fold.dtype) for fold, x in zip(folds, running, strict=True)]

    def emit(self, statements: Sequence[Scalar]) -> None:
        """Carry out writes and accumulations, for every lane."""
        self.hoist(statements)
        starts = {x: self._wide_start(x) for x in statements if x.op == "write"}
        halved = {x: self._halved_start(x) for x, start in starts.items() if start is None}
        starts |= halved
        wide = {x: self.fresh("r") for x, start in starts.items() if start is not None}
        count = str(self.lane and self.lane.extent)
        for statement, name in wide.items():
            self.line(f"{lanes_type(statement.dtype, count)} {name};")
        with self.each_lane():
            self.hoist(statements)
            for statement in statements:
                self._statement(statement, wide.get(statement))
        for statement, name in wide.items():
            with self.only_if(statement.args[1]):
                address = self.address(statement.attr, starts[statement] or 0)
                store = "store_evens" if statement in halved else "store_lanes"
                self.line(f"fl::{store}<{count}>({address}, {name});")

    def _statement(self, statement: Scalar, lanes: str | None) -> None:
        value = self.names[statement.args[0]].code
        if statement.op == "accumulate":
            name, combiner = statement.attr
            self._accumulate(self.in_lane(name), combiner, statement.args[0])
        elif lanes:
            self.line(f"{self.in_lane(lanes)} = {value};")
        elif statement.attr.buffer is None:
            self.line(f"{statement.attr.name}[{self.index(statement.indices[0]).code}] = {value};")
        else:
            with self.only_if(statement.args[1]):
                self.line(
                    f"fl::store({self.address(statement.attr, statement.indices[0])}, {value});"
                )
