"""What a step says of itself, for `verify`, `profile` and `explain`."""

from fuseline.compiler.fusion.group import Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Call, Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.ops.weight_formats import PLAIN
from fuseline.format.flat import Json

IN_FP8 = "fp8 x fp8"  # in place of its weights' format, for a product whose rows are in FP8 too


def _points(node: Scalar) -> Index:
    return ix.product(var.extent for var in sorted(node.vars, key=repr))


def _bytes(group: Group) -> Index:
    """The least that it must move: each element that it touches, once."""
    touched: dict[Value, list[Index]] = {}
    for part in filter(None, (group.prologue, group)):
        for operand in part.operands:
            touched.setdefault(operand.base, []).append(operand.value.size)
        for load in (*part.loads(), *(store.place for store in group.stores if part is group)):
            touched.setdefault(load.attr, []).append(_points(load))
    return ix.total(ix.minimum(ix.total(n), x.size) * x.dtype.itemsize for x, n in touched.items())


def _arithmetic(group: Group) -> Index:
    nodes = sc.walk(group.expressions())
    counted = (x for x in nodes if x.dtype.is_float and x.args and x.op not in ("where", "cast"))
    return ix.total(_points(x.args[0] if x.op in ("fold", "total") else x) for x in counted)


def work(group: Group) -> Json:
    """A template's operations are those of its definition, however its kernel gets there."""
    if isinstance(group.root.op, Call):
        return {"flops": 0, "bytes": 0}
    product = getattr(group.root.op, "flops", None)
    format = getattr(group.root.op, "format", PLAIN)
    name = IN_FP8 if getattr(group.root.op, "in_fp8", False) else format.name
    return {
        **({} if format is PLAIN else {"weights": name}),
        "flops": product(group.root) if product else _arithmetic(group),
        "bytes": _bytes(group),
        "narrow": product is not None and group.root.dtype.is_narrow_float,
    }


def provenance(group: Group) -> Json:
    if isinstance(group.root.op, Call):
        return {"fused": [str(group.root.origin)], "stores": [group.root.origin.node]}
    working = (x for x in (*group.members, group.root) if not x.is_view and x.origin.operator)
    return {
        "fused": list(dict.fromkeys(str(y) for x in working for y in x.origin.parts or [x.origin])),
        "apart": group.reason,
        "stores": list(dict.fromkeys(x.origin.node for x in group.writes())),
    }
