"""Tracing an operator that an earlier layer has met, without working out its result again.

Export finds each result by running the operator's parts on fake tensors, which is most of its
time. The graph is the same with this cache as without it, as tests/test_torch_patches.py checks.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx import Proxy
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format}
_PLAIN |= {torch.layout}


class _UnusualError(Exception):
    pass


@dataclass(frozen=True)
class _Result:
    like: FakeTensor
    device: torch.device
    is_first: bool  # whether it is the first argument itself
    is_view: bool  # of the first argument


def _sizes(sizes: Any) -> Hashable:
    return tuple(x if type(x) is int else x.node.expr for x in sizes)


def _describe(x: Any, tracer: Any) -> Hashable:
    kind = type(x)
    if kind is FakeTensor:
        tracked = proxy_tensor.get_proxy_slot(x, tracer, None)
        if tracked is None or tracked.constant is not None or x.constant is not None:
            raise _UnusualError
        if x.layout is not torch.strided or x.is_complex() or x.is_neg():
            raise _UnusualError
        sizes = _sizes((*x.shape, *x.stride(), x.storage_offset()))
        return x.dtype, x.fake_device, x.requires_grad, sizes
    if kind in _PLAIN:
        return kind.__name__, x
    if kind is SymInt:
        return _sizes([x])
    if isinstance(x, list | tuple):
        return tuple(_describe(part, tracer) for part in x)
    raise _UnusualError


def _settings() -> Hashable:
    """Whatever else decides the type or the strides of a result."""
    if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        raise _UnusualError
    c = torch._C
    attention = c._get_flash_sdp_enabled(), c._get_mem_efficient_sdp_enabled()
    cudnn = c._get_cudnn_enabled(), c._get_cudnn_sdp_enabled()
    return torch.get_default_dtype(), torch.is_inference_mode_enabled(), attention, cudnn


def _as_argument(x: Any, tracer: Any) -> Any:
    if isinstance(x, Tensor):
        return proxy_tensor.get_proxy_slot(x, tracer).proxy.node
    if isinstance(x, SymInt):
        found = proxy_tensor.fetch_sym_proxy(tracer)(x)
        return found.node if isinstance(found, Proxy) else found
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(_as_argument(part, tracer) for part in x)
    return x


def _memory(x: Tensor) -> int:
    address: int = x.untyped_storage()._cdata
    return address


class TraceCache:
    """It stands in for `proxy_call`, which records one operator."""

    def __init__(self, plain: Callable[..., Any]) -> None:
        self._plain = plain
        self._known: dict[Hashable, _Result | None] = {}

    def __call__(self, mode: Any, func: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        tracer = mode.tracer
        try:
            if not (pre_dispatch and type(func) is OpOverload and func.namespace == "aten"):
                raise _UnusualError
            key = tracer, func, _settings(), _describe((args, [*kwargs.items()]), tracer)
        except _UnusualError:
            return self._plain(mode, func, pre_dispatch, args, kwargs)
        if known := self._known.get(key):
            return _record(known, tracer, func, args, kwargs)
        result = self._plain(mode, func, pre_dispatch, args, kwargs)
        if key not in self._known:
            self._known[key] = _repeatable(result, tracer, func, args, kwargs)
        return result


def _repeatable(out: Any, tracer: Any, func: OpOverload, args: Any, kwargs: Any) -> _Result | None:
    try:
        if func._schema.is_mutable or type(out) is not FakeTensor or not _describe(out, tracer):
            return None
    except _UnusualError:
        return None
    node = proxy_tensor.get_proxy_slot(out, tracer).proxy.node
    if node.target is not func or "unbacked_bindings" in node.meta or free_unbacked_symbols(out):
        return None
    first, like = args[0] if args else None, node.meta["val"]
    if isinstance(first, Tensor) and _memory(first) == _memory(out):
        return _Result(like, out.device, out is first, True) if out.dtype is first.dtype else None
    others = (x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
    if _sizes([out.storage_offset()]) != (0,) or out.requires_grad:
        return None
    shares = any(_memory(x) == _memory(out) for x in others)
    return None if shares else _Result(like, out.device, False, False)


def _record(known: _Result, tracer: Any, func: OpOverload, args: Any, kwargs: Any) -> Tensor:
    like, mode = known.like, known.like.fake_mode
    keywords = {name: _as_argument(x, tracer) for name, x in kwargs.items()}
    name = tracer.graph._target_to_str(func.overloadpacket.__name__)
    node = tracer.create_node("call_function", func, _as_argument(args, tracer), keywords, name)
    shape, strides = like.shape, like.stride()
    quietly = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with no_python_dispatcher(), in_kernel_invocation_manager(mode), quietly:
        if known.is_first:
            data = args[0].detach()
        elif known.is_view:  # which shares the count of writes with its base
            data = args[0].as_strided(shape, strides, like.storage_offset())
        else:
            data = torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")
    out = args[0] if known.is_first else FakeTensor(mode, data, known.device)
    proxy_tensor.track_tensor(out, tracer.proxy(node), constant=None, tracer=tracer)
    node.meta["val"] = FakeTensor(mode, data, known.device)
    return out
