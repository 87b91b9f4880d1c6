"""The rows of the table on each device, and the contenders that they need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import bfloat16, float32

from .contenders import Fuseline, Loader, Transformers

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


def token(about: str, contender: str, position: int) -> Row:
    return Row(f"a token near {position}, {about}", contender, "token", (position,))


CONTENDERS: dict[str, dict[str, Callable[[], Any]]] = {
    "cuda": {
        "floor": floor,
        "short": partial(Fuseline, "cuda", bfloat16, [NEAR], 1024),
        "long": partial(Fuseline, "cuda", bfloat16, [NEAR, FAR], 32_768),
        "int8": partial(Fuseline, "cuda", bfloat16, [NEAR], 1024, "int8"),
        "int4": partial(Fuseline, "cuda", bfloat16, [NEAR], 1024, "int4"),
        "loader": Loader,
        "torch.compile": partial(Transformers, "cuda", bfloat16, [NEAR], 1024),
    },
    "cpu": {
        "float32": partial(Fuseline, "cpu", float32, [ON_CPU], 256),
        "transformers-float32": partial(Transformers, "cpu", float32, [ON_CPU]),
        "bfloat16": partial(Fuseline, "cpu", bfloat16, [ON_CPU], 256),
        "transformers-bfloat16": partial(Transformers, "cpu", bfloat16, [ON_CPU]),
        "int8": partial(Fuseline, "cpu", float32, [ON_CPU], 256, "int8"),
        "int4": partial(Fuseline, "cpu", float32, [ON_CPU], 256, "int4"),
    },
}
ROWS = {
    "cuda": {
        "floor": Row("one kernel reads as many bytes as the weights", "floor", "read"),
        "token": token("max_length 1024", "short", NEAR),
        "token-long": token("max_length 32768", "long", NEAR),
        "token-far": token("max_length 32768", "long", FAR),
        "int8": token("int8", "int8", NEAR),
        "int4": token("int4", "int4", NEAR),
        "first-token": Row(f"of a prompt of {NEAR}", "short", "first_token", (NEAR,)),
        "torch.compile": token("static cache of 1024", "torch.compile", NEAR),
        "load": Row("of the saved file, and its device memory", "short", "save", (NEAR,)),
        "cold-compile": Row("alone, with no cached kernel", "short", "cold_compile"),
    },
    "cpu": {name: token(name, name, ON_CPU) for name in CONTENDERS["cpu"]},
}
