"""The hand-written programs of tests/runtime, with their kernels in MSL."""

from pathlib import Path

from fuseline import Program
from fuseline.format.flat import FlatProgram
from tests.runtime import programs as p

SOURCE = Path(__file__).with_name("kernels.metal").read_text()
KERNELS = [*p.KERNELS, "places", "narrow"]


def kernel(name, buffers, tasks=1, **more):
    return p.kernel("add", buffers, tasks, label=name, kernel=KERNELS.index(name), **more)


def flat(method, source=SOURCE):
    (variant,) = p.flat(method).header["variants"]
    variant |= {"target": "metal", "arch": "metal3.1", "modules": [{"source": 0, "binary": 0}]}
    variant["kernels"] = [{"module": 0, "entry": name} for name in KERNELS]
    blobs = [source.encode(), b"", p.WEIGHT.tobytes()]
    return FlatProgram({"variants": [variant]}, [memoryview(blob) for blob in blobs])


def load(method, source=SOURCE):
    return Program.from_flat(flat(method, source), "metal")
