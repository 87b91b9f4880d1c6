"""Regions of `torch.autocast`, whose casts a graph shows only once it is traced again."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

Settings = dict[str, torch.dtype]  # by the kind of device


def current() -> Settings:
    devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


@contextmanager
def entered(settings: Settings, *, enabled: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for device, dtype in settings.items():
            stack.enter_context(torch.autocast(device, dtype, enabled))
        yield


def _regions(module: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    """Those that turn it on, each with its body."""
    for part in (x for x in module.modules() if isinstance(x, GraphModule)):
        for node in part.graph.nodes:
            if node.target is torch.ops.higher_order.wrap_with_autocast and node.args[2]:
                yield node, getattr(part, node.args[4].target)


def is_used(module: GraphModule) -> bool:
    return any(_regions(module))


def _mixes_types(node: Node) -> bool:
    examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    floats = (x for x in examples if isinstance(x, torch.Tensor) and x.is_floating_point())
    return len({x.dtype for x in floats}) > 1


def _is_cast_in_parts(node: Node, device: str) -> bool:
    op, has_kernel = node.target, torch._C._dispatch_has_kernel_for_dispatch_key
    if not (isinstance(op, OpOverload) and _mixes_types(node)):
        return False
    is_composite = has_kernel(op.name(), "CompositeImplicitAutograd") and not op.is_view
    return is_composite and not has_kernel(op.name(), f"Autocast{device.upper()}")


def _in_parts(node: Node, settings: Settings) -> Callable[..., Any]:
    """A function for the node to call, which has the operator's parts and their casts."""
    op: Any = node.target
    leaves, spec = tree_flatten((node.args, node.kwargs))
    places = [n for n, x in enumerate(leaves) if isinstance(x, Node)]

    def whole(*operands: Any) -> Any:
        given = dict(enumerate(leaves)) | dict(zip(places, operands, strict=True))
        args, kwargs = tree_unflatten(given.values(), spec)
        with entered(settings):
            return op(*args, **kwargs)

    examples = [leaves[n].meta["val"] for n in places]
    with detect_fake_mode(examples) or nullcontext(), enable_python_dispatcher():
        graph = make_fx(whole)(
            *(x.detach() if isinstance(x, torch.Tensor) else x for x in examples)
        )

    def parts(*args: Any, **kwargs: Any) -> Any:
        given = tree_leaves((args, kwargs))
        return graph(*(given[n] for n in places))

    return parts


@contextmanager
def showing_casts(module: GraphModule) -> Iterator[None]:
    """Autocast reaches an operator such as `einsum` through its parts, and a second trace not."""
    with ExitStack() as stack:
        for region, body in _regions(module):
            device: Any = region.args[0]
            dtype: Any = region.args[1] or torch.get_autocast_dtype(device)
            stack.callback(body.recompile)
            for node in (x for x in body.graph.nodes if _is_cast_in_parts(x, device)):
                stack.callback(setattr, node, "target", node.target)
                node.target = _in_parts(node, {device: dtype})
            body.recompile()
        yield
