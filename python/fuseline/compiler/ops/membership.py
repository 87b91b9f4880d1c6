"""Whether elements are in a set."""

from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.build import at, copy, loop
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index
from fuseline.compiler.ir.scalar import Scalar, apply
from fuseline.compiler.ops.comparisons import common_type
from fuseline.compiler.ops.pointwise import as_stored, convert
from fuseline.compiler.ops.registry import Result, lowers
from fuseline.compiler.ops.sorting import count_leading, picked, sort_order
from fuseline.compiler.ops.views import reshape

_FEW = 32  # members that are compared one by one. More are sorted, and searched.


@lowers("isin.Tensor_Tensor")
def _is_in(out: Result, x: Value, members: Value, *, invert: bool = False) -> Value:
    common, size = common_type(x, members), members.size
    x, members = (as_stored(convert(y, common)) for y in (x, reshape(members, [size])))
    if is_sorted := ix.upper(size) > _FEW:
        members = copy(picked(members, sort_order(members)))

    def body(*i: Index) -> Scalar:
        sought = at(x, *i)

        def equals(j: Index) -> Scalar:
            return apply("eq", at(members, j), sought)

        if is_sorted:
            place = count_leading(size, lambda j: at(members, j) < sought)
            found = (place < sc.of_index(size, place.dtype)) & equals(sc.clamped(place, size))
        else:
            found = sc.combine("fold", "maximum", [size], equals)
        return ~found if invert else found

    return loop(out.shape, out.dtype, body)
