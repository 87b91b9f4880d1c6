"""Single operators beside eager PyTorch, and attention beside cuDNN, with results checked first.

On CUDA the peer is a replayed graph, and both sides queue 20 calls for one wait.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuseline

from .contenders import Call, replayed
from .table import line, machine, markdown

Case = tuple[Callable[..., Any], *tuple[Tensor, ...]]


class StackedCache(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys = nn.Buffer(torch.zeros(6, 8, 2048, 64))

    def forward(self, x: Tensor, position: Tensor) -> Tensor:
        for layer in range(len(self.keys)):
            self.keys[layer].index_copy_(1, position, x)
            x = (x + self.keys[layer, :, :4].sum(1, keepdim=True)).tanh()
        return x


def rows_in_a_loop(x: Tensor) -> Tensor:
    y, h = torch.zeros_like(x), x[0] * 0
    for i, row in enumerate(x):
        y[i] = h = h * 0.9 + row
    return y


def row_of_an_argument(cache: Tensor, row: Tensor, position: Tensor) -> Tensor:
    cache.index_copy_(0, position, row)
    return row + 1


def scattered(function: Callable[..., Tensor], bins: int, *rest: int) -> Case:
    where, new = torch.randint(bins, (10 * bins,)), randn(10 * bins, *rest)
    return lambda x, i, y: function(x, 0, i, y), randn(bins, *rest), where, new


def after_conv(norm: nn.Module, channels: int, *shape: int) -> Case:
    return nn.Sequential(nn.Conv2d(shape[0], channels, 1), norm).eval(), randn(1, *shape)


def shrunk(x: Tensor) -> Tensor:
    return F.interpolate(x, (224, 224), mode="bilinear", antialias=True)


def attention(heads: int, length: int, size: int, n: int, *, causal: bool = False) -> Case:
    three = (randn(n, heads, length, size).half() for _ in range(3))
    return lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal), *three


# Each takes a factor for its size.
OPERATORS: dict[str, Callable[[int], Case]] = {
    "top 50 of 151,936": lambda n: (lambda x: x.topk(50).values, randn(1, 151_936 * n)),
    "a router's top 8": lambda n: (lambda x: x.softmax(-1).topk(8).values, randn(512 * n, 128)),
    "sort of 100,000": lambda n: (lambda x: x.sort().values, randn(100_000 * n)),
    "sort of 256 rows": lambda n: (lambda x: x.sort().values, randn(256, 1000 * n)),
    "median": lambda n: (lambda x: x.median(1).values, randn(1, 100_000 * n + 1)),
    "cumsum": lambda n: (lambda x: x.cumsum(0), torch.rand(1_000_000 * n)),
    "cummax": lambda n: (lambda x: x.cummax(0).values, randn(100_000 * n)),
    "scatter_add": lambda n: scattered(torch.scatter_add, 10_000 * n),
    "index_add": lambda n: scattered(torch.index_add, 10_000 * n, 64),
    "instance norm": lambda n: after_conv(nn.InstanceNorm2d(64), 64, 3, 270 * n, 480),
    "group norm": lambda n: after_conv(nn.GroupNorm(32, 320), 320, 4, 64 * n, 64),
    "antialiased resize": lambda n: (shrunk, randn(n, 3, 480, 640)),
    "stacked cache": lambda _: (StackedCache(), randn(8, 1, 64), torch.tensor([2])),
    "rows in a loop": lambda n: (rows_in_a_loop, randn(100, 4096 * n)),
    "row of an argument": lambda n: (
        row_of_an_argument,
        torch.zeros(10_000 * n, 512),
        randn(1, 512),
        torch.tensor([3]),
    ),
}
ATTENTION: dict[str, Callable[[int], Case]] = {
    "attention, 20 × 1500 × 64": partial(attention, 20, 1500, 64),
    "attention, 6 × 1370 × 64": partial(attention, 6, 1370, 64),
    "attention, 32 × 4096 × 128, causal": partial(attention, 32, 4096, 128, causal=True),
    "attention, 24 × 4096 × 128": partial(attention, 24, 4096, 128),
}


def microseconds(call: Call, device: str) -> float:
    queued, times = 20 if device == "cuda" else 1, []
    time.sleep(0.05)  # for the other side's threads to stop spinning
    for _ in range(15):
        start = time.perf_counter()
        for _ in range(queued):
            call()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / queued)
    return 1e6 * statistics.median(times)


def prepared(case: Callable[[], Case], device: str) -> tuple[Call, Call]:
    """Fuseline's call and the peer's."""
    torch.manual_seed(0)
    with torch.device(device):
        function, *args = case()
    program = fuseline.compile(function, args, device=device, fallback="error")
    ours, peer = partial(program, *args), partial(function, *args)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        torch.testing.assert_close(ours(), peer(), rtol=2e-3, atol=2e-3)
        return ours, replayed(peer) if device == "cuda" else peer


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of those to time")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--times", type=int, default=1, help="the usual size")
    options, rows = parser.parse_args(), [["µs", "Fuseline", "PyTorch"]]
    torch.backends.cudnn.allow_tf32 = False
    for name, case in (OPERATORS | (ATTENTION if options.device == "cuda" else {})).items():
        if any(part in name for part in options.names or [""]):
            calls = prepared(partial(case, options.times), options.device)
            rows.append([name, *(f"{microseconds(x, options.device):.1f}" for x in calls)])
    print(line(machine(options.device)), markdown(rows), sep="\n\n")


if __name__ == "__main__":
    main()
