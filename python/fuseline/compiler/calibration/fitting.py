"""The codes of a model's matrices, fitted as PyTorch runs it."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuseline.compiler.calibration import feedback
from fuseline.compiler.calibration.feedback import Activations
from fuseline.compiler.calibration.products import Product, Replacing
from fuseline.compiler.frontend.parameters import Binding, Parameters
from fuseline.compiler.ir.weight import Source, Weight
from fuseline.compiler.ops.quantizer import may_be_mxfp4, quantised_in, round_trip, rows_in_fp8
from fuseline.compiler.ops.weight_formats import BlockFormat
from fuseline.format.flat import Json
from fuseline.progress import counting, stage

Run = Callable[[], Any]


class Samples(NamedTuple):
    runs: Sequence[Run]  # to calibrate on; with none, rounding is plain
    trial: Run  # whose results `distance` compares, with the original's first
    distance: Callable[[Any, Any], Json]
    is_held_out: bool  # whether the trial's inputs are none of the runs'
    multiplies_once: bool = False  # whether one run has one product for each matrix


@dataclass
class Calibration(Mapping[Source, Tensor]):
    """As a mapping, it has the sources as their codes have them."""

    parameters: Parameters
    format: BlockFormat
    device: torch.device
    codes: dict[Binding, feedback.Fitted]
    findings: Json
    seen: set[Source] = field(default_factory=set)  # as the matrix of a product
    matter: set[Source] | None = None  # to the findings, if not all do
    _tables: Mapping[Binding, Callable[[], Tensor]] = field(default_factory=dict)

    def __getitem__(self, source: Source) -> Tensor:
        whole = self.parameters.values[source]
        if own := [x for x in self.codes if x.source == source]:
            whole = whole.to(self.device, copy=True)
            for place in own:
                assert place.view
                view = whole.as_strided(*place.view)
                view.copy_(feedback.dequantised(self.codes[place], self.format, view))
        return whole

    def __iter__(self) -> Iterator[Source]:
        return iter(self.parameters.values)

    def __len__(self) -> int:
        return len(self.parameters.values)

    def findings_for(self, recipes: Iterable[Weight], in_fp8: bool) -> Json:
        """Without the distance, if a program rounds matrices that PyTorch did not."""
        matrices = quantised_in(recipes)
        unseen = {x for each in matrices for x in each.sources if len(x.shape) > 1} - self.seen
        if self.matter is None:
            is_whole = not unseen and all(x.sources & self.seen for x in matrices)
        else:
            is_whole = not unseen & self.matter
        distance = self.findings["with rows" if in_fp8 else "weights"] if is_whole else {}
        return {**distance, "calibrated": len(self.codes)}

    def _rounded(self, place: Binding, weight: Tensor) -> Tensor:
        weight = weight.to(self.device)
        if place in self.codes:
            return feedback.dequantised(self.codes[place], self.format, weight)
        return torch.stack([round_trip(x, self.format).to(x.dtype) for x in weight])

    def _with(self, replace: Callable[[Product], Tensor | None], in_fp8: bool = False) -> Replacing:
        def unless_exact(x: Product) -> Tensor | None:
            is_exact = x.chosen is not None and may_be_mxfp4(x.weight)
            return None if is_exact else replace(x)

        rows = rows_in_fp8 if in_fp8 else None
        return Replacing(self.parameters, self.device, unless_exact, self._tables, rows)

    def on_device(self) -> AbstractContextManager[Any]:
        """Within it, a model on the host multiplies on the GPU, as far as that has room."""
        copies: dict[Binding, Tensor] = {}

        def replace(x: Product) -> Tensor | None:
            if x.place not in copies and not x.weight.is_cuda:
                free, total = torch.cuda.mem_get_info(self.device)
                if free - x.weight.nbytes > total // 4:
                    copies[x.place] = x.weight.to(self.device)
            return copies.get(x.place)

        if self.device.type == "cpu" or all(x.is_cuda for x in self.parameters.values.values()):
            return nullcontext()
        return Replacing(self.parameters, self.device, replace, {})

    def _calibrate(self, samples: Samples, shared: set[Source]) -> None:
        left, seen = Counter[Binding](), dict[Binding, Activations]()
        last: tuple[Tensor, Activations] | None = None  # which Q, K and V share
        if not samples.multiplies_once:
            with self._with(lambda x: left.update([x.place])):
                for run in samples.runs:
                    run()

        def replace(product: Product) -> Tensor | None:
            nonlocal last
            place = product.place
            if place not in self.codes and place.source not in shared:
                if not (last and last[0] is product.x and product.chosen is None):
                    last = product.x, Activations.of(product.rows(self.device))
                seen[place] = seen[place].joined(last[1]) if place in seen else last[1]
                left[place] -= 1
                if left[place] > 0:
                    return None
                self.codes[place] = feedback.fit(product.weight, seen.pop(place), self.format)
                advance(product.weight.numel())
            return self._rounded(place, product.weight)

        total = sum(x.numel() for x in self.parameters.values.values() if x.ndim > 1)
        with counting("Calibrating", total) as advance, self._with(replace):
            for run in samples.runs:
                run()

    def fit(self, samples: Samples) -> None:
        """The codes are dropped if the whole model does better without them.

        They flatter themselves on their own samples, so there the findings are plain rounding's.
        """
        weights: dict[Binding, Tensor] = {}
        noting = self._with(lambda x: weights.update({x.place: x.weight}))

        def distance(in_fp8: bool) -> Json:
            rounding = self._with(lambda x: self._rounded(x.place, x.weight), in_fp8)
            with stage("Measuring the divergence"), rounding:
                rounded = samples.trial()
            return samples.distance(original, rounded)

        def distances() -> Json:
            with_rows = {"with rows": distance(True)} if self.format.name == "fp8" else {}
            return {"weights": distance(False), **with_rows}

        with stage("Running the original"), noting:
            original = samples.trial()
        self._tables = {x: partial(self._rounded, x, y) for x, y in weights.items()}
        plain = distances()
        sizes = Counter[Source]()
        for place, x in weights.items():
            sizes[place.source] += x.numel()
        self.seen = set(sizes)
        # A source has one set of values, which cannot serve two views of the same weights.
        self._calibrate(samples, {x for x, size in sizes.items() if size > math.prod(x.shape)})
        own = distances() if self.codes else plain
        if any(x > plain["weights"].get(name, x) for name, x in own["weights"].items()):
            own, self.codes = plain, {}
        self.findings, self._tables = own if samples.is_held_out else plain, {}
