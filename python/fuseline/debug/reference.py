"""An exported program run by PyTorch on the CPU, keeping what its nodes give."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_map, tree_map_only

from fuseline.compiler.frontend.program_importer import inputs_of
from fuseline.errors import FuselineError

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(eq=False)
class Reference(Interpreter):
    program: ExportedProgram
    kept: Container[Node]
    imposed: Mapping[Node, torch.Tensor]  # what the later nodes get in place of these results
    inputs: Mapping[Node, Mapping[Node, torch.Tensor]]  # what these nodes get in place of theirs
    wide: bool  # whether every float is float64
    disturb: Callable[[Node, torch.Tensor], torch.Tensor] | None = (
        None  # changes each node's floats
    )

    def __post_init__(self) -> None:
        super().__init__(self.program.graph_module)
        self.values: dict[Node, torch.Tensor] = {}
        self.peaks: dict[Node, float] = {}  # the largest finite size among a node's floats

    def _placed(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.detach().to("cpu", self._placed(x.dtype))
        if isinstance(x, torch.dtype) and x.is_floating_point and self.wide:
            return torch.float64
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten._assert_tensor_metadata.default:
            return None
        if getattr(target, "__name__", "").startswith("wrap_with"):
            return self._region(*args)
        args, kwargs = tree_map(self._placed, (args, dict(kwargs)))
        try:
            return target(*args, **kwargs)
        except RuntimeError:  # the CPU lacks some operators for 16 bits, or for mixed types
            args = tree_map_only(
                torch.Tensor, lambda x: x.float() if x.dtype in _HALVES else x, args
            )
            return target(*args, **kwargs)

    def _region(self, *args: Any) -> Any:
        first = next(n for n, x in enumerate(args) if isinstance(x, torch.fx.GraphModule))
        inner = Interpreter(args[first])
        inner.call_function = self.call_function  # type: ignore[method-assign]
        return inner.run(*args[first + 1 :])

    def run_node(self, n: Node) -> Any:
        own = {x: self.env[x] for x in self.inputs.get(n, ())}
        self.env.update(self.inputs.get(n, {}))
        if n.target is torch.ops.aten.view.dtype:  # which needs the bits of the model's own type
            source = n.all_input_nodes[0]
            result = self._placed(self.env[source].to(source.meta["val"].dtype).view(n.args[1]))
        else:
            result = None if n.op == "call_module" else super().run_node(n)
        self.env.update(own)
        if isinstance(result, torch.Tensor):
            if result.is_floating_point() and result.numel() and result.layout is torch.strided:
                result = result.to(self._placed(getattr(n.meta.get("val"), "dtype", result.dtype)))
                result = self.disturb(n, result) if self.disturb else result
                if n.op == "call_function":
                    self.peaks[n] = float(result.nan_to_num(0, 0, 0).abs().max())
            if n in self.kept:
                self.values[n] = result.clone()
        return self._placed(self.imposed[n]).clone() if n in self.imposed else result

    def follow(self, arguments: Sequence[Any], weights: Mapping[str, torch.Tensor]) -> "Reference":
        """`arguments` are the leaves of a call. Nothing of the caller's or the model's changes."""
        inputs = map(self._placed, inputs_of(self.program, arguments, weights))
        try:
            with torch.no_grad():
                self.run(*inputs)
        except (RuntimeError, IndexError) as error:
            raise FuselineError(f"PyTorch cannot run the reference: {error}") from error
        return self
