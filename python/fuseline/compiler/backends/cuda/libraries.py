"""Steps that cuBLASLt and cuDNN run, and the epilogues that they can take."""

from dataclasses import dataclass, replace
from typing import Any

from fuseline.compiler.backends.operands import Layouts
from fuseline.compiler.backends.target import SelectedConv, SelectedMatmul
from fuseline.compiler.fusion.group import RESULT, Group
from fuseline.compiler.ir import index as ix
from fuseline.compiler.ir import scalar as sc
from fuseline.compiler.ir.graph import Input, Value
from fuseline.compiler.ir.operand import Operand
from fuseline.compiler.ir.scalar import Scalar
from fuseline.compiler.memory.storage import Ref, Storage
from fuseline.compiler.ops.activations import gelu_tanh, relu
from fuseline.compiler.ops.constants import converted, derived, is_known, torch_dtype
from fuseline.compiler.ops.convolution import Conv
from fuseline.compiler.ops.weight_formats import PLAIN
from fuseline.format.steps import ConvStep, GemmStep, Matrix, Step


@dataclass(frozen=True)
class LibraryGemm(SelectedMatmul):
    """cuBLASLt."""

    is_foreign = True


@dataclass(frozen=True)
class LibraryConv(SelectedConv):
    """cuDNN."""

    conv: Conv
    is_foreign = True

    def flops(self, value: Value) -> ix.Index:
        return 2 * value.size * ix.product(value.inputs[1].shape[1:])


@dataclass(frozen=True)
class Epilogue:
    target: Value
    residual: Value | None
    activation: str


def _alignment(value: Value) -> int:
    """Elements in 16 bytes: what tensor cores need of channels and strides."""
    return 16 // value.dtype.itemsize


def _is_fixed(operand: Operand) -> bool:
    """A library's graph nodes cannot be pointed at the next call's tensors, or the next turn's."""
    counts = any(isinstance(x, ix.Counter) for x in ix.walk(operand.offset))
    return not counts and not isinstance(operand.base.op, Input)


def _is_dense(operand: Operand) -> bool:
    return _is_fixed(operand) and operand.is_dense(_alignment(operand.value))


def _bias(value: Value, layouts: Layouts) -> list[Value]:
    """A folded bias may be wider than its product, and a library takes one type."""
    found = []
    for bias in value.inputs[2:]:
        typed = bias
        if bias.dtype is not value.dtype and is_known(bias):
            typed = derived(bias.shape, value.dtype, converted, bias, torch_dtype(value.dtype))
        found.append(layouts.ensure(typed, _is_dense))
    return found


def _matrix(operand: Operand) -> tuple[bool, ix.Index, ix.Index] | None:
    """Whether the depth is the slow axis, the stride of the slow one, and that of the batch."""
    strides, (_, outer, depth) = operand.strides(), operand.value.shape
    if strides is None or ix.lower(strides[0]) < 0 or not isinstance(operand.start(), int):
        return None
    for slow_depth, size, fast, count, slow in (
        (False, depth, strides[2], outer, strides[1]),
        (True, outer, strides[1], depth, strides[2]),
    ):
        slow = size if count == 1 else slow  # noqa: PLW2901
        if 1 in (fast, size) and ix.at_most(size, slow):
            return slow_depth, slow, strides[0]
    return None


def select_gemm(value: Value, layouts: Layouts) -> Value:
    multiple = _alignment(value) if value.dtype.is_narrow_float else 1
    if (aligned := layouts.with_aligned_columns(value, 1, multiple)) is not value:
        return aligned
    a, b = value.inputs[:2]
    if is_known(b):  # as our own kernels have it, so that all methods share one copy
        b = layouts.ensure(b, lambda x: x.has_runs(x.value.shape[2]))
    matrices = (layouts.ensure(x, lambda x: _is_fixed(x) and bool(_matrix(x))) for x in (a, b))
    return replace(value, op=LibraryGemm(PLAIN), inputs=(*matrices, *_bias(value, layouts)))


def select_conv(value: Value, layouts: Layouts) -> Value:
    assert isinstance(value.op, Conv)
    inputs = (*(layouts.ensure(x, _is_dense) for x in value.inputs[:2]), *_bias(value, layouts))
    return replace(value, op=LibraryConv(value.op), inputs=inputs)


def match_epilogue(group: Group) -> Epilogue | None:
    """The stores of `group` as `activation(result + residual)`, if they are that."""
    root = group.root

    def lies_like_result(load: Scalar) -> bool:
        same = load.op == "load" and (load.attr.dtype, load.attr.size) == (root.dtype, root.size)
        return same and load.attr.offset(load.indices) == root.offset(root.axes)

    store, *others = group.stores
    if others or store.over or not lies_like_result(store.place):
        return None
    result = sc.hook(RESULT, root.dtype.compute, root.axes)
    sums: dict[Scalar, Value | None] = {result: None}
    for load in filter(lies_like_result, sc.loads([store.value])):
        sums |= {result + load: load.attr, load + result: load.attr}
    for total, residual in sums.items():
        forms = {total: "none", relu(total): "relu"}
        if isinstance(root.op, LibraryGemm):  # its GELU is the tanh form, and only that will do
            forms[gelu_tanh(total)] = "gelu_tanh"
        if store.value in forms:
            return Epilogue(store.target, residual, forms[store.value])
    return None


def library_step(group: Group, storage: Storage) -> Step:
    root, epilogue = group.root, match_epilogue(group)
    assert epilogue is not None
    refs = {x.name: Ref("r", storage[x.base], x.start()) for x in group.operands}
    out = Ref("w", storage[epilogue.target])
    residual = Ref("r", storage[epilogue.residual]) if epilogue.residual else None
    common: dict[str, Any] = {
        "dtype": root.dtype.value,
        "bias": refs.get("bias"),
        "activation": epilogue.activation,
    }
    if isinstance(root.op, LibraryConv):
        common |= {f"{name}_shape": group.operand(name).value.shape for name in "xw"}
        common |= {"out_shape": root.shape, **vars(root.op.conv)}
        return ConvStep(x=refs["x"], w=refs["w"], out=out, residual=residual, **common)
    (batch, m, n), (a, b) = root.shape, (_matrix(group.operand(name)) for name in "ab")
    assert a is not None
    assert b is not None
    return GemmStep(
        batch=batch,
        m=m,
        n=n,
        k=group.operand("a").value.shape[2],
        a=Matrix(refs["a"], *a),
        b=Matrix(refs["b"], not b[0], *b[1:]),  # the step takes it as [k, n]
        out=Matrix(out, False, n, m * n),
        residual=Matrix(residual, False, n, m * n) if residual else None,
        **common,
    )
