"""What `dtype` does where a float32 tensor meets a 16-bit one, while a model is traced."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fuseline.compiler.ir.weight import Transform, Weight

PRODUCTS = frozenset(
    {
        *("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
        *("conv1d", "conv2d", "conv3d", "convolution", "scaled_dot_product_attention"),
    }
)
# These refuse operands of mixed types. The first compute in 16 bits, and the others in float32.
_NARROWING = PRODUCTS | {
    *("prelu", "mv", "dot", "bilinear", "tensordot", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("lstm_cell", "gru_cell", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    "multi_head_attention_forward",
}
_WIDENING = {
    *("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "lerp", "grid_sample"),
    *("index_put", "index_add", "index_copy", "setitem", "cdist"),
}
# These have no 16-bit form, so they stay in float32.
_COMPLEX = ("fft_", "stft", "istft", "complex", "polar", "view_as_complex")
# These put a Python number into their result as it is.
_FILLS = ("masked_fill", "fill", "full", "full_like", "new_full", "where", "clamp", "setitem")
_ARITHMETIC = ("mul", "rmul", "add", "radd", "sub", "rsub")


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast so that a finite number stays finite: a `finfo.min` mask must not become -inf."""
    limit = torch.finfo(dtype).max
    if torch.finfo(x.dtype).max <= limit:
        return x.to(dtype)
    return torch.where(x.abs() == torch.inf, x, x.clamp(-limit, limit)).to(dtype)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same, and quicker for values that are at hand."""
    cast = x.to(dtype)
    fits = x.is_meta or not x.numel() or torch.stack(cast.aminmax()).isfinite().all()
    return cast if fits else saturate(x, dtype)


def saturated_weight(weight: Weight, dtype: torch.dtype) -> Weight:
    if weight.dtype is dtype:
        return weight
    return Transform(saturated, weight, dtype).result(weight.shape, dtype)


def cast_floats(tree: Any, source: Iterable[torch.dtype], target: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(target) if x.dtype in source else x, tree)


def _is_wide(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float64)


class TypePromotion(TorchFunctionMode):
    """Narrows what `model.half()` would have, where it meets an activation and no earlier.

    That is whatever comes from weights and buffers alone. Any other float32 tensor stays so, and
    so does what is computed from it, until a product takes it.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._limit = dtype, torch.finfo(dtype).max
        self._from_weights = WeakIdKeyDictionary()

    def keep_wide(self, tensors: Iterable[Tensor]) -> None:
        self._from_weights.update(dict.fromkeys(tensors, False))

    def declare_buffers(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self._from_weights.setdefault(x, True)

    def _narrows(self, x: Tensor) -> bool:
        return _is_wide(x) and self._from_weights.get(x, isinstance(x, nn.Parameter))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        in_place = name == "__setitem__" or name.startswith("__i") or name[-2:].count("_") == 1
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        narrow = any(x.dtype is self._dtype for x in tensors)
        if narrow or kwargs.get("dtype") is self._dtype:
            args, kwargs = self._harmonise(name, args, kwargs, in_place=in_place)
        huge = [x for x in args if isinstance(x, float) and self._limit < abs(x) < torch.inf]
        overflows = narrow and huge and name.strip("_") in _ARITHMETIC
        if overflows and not in_place:  # such as (1 - mask) * finfo.min
            args = cast_floats(args, [self._dtype], torch.float32)
        result = func(*args, **kwargs)
        if overflows and in_place and huge[0] < 0 and result.dtype is self._dtype:
            result = result.clamp_(min=-self._limit)
        written = [tensors[0], tensors[0]._base] if in_place and tensors else []
        floats = [x for x in tensors if x.is_floating_point()]
        from_weights = bool(floats) and all(map(self._narrows, floats))
        wide = filter(_is_wide, (*tree_leaves(result), *written))
        self._from_weights.update(dict.fromkeys(wide, from_weights))
        return result

    def _harmonise(self, name: str, args: Any, kwargs: Any, *, in_place: bool) -> Any:
        statistics = (*args[3:5], kwargs.get("running_mean"), kwargs.get("running_var"))
        tracks = name == "instance_norm" and any(map(_is_wide, statistics))
        if name == "batch_norm" or tracks or (in_place and _is_wide(args[0])):
            # Statistics and state keep their type, so the other operands join them.
            wide = args[0].dtype if in_place else torch.float32
            rest = tree_map_only(
                Tensor, lambda x: x.to(wide) if x.is_floating_point() else x, (args[1:], kwargs)
            )
            return (args[0], *rest[0]), rest[1]
        is_attention = "attention" in name
        mask = kwargs.get("attn_mask", args[3] if args[3:] else None) if is_attention else None

        def meet(x: Tensor) -> Tensor:
            if self._narrows(x) or (_is_wide(x) and x is mask):
                return saturate(x, self._dtype)
            must = name in _NARROWING or (in_place and name.strip("_") in _WIDENING)
            return x.to(self._dtype) if _is_wide(x) and must else x

        def bounded(x: float) -> float:
            limit = self._limit
            return x if not limit < abs(x) < torch.inf else limit if x > 0 else -limit

        if not name.startswith(_COMPLEX):
            args, kwargs = tree_map_only(Tensor, meet, (args, kwargs))
        still_wide = any(map(_is_wide, tree_leaves((args, kwargs))))
        if name.startswith(_COMPLEX) or (still_wide and name in _WIDENING):
            return cast_floats((args, kwargs), [self._dtype], torch.float32)
        if name.strip("_") in _FILLS and not still_wide:
            return tree_map_only(float, bounded, (args, kwargs))
        return args, kwargs
