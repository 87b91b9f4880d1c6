"""What every target decides alike when it selects a kernel."""

from dataclasses import replace

from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import as_loops
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Index, Shape
from fuseline.compiler.ir.operand import Operand, joined_parts, locate
from fuseline.compiler.ops.attention import Attention
from fuseline.compiler.ops.convolution import Conv

FLOATS = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)  # the types that have templates


def bounds(*sizes: Index) -> list[int]:
    return [max(ix.upper(size), 1) for size in sizes]


def matmul_as_loops(value: Value, *, thin: bool) -> Value | None:
    """A product that no tiled kernel takes. A `thin` one is bound by memory, and loses nothing."""
    if value.dtype not in FLOATS:
        return as_loops(value, f"there is no matrix kernel for {value.dtype}")
    if thin:
        return as_loops(value)
    if ix.lower(value.inputs[0].shape[2]) < 1:
        return as_loops(value, "the depth of the product may be zero")
    return None


def is_depthwise(value: Value) -> bool:
    """Whether a convolution is no product worth the name."""
    assert isinstance(value.op, Conv)
    filters, *_, channels = bounds(*value.inputs[1].shape)
    return value.op.groups > 1 and (channels == 1 or filters == value.op.groups)


def conv_as_loops(value: Value) -> Value | None:
    """A convolution that is depthwise, or has no kernel."""
    if value.dtype not in FLOATS:
        return as_loops(value, f"there is no convolution kernel for {value.dtype}")
    return as_loops(value) if is_depthwise(value) else None


def is_tiled(value: Value) -> bool:
    """Whether a product or a convolution is sure to go to a kernel that works in tiles."""
    rows, columns, depth = product_sizes(value)
    thin = 1 in (rows, columns, depth) or (isinstance(value.op, Conv) and is_depthwise(value))
    return value.dtype in FLOATS and not thin and ix.lower(depth) >= 1


def product_sizes(value: Value) -> Shape:
    """The rows, columns and depth of a product, or of those that a convolution is."""
    if not isinstance(value.op, Conv):
        return *value.shape[1:], value.inputs[0].shape[2]
    filters, *window = value.inputs[1].shape
    return ix.product(value.shape[:3]), filters // value.op.groups, ix.product(window)


def conv_as_matmul(value: Value, image: Value) -> Value:
    """The product with the windows of `image`, which is the input as a kernel can read it."""
    assert isinstance(value.op, Conv)
    return value.op.as_matmul(replace(value, inputs=(image, *value.inputs[1:])))


def with_rows(value: Value, layouts: Layouts, alignment: int = 1) -> Value:
    """An attention whose queries, keys and values are contiguous rows, in one tensor or in two."""

    def has_rows(x: Operand) -> bool:
        return not x.is_padded and x.has_runs(x.value.shape[3], alignment)

    def is_joined(x: Value) -> bool:
        parts = joined_parts(x) or ()
        return bool(parts) and all(part.has_runs(x.shape[3], alignment) for part in parts)

    assert isinstance(value.op, Attention)
    given = value.op.operands(value)
    joined = () if value.op.cached else tuple(name for name in "kv" if is_joined(given[name]))
    for name in joined:
        layouts.leave(locate(given[name]).base)
    rows = (x if name in joined else layouts.ensure(x, has_rows) for name, x in given.items())
    return replace(value, op=replace(value.op, joined=joined), inputs=(*rows, *value.inputs[3:]))
