"""Constant folding: PyTorch itself runs each operator whose arguments are all known."""

import operator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fuseline.compiler.frontend.arguments import Call
from fuseline.compiler.ir.build import at, loop
from fuseline.compiler.ir.deferred import Deferred
from fuseline.compiler.ir.dtype import DType
from fuseline.compiler.ir.graph import Value
from fuseline.compiler.ir.index import Symbolic
from fuseline.compiler.ir.weight import Literal, Transform, Weight, fixed_value
from fuseline.compiler.ops.complex import Complex
from fuseline.compiler.ops.constants import (
    constant,
    dtype_of,
    filled,
    is_known,
    torch_dtype,
    weight_of,
    weights_in,
)
from fuseline.compiler.ops.registry import Result
from fuseline.compiler.ops.views import reshape
from fuseline.errors import FuselineError

# A result that is this large, and far larger than its operands, is better computed than stored.
_LARGE_BYTES = 16 << 20
_GROWTH = 4


def _is_open(x: Any) -> bool:
    return isinstance(x, Symbolic | Deferred | Complex) or (
        isinstance(x, Value) and not is_known(x)
    )


def may_write_statistics(call: Call) -> bool:
    """The schemas of the norms hide that write."""
    given = dict(zip((x.name for x in call.target._schema.arguments), call.args, strict=False))
    is_frozen = "no_training" in str(call.target) or not given.get(
        "training", given.get("use_input_stats", True)
    )
    return not is_frozen and any(given.get(x) is not None for x in ("running_mean", "running_var"))


def can_fold(call: Call, *, has_lowering: bool) -> bool:
    leaves = tree_leaves((call.args, call.kwargs))
    if may_write_statistics(call) or call.target.name() == "fuseline::dequantize":
        return False
    if any(map(_is_open, leaves)) or torch.Tag.nondeterministic_seeded in call.target.tags:
        return False
    results = [x for x in tree_leaves(call.example) if isinstance(x, torch.Tensor)]
    if not results or any(not isinstance(x.numel(), int) for x in results):
        return bool(results)
    given = sum(x.numel() * x.itemsize for x in leaves if isinstance(x, torch.Tensor))
    given += sum(weight_of(x).nbytes for x in leaves if isinstance(x, Value))
    grows = sum(x.numel() * x.itemsize for x in results) > max(_LARGE_BYTES, _GROWTH * given)
    return not (has_lowering and grows)


def _run(name: str, args: Any, kwargs: Any, dtype: torch.dtype | None) -> Any:
    """On the CPU, whose results depend on no setting."""
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.cpu(), (args, kwargs))
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    try:
        with torch.no_grad():
            result = operator.attrgetter(name)(torch.ops)(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        raise FuselineError(f"{name} fails on the model's constants: {error}") from error
    # The graph may have had this operator in place, where the result keeps the operand's type.
    return result if dtype is None else result.to(dtype)


def _run_on_dense(name: str, *given: Any) -> Any:
    return _run(name, *tree_map_only(torch.Tensor, torch.Tensor.contiguous, given))


def known_tensor(x: Any) -> Any:
    """A known value as a tensor, which new weights must then leave as it is."""
    if not (isinstance(x, Value) and is_known(x)):
        return x
    return fixed_value(
        weight_of(x), "to keep its value, which it read to get a size, a number or a complex tensor"
    )


def fold(call: Call, constants: "Constants") -> Any:
    """What comes from the model's weights is folded later, when their values are needed."""
    name, args, examples = str(call.target), list(call.args), tree_leaves(call.example)
    dtype = call.example.dtype if isinstance(call.example, torch.Tensor) else None
    short = call.target.overloadpacket.__name__
    if isinstance(args and args[0], Value) and (
        short.startswith("new_") or short.endswith("_like")
    ):
        args[0] = torch.empty(args[0].shape, dtype=torch_dtype(args[0].dtype), device="cpu")
    given = args, call.kwargs
    if not any(isinstance(x, Value) for x in tree_leaves(given)) or not all(
        map(_is_plain, examples)
    ):
        return _run(name, *tree_map(known_tensor, (*given, dtype)))
    lazy = Transform(
        _run_on_dense, name, *tree_map_only(torch.Tensor, Literal, weights_in(given)), dtype
    )
    if dtype is not None:
        return constants.of_weight(lazy.result(call.example.shape, dtype))
    return [constants.of_weight(lazy.result(x.shape, x.dtype, n)) for n, x in enumerate(examples)]


def _is_plain(x: Any) -> bool:
    """Whether it is a tensor that a constant can hold."""
    is_static = isinstance(x, torch.Tensor) and all(isinstance(size, int) for size in x.shape)
    return is_static and is_supported(x)


def is_supported(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and x.dtype in map(torch_dtype, DType)


class Constants:
    """Known tensors as values. Transposes and broadcasts of one tensor share its constant."""

    def __init__(self) -> None:
        self._dense: dict[Any, Value] = {}

    def __call__(self, data: torch.Tensor) -> Value:
        shape, dtype = tuple(data.shape), dtype_of(data.dtype)
        if data.numel() == 0:
            return filled(Result(shape, dtype), 0)
        varying = [d for d in range(data.dim()) if shape[d] > 1 and data.stride(d) != 0]
        if not varying:
            return filled(Result(shape, dtype), data[(0,) * data.dim()].item())
        varying.sort(key=data.stride, reverse=True)
        dense = data.as_strided([shape[d] for d in varying], [data.stride(d) for d in varying])
        key = (dense.data_ptr(), dense.shape, dense.stride(), dtype)
        source = self._dense.setdefault(key, constant(dense))
        return loop(shape, dtype, lambda *i: at(source, *(i[d] for d in varying)))

    def of_weight(self, weight: Weight) -> Value:
        if 0 in weight.shape:
            return filled(Result(weight.shape, dtype_of(weight.dtype)), 0)
        if weight not in self._dense:
            squeezed = reshape(constant(weight), [size for size in weight.shape if size > 1] or [1])
            self._dense[weight] = constant(weight_of(squeezed))
        return reshape(self._dense[weight], weight.shape)
