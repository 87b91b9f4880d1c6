"""The rows of the table on each device, and the contenders that they need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import bfloat16, float32

from .contenders import Fuseline, Loader, Transformers
from .models import LARGEST, SHAPES, USUAL

NEAR, FAR, ON_CPU = 512, 32_000, 128  # positions


@dataclass(frozen=True)
class Row:
    about: str
    contender: str
    method: str
    args: tuple[int, ...] = ()


def floor() -> Any:
    from .floor import Floor  # Only a CUDA build of torch brings Triton.

    return Floor()


def token(about: str, contender: str, position: int = NEAR, rows: int = 1) -> Row:
    return Row(f"a token near {position}, {about}", contender, "token", (position, rows))


def first_token(about: str, contender: str, length: int = NEAR) -> Row:
    return Row(f"the first token of {length}, {about}", contender, "first_token", (length,))


def on_gpu(max_length: int = 1024, shape: str = USUAL, **options: Any) -> Callable[[], Any]:
    positions = [x for x in (NEAR, FAR) if x < max_length]
    return partial(Fuseline, "cuda", bfloat16, positions, max_length, shape, **options)


OTHERS = [x for x in SHAPES if x != USUAL]
CONTENDERS: dict[str, dict[str, Callable[[], Any]]] = {
    "cuda": {
        "floor": floor,
        "short": on_gpu(),
        "batch": on_gpu(max_batch=8),
        "long": on_gpu(32_768),
        "int8": on_gpu(quantize="int8"),
        "int4": on_gpu(quantize="int4", max_batch=8),
        "16-bit": on_gpu(lossless=False),
        "lookup": on_gpu(draft="lookup"),
        **{shape: on_gpu(4096, shape) for shape in OTHERS},
        **{f"{LARGEST}-{x}": on_gpu(4096, LARGEST, quantize=x) for x in ("int4", "fp8")},
        "loader": Loader,
        "torch.compile": partial(Transformers, "cuda", bfloat16, [NEAR], 1024),
    },
    "cpu": {
        "float32": partial(Fuseline, "cpu", float32, [ON_CPU], 256),
        "transformers-float32": partial(Transformers, "cpu", float32, [ON_CPU]),
        "bfloat16": partial(Fuseline, "cpu", bfloat16, [ON_CPU], 256),
        "transformers-bfloat16": partial(Transformers, "cpu", bfloat16, [ON_CPU]),
        "int8": partial(Fuseline, "cpu", float32, [ON_CPU], 256, quantize="int8"),
        "int4": partial(Fuseline, "cpu", float32, [ON_CPU], 256, quantize="int4"),
        "fp8": partial(Fuseline, "cpu", float32, [ON_CPU], 256, quantize="fp8"),
    },
}
ROWS = {
    "cuda": {
        "floor": Row("one kernel reads as many bytes as the weights", "floor", "read"),
        "token": token("max_length 1024", "short"),
        "token-long": token("max_length 32768", "long"),
        "token-far": token("max_length 32768", "long", FAR),
        **{name: token(name, name) for name in ("16-bit", "int8", "int4")},
        "batch": token("8 rows", "batch", rows=8),
        "batch-int4": token("8 rows, int4", "int4", rows=8),
        "first-token": first_token("bfloat16", "short"),
        "first-token-int4": first_token("int4", "int4"),
        "checking": Row("a step that checks a draft", "lookup", "checking_step", (NEAR,)),
        "noise": Row("a token of noise", "short", "unforeseeable_token", (NEAR,)),
        "noise-lookup": Row("the same with a draft", "lookup", "unforeseeable_token", (NEAR,)),
        **{name: token(name, name) for name in (*OTHERS, f"{LARGEST}-int4", f"{LARGEST}-fp8")},
        **{
            f"first-token-{x}": first_token(x, x)
            for x in (*OTHERS, f"{LARGEST}-int4", f"{LARGEST}-fp8")
        },
        "first-token-far": first_token(LARGEST, LARGEST, 4095),
        "torch.compile": token("static cache of 1024", "torch.compile"),
        "load": Row("of the saved file, and its device memory", "short", "save", (NEAR,)),
        "cold-compile": Row("alone, with no cached kernel", "short", "cold_compile"),
    },
    "cpu": {name: token(name, name, ON_CPU) for name in CONTENDERS["cpu"]},
}
