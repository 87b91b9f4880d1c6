"""One operator as a graph of simpler ones. Decomposing the whole model would cost far more."""

from functools import cache
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg

from fuseline.compiler.frontend import fused_layers
from fuseline.compiler.frontend.eager_checks import CHECKED
from fuseline.compiler.frontend.mutation import mutates_shared_memory
from fuseline.compiler.frontend.torch_patches import quiet_failures, single_frames
from fuseline.compiler.ops.registry import UnsupportedError


@cache
def _decompositions() -> dict[Any, Any]:
    """Those to core ATen, and for other operators PyTorch's reference implementations."""
    return {
        **torch._decomp.decomposition_table,
        **dict(torch._decomp.core_aten_decompositions().items()),
        **fused_layers.DECOMPOSITIONS,
    }


def decompose(node: Node, target: OpOverload) -> GraphModule:
    """A graph whose inputs are `node.all_input_nodes`."""
    operands = node.all_input_nodes
    examples = [operand.meta["val"] for operand in operands]
    if "upsample" in target.__name__ and not examples[0].is_floating_point():
        raise UnsupportedError("its parts compute in floats, and round otherwise than eager")
    table = {target: _decompositions()[target]} if target in _decompositions() else {}

    def call(*given: Any) -> Any:
        values = dict(zip(operands, given, strict=True))
        args: Any
        kwargs: Any
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        function = getattr(target, "impl_aten", target)  # a prim is a wrapper
        return CHECKED.get(target, function)(*args, **kwargs)

    mode = detect_fake_mode([*examples, node.meta.get("val")])
    if mode is None:
        raise UnsupportedError("it has no tensors")
    try:
        with mode, enable_python_dispatcher(), torch.no_grad(), quiet_failures(), single_frames():
            parts = make_fx(call, table)(*examples)
            if mutates_shared_memory(parts):
                parts = make_fx(torch.func.functionalize(parts))(*examples)
    except Exception as error:
        raise UnsupportedError(f"it does not decompose: {error}") from error
    parts.graph.eliminate_dead_code()
    if mutates_shared_memory(parts) or any(part.target is target for part in parts.graph.nodes):
        raise UnsupportedError("it has no decomposition")
    for part in parts.graph.nodes:
        part.meta["decomposed"] = True
    return parts
