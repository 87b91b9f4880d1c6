"""The small programs of `fuseline selftest`. Together they reach every hand-written kernel.

Sizes are odd where they can be, so that the edges of tiles are tried too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Sample:
    model: nn.Module
    calls: list[tuple[Tensor, ...]]  # The first is the example to compile with.
    dynamic_shapes: Any = None
    bits: int = 0  # of quantised weights


def _module(forward: Callable[..., Any], **parts: nn.Module) -> nn.Module:
    module: nn.Module = type("Sample", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        module.add_module(name, part)
    return module.eval()


def _calls(*shapes: tuple[int, ...]) -> list[tuple[Tensor, ...]]:
    return [tuple(torch.randn(shape) for shape in shapes) for _ in range(2)]


def pointwise() -> Sample:
    def forward(_: Any, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        # With fast math on, the last two lose their saturation and their NaNs.
        return F.gelu(x) * y, F.silu(x).sin(), x > y, (x * 64).tanh(), x.log().relu()

    return Sample(_module(forward), _calls((37, 72), (72,)))


def reductions() -> Sample:
    def forward(self: Any, x: Tensor, long: Tensor) -> tuple[Tensor, ...]:
        return self.norm(x), x.softmax(-1), x.sum(0), x.argmax(-1), long.log_softmax(-1)

    return Sample(_module(forward, norm=nn.LayerNorm(100)), _calls((13, 100), (2, 5000)))


def indexing() -> Sample:
    def forward(self: Any, ids: Tensor) -> tuple[Tensor, ...]:
        x = self.table(ids)
        return torch.cat([x[:, 1::2].T, F.pad(x, (1, 2)).T]), ids * 2**33 // 7 % 1000

    return Sample(_module(forward, table=nn.Embedding(50, 24)), [(torch.randint(50, (9,)),)])


def matrix_products() -> Sample:
    def forward(self: Any, x: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return F.gelu(self.linear(x)) + x, a @ b, a.mT @ a

    calls = _calls((70, 136), (3, 33, 40), (3, 40, 19))
    return Sample(_module(forward, linear=nn.Linear(136, 136)), calls)


def one_row() -> Sample:
    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.norm(x)
        return x.add(self.down(F.silu(self.gate(y)) * self.up(y)))

    gate, up, down = nn.Linear(256, 320), nn.Linear(256, 320), nn.Linear(320, 256)
    model = _module(forward, norm=nn.RMSNorm(256, 1e-6), gate=gate, up=up, down=down)
    return Sample(model, _calls((1, 256)))


def _quantized(bits: int) -> Sample:
    def forward(self: Any, row: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
        return self.linear(row), self.linear(rows)

    return Sample(
        _module(forward, linear=nn.Linear(256, 72)), _calls((1, 256), (21, 256)), bits=bits
    )


def convolution() -> Sample:
    def forward(self: Any, image: Tensor) -> Tensor:
        x = F.max_pool2d(self.stem(image).relu(), 2)
        return F.hardswish(self.depthwise((self.block(x) + x).relu()))

    stem, block = nn.Conv2d(3, 16, 5, 2), nn.Conv2d(16, 16, 3, padding=1)
    model = _module(forward, stem=stem, block=block, depthwise=nn.Conv2d(16, 16, 3, groups=16))
    return Sample(model, _calls((1, 3, 39, 35)))


def prefill_attention() -> Sample:
    def forward(_: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Sample(_module(forward), _calls(*[(1, 2, 75, 64)] * 3))


def decode_attention() -> Sample:
    def forward(_: Any, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [  # The long cache is split among threadgroups.
            F.scaled_dot_product_attention(q, k[:, :, :n], v[:, :, :n], enable_gqa=True)
            for n in (45, 1100)
        ]

    return Sample(_module(forward), _calls((1, 4, 1, 64), (1, 2, 1100, 64), (1, 2, 1100, 64)))


def state() -> Sample:
    def forward(self: Any, x: Tensor) -> Tensor:
        self.history.copy_(torch.cat([self.history[1:], x]))
        return x.add(self.history.sum(0))

    model = _module(forward)
    model.register_buffer("history", torch.randn(3, 40))
    return Sample(model, _calls((1, 40)) * 2)


def dynamic_sizes() -> Sample:
    def forward(self: Any, x: Tensor) -> Tensor:
        return x.add(self.linear(x).softmax(0))

    calls: list[tuple[Tensor, ...]] = [(torch.randn(rows, 48),) for rows in (5, 1, 67)]
    sizes = ({0: torch.export.Dim("rows", max=100)},)
    return Sample(_module(forward, linear=nn.Linear(48, 48)), calls, sizes)


def language_model() -> Any:
    """With random weights, and large ones, so that its attention is far from even."""
    import transformers

    config = transformers.AutoConfig.for_model(
        "qwen2",
        vocab_size=301,
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()  # type: ignore[no-untyped-call]


SAMPLES: dict[str, Callable[[], Sample]] = {
    "pointwise": pointwise,
    "reductions": reductions,
    "indexing": indexing,
    "matmul": matrix_products,
    "one-row": one_row,
    "int8": lambda: _quantized(8),
    "int4": lambda: _quantized(4),
    "convolution": convolution,
    "prefill": prefill_attention,
    "decode": decode_attention,
    "state": state,
    "dynamic": dynamic_sizes,
}
