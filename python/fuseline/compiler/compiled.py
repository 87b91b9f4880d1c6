"""A compiled program whose weights are still recipes, and its way to a file or a device."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fuseline.compiler.blobs import Blob
from fuseline.compiler.ir.weight import Weight, Weights
from fuseline.format.flat import VERSION, FlatProgram, Json, Records
from fuseline.native import _native
from fuseline.native.device import Device, build_module
from fuseline.progress import track
from fuseline.runtime.loading import Loaded

_BATCH_BYTES = 64 << 20  # of weights that are made and written at a time


@dataclass
class Compiled:
    header: Json
    blobs: list[Blob]
    weights: Weights
    records: Mapping[str, Records] = field(default_factory=dict)

    def build_kernels(self) -> "Compiled":
        """Gives each module its binary."""
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            jobs = [
                (x, pool.submit(build_module, variant["target"], variant["arch"], self._text(x)))
                for variant in self.header["variants"]
                for x in variant["modules"]
            ]
            for module, job in track(jobs, "Building kernels"):
                binary = job.result()
                if binary == self.blobs[module["source"]]:  # Metal compiles as it loads
                    module["binary"] = module["source"]
                else:
                    module["binary"] = len(self.blobs)
                    self.blobs.append(binary)
        finally:
            pool.shutdown(cancel_futures=True)
        return self

    def _text(self, module: Json) -> str:
        source = self.blobs[module["source"]]
        assert isinstance(source, bytes)
        return source.decode()

    @property
    def recipes(self) -> dict[int, Weight]:
        return {n: x for n, x in enumerate(self.blobs) if isinstance(x, Weight)}

    def flat(self) -> FlatProgram:
        """With a copy of each weight, so that it does not depend on the model afterwards."""

        def memory(blob: Blob) -> memoryview:
            if isinstance(blob, bytes):
                return memoryview(blob)
            copy = torch.empty(blob.nbytes, dtype=torch.uint8, device="cpu")
            if blob.nbytes:
                copy.view(blob.dtype).view(blob.shape).copy_(self.weights.evaluate(blob))
            return copy.numpy().data

        blobs = [*map(memory, track(self.blobs, "Preparing weights"))]
        return FlatProgram(self.header, blobs, self.records)

    def load(self, device: Device) -> Loaded:
        """Each weight is made, written to the device and dropped, so no whole copy arises."""
        blobs = [memoryview(x) if isinstance(x, bytes) else x.nbytes for x in self.blobs]
        loaded = Loaded(
            _native.Bundle(json.dumps(self.header), blobs, VERSION), device, self.records
        )
        recipes = track([*self.recipes.items()], "Loading weights")
        for batch in _batches((n, self.weights.evaluate(x)) for n, x in recipes):
            write_blobs(loaded, batch, [])
        return loaded


def _batches(tensors: Iterable[tuple[int, Tensor]]) -> Iterator[dict[int, Tensor]]:
    batch, size = {}, 0
    for number, tensor in tensors:
        batch[number], size = tensor, size + tensor.nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    yield batch


def write_blobs(
    loaded: Loaded, tensors: Mapping[int, Tensor], sessions: Sequence[_native.Session]
) -> None:
    """A weight that is on the program's own GPU does not pass through the host."""
    weights, name = {x["blob"] for x in loaded.variant["weights"]}, loaded.device.name

    def readable(number: int, x: Tensor) -> Tensor:
        there = x if number in weights and str(x.device) == name else x.cpu()
        return there.detach().resolve_neg().contiguous()

    ready = {n: readable(n, x) for n, x in tensors.items()}
    lent = [(n, x.data_ptr(), x.is_cuda) for n, x in ready.items()]
    stream = torch.cuda.current_stream(name).cuda_stream if any(x[2] for x in lent) else 0
    loaded.native.write_blobs(list(sessions), lent, stream)
