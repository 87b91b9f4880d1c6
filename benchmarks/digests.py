"""A digest of the kernels and of the weights that each benchmark model compiles to.

A change that should leave programs alone leaves this output alone. It needs no device.
"""

import hashlib
import json
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import fuseline
from benchmarks.architectures import architecture
from benchmarks.workloads import WORKLOADS
from fuseline import _native

TARGETS = ["cuda:sm_90", "metal", "cpu"]
MODELS = ["resnet50", "bert", "vit", "mobilenet-v2", "whisper-encoder", "resnet50-b32"]
DECODER = {"num_hidden_layers": 2, "hidden_size": 1536, "intermediate_size": 8960}
DECODER |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 4096}


def programs() -> Iterator[tuple[str, Any]]:
    for name in MODELS:
        model, *inputs = WORKLOADS[name]()
        for dtype in (torch.float16, None) if name in MODELS[:2] else (torch.float16,):
            yield (
                f"{name} {dtype}",
                fuseline.build(model.eval(), inputs, targets=TARGETS, dtype=dtype),
            )
    model = architecture("Qwen2ForCausalLM", **DECODER).eval().bfloat16()
    for quantize in (None, "int4"):
        options = {"max_batch": 4, "quantize": quantize, "calibrate": False}
        built = fuseline.llm.build(model, targets=TARGETS, **options)
        yield f"qwen2 {quantize}", built


def digest(parts: Iterable[memoryview]) -> str:
    each = sorted({hashlib.sha256(part).digest() for part in parts})
    return hashlib.sha256(b"".join(each)).hexdigest()[:12]


def describe(name: str, data: memoryview) -> None:
    length, start = struct.unpack_from("<QQ", data, 16)
    header = json.loads(bytes(data[40 : 40 + length]))
    blobs = [data[start + x["offset"] :][: x["size"]] for x in header["blobs"]]
    for variant in header["variants"]:
        kernels = digest(blobs[x["source"]] for x in variant["modules"])
        weights = digest(blobs[x["blob"]] for x in variant["weights"])
        steps = sum(len(x["steps"]) for x in variant["methods"])
        print(f"{name:30} {variant['target']:6} {steps:4} steps  {kernels}  {weights}", flush=True)


def main() -> None:
    _native.build_module = lambda *_: b"not built"
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name, built in programs():
            built.save(path := Path(folder, "program.fuse"))
            describe(name, memoryview(path.read_bytes()))


if __name__ == "__main__":
    main()
