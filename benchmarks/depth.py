"""Times a cold compile for the CPU of an encoder with few layers and with ten times as many."""

import os
import tempfile
import time
import tracemalloc

import torch

import fuseline

from .architectures import architecture
from .table import line, machine, markdown


def build(layers: int) -> float:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = architecture("BertModel", num_hidden_layers=layers, vocab_size=99, **sizes).eval()
    with tempfile.TemporaryDirectory() as os.environ["FUSELINE_CACHE_DIR"]:
        start = time.perf_counter()
        # Kernels are cached in memory too, so each depth has a length of its own.
        fuseline.build(model, (torch.ones(1, 64 + layers, dtype=torch.int64),), targets=["cpu"])
        return time.perf_counter() - start


def main() -> None:
    build(1)  # imports
    rows = [["layers", "seconds", "Python's peak MB"]]
    for layers in (10, 100):
        seconds = build(layers)
        tracemalloc.start()
        build(layers)
        rows.append(
            [str(layers), f"{seconds:.1f}", f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f}"]
        )
        tracemalloc.stop()
    print(line(machine("cpu")), markdown(rows), sep="\n\n")


if __name__ == "__main__":
    main()
