"""Calibration: codes that suit what a matrix is multiplied by, and what quantising has cost.

PyTorch runs the model on samples. Each matrix is rounded at its last product, and what follows sees
the rounded one. The compiler takes the numbers that the codes stand for through the same recipe as
the weights, and finds the codes again at its end, so no pass knows of calibration.
"""

import hashlib
import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fuseline.compiler import cache
from fuseline.compiler.calibration import feedback
from fuseline.compiler.calibration.feedback import Activations
from fuseline.compiler.calibration.products import Product, Replacing
from fuseline.compiler.frontend.parameters import Binding, Parameters
from fuseline.compiler.ir.weight import Source, Weight, digest
from fuseline.compiler.ops.quantizer import may_be_mxfp4, quantised_in, round_trip
from fuseline.compiler.ops.weight_formats import BlockFormat
from fuseline.format.flat import Json
from fuseline.native import _native
from fuseline.progress import counting, stage

Run = Callable[[], Any]


class Samples(NamedTuple):
    runs: Sequence[Run]  # to calibrate on; with none, rounding is plain
    trial: Run  # whose results `distance` compares, with the original's first
    distance: Callable[[Any, Any], Json]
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

    def findings_for(self, recipes: Iterable[Weight]) -> Json:
        """Without the distance, if a program rounds matrices that PyTorch did not."""
        matrices = quantised_in(recipes)
        unseen = {x for each in matrices for x in each.sources if len(x.shape) > 1} - self.seen
        if self.matter is None:
            is_whole = not unseen and all(x.sources & self.seen for x in matrices)
        else:
            is_whole = not unseen & self.matter
        return self.findings if is_whole else {"calibrated": len(self.codes)}

    def _rounded(self, place: Binding, weight: Tensor) -> Tensor:
        weight = weight.to(self.device)
        if place in self.codes:
            return feedback.dequantised(self.codes[place], self.format, weight)
        return torch.stack([round_trip(x, self.format).to(x.dtype) for x in weight])

    def _with(self, replace: Callable[[Product], Tensor | None]) -> Replacing:
        def unless_exact(x: Product) -> Tensor | None:
            is_exact = x.chosen is not None and may_be_mxfp4(x.weight)
            return None if is_exact else replace(x)

        return Replacing(self.parameters, self.device, unless_exact, self._tables)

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
        """The codes are dropped if the whole model does better without them."""
        weights: dict[Binding, Tensor] = {}
        noting = self._with(lambda x: weights.update({x.place: x.weight}))

        def distance() -> Json:
            rounding = self._with(lambda x: self._rounded(x.place, x.weight))
            with stage("Measuring the divergence"), rounding:
                rounded = samples.trial()
            return samples.distance(original, rounded)

        with stage("Running the original"), noting:
            original = samples.trial()
        self._tables = {x: partial(self._rounded, x, y) for x, y in weights.items()}
        plain = distance()
        sizes = Counter[Source]()
        for place, x in weights.items():
            sizes[place.source] += x.numel()
        self.seen = set(sizes)
        # A source has one set of values, which cannot serve two views of the same weights.
        self._calibrate(samples, {x for x, size in sizes.items() if size > math.prod(x.shape)})
        own = distance() if self.codes else plain
        if any(x > plain.get(name, x) for name, x in own.items()):
            own, self.codes = plain, {}
        self.findings, self._tables = own | {"calibrated": len(self.codes)}, {}


def _contents(x: Tensor | np.ndarray) -> object:
    return x.shape, digest(torch.as_tensor(x))


def _key(parameters: Parameters, format: BlockFormat, recipe: object) -> str:
    with ThreadPoolExecutor() as pool:
        weights = [*pool.map(digest, parameters.values.values())]
    names = [x.identity for x in parameters.bindings.values()]
    samples = tree_map_only((Tensor, np.ndarray), _contents, recipe)
    parts = cache.package_digest(), names, weights, format.name, samples
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def _store(key: str, x: Any) -> None:
    torch.save(x, data := io.BytesIO())
    _native.store_in_cache(key, data.getvalue(), is_weights=True)


def _recall(key: str) -> Any:
    data = _native.find_in_cache(key, is_weights=True)
    return data and torch.load(io.BytesIO(data), weights_only=True)


def _remember(key: str, found: Calibration) -> None:
    for n, codes in enumerate(found.codes.values()):
        _store(f"{key} {n}", codes)
    places = [(x.source.name, x.view) for x in found.codes]
    _store(key, (found.findings, places, [x.name for x in found.seen]))


def _recalled(key: str, found: Calibration) -> bool:
    findings, places, seen = _recall(key) or ({}, [], [])
    codes = [_recall(f"{key} {n}") for n in range(len(places))]
    if not findings or any(x is None for x in codes):
        return False
    sources = {x.name: x for x in found.parameters.values}
    found.codes = {
        Binding(sources[name], view): x for (name, view), x in zip(places, codes, strict=True)
    }
    found.findings, found.seen = findings, {sources[name] for name in seen}
    return True


def calibrated(
    parameters: Parameters,
    format: BlockFormat,
    gpu: str | None,
    sample: Callable[[], Samples],
    recipe: object,
) -> Calibration:
    """`recipe` is all that the samples turn on beside the weights, or None to cache nothing."""
    homes = (x.device for x in parameters.values.values() if x.is_cuda)
    found = Calibration(parameters, format, next(homes, torch.device(gpu or "cpu")), {}, {})
    key = _key(parameters, format, recipe) if recipe is not None and cache.is_on() else None
    if key and _recalled(key, found):
        return found
    gpus = [found.device] if found.device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        for x in gpus:
            with torch.cuda.device(x):
                torch.cuda.manual_seed(0)
        with found.on_device():
            samples = sample()
        found.fit(samples)
    if key:
        _remember(key, found)
    return found
