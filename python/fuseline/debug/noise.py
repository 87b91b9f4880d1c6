"""How far roundings and quantisation move a model's results, found by trying."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.fx import Node

from fuseline.compiler.ops.quantizer import round_trip
from fuseline.compiler.ops.weight_formats import BlockFormat

_TRIALS = 8

Disturbance = Callable[[Node, torch.Tensor], torch.Tensor]


@dataclass
class Noise:
    """Runs the reference several times with random errors of a right program's size, if asked."""

    run: Callable[[Disturbance], Mapping[Node, torch.Tensor]]
    weights: set[str]  # the placeholders that are no input of the call
    rounding: float
    format: BlockFormat | None

    def relative(self, node: Node, exact: torch.Tensor) -> float:
        """The relative RMS error that they give this result."""
        moves = torch.stack([trial[node] - exact for trial in self._trials]).nan_to_num(0, 0, 0)
        size = float(exact.nan_to_num(0, 0, 0).square().mean().sqrt())
        return float(moves.square().mean().sqrt()) / (size or 1)

    @cached_property
    def _trials(self) -> list[Mapping[Node, torch.Tensor]]:
        generator = torch.Generator().manual_seed(0)

        def disturb(node: Node, x: torch.Tensor) -> torch.Tensor:
            error = x.nan_to_num(0, 0, 0) * (self.rounding / 2)
            if self.format and node.name in self.weights and x.ndim == 2:
                error = error.hypot(round_trip(x.float(), self.format) - x)
            return x + error * torch.randn(x.shape, generator=generator)

        return [self.run(disturb) for _ in range(_TRIALS)]
