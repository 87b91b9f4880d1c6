"""Fourteen models of the kinds that users bring, with random weights."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .architectures import Workload, architecture


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def on_image(name: str, **config: Any) -> Workload:
    return FirstResult(architecture(name, **config)), torch.randn(1, 3, 224, 224)


def on_text(name: str, length: int, **config: Any) -> Workload:
    return FirstResult(architecture(name, **config)), torch.randint(5, 20_000, (1, length))


def efficientnet() -> Workload:
    """B0. Its batch norms get the statistics of a batch, or the image would fade to nothing."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    model, x = on_image("EfficientNetModel", image_size=224, **sizes)
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        norm.reset_parameters()
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model, x


def whisper_large() -> Workload:
    sizes = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
    layers = {"encoder_layers": 32, "decoder_layers": 0}
    encoder = architecture("WhisperModel", num_mel_bins=128, **sizes, **layers).encoder
    return FirstResult(encoder), torch.randn(1, 128, 3000)


class ConditionedBlock(nn.Module):
    def __init__(self, conv: type[nn.Module], taps: int, given: int, made: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, n), nn.SiLU(), conv(n, made, taps, padding=taps // 2))
            for n in (given, made)
        )
        self.condition = nn.Sequential(nn.SiLU(), nn.Linear(256, made))
        self.shortcut = nn.Identity() if given == made else conv(given, made, 1)

    def forward(self, x: Tensor, t: Tensor) -> Any:
        shift = self.condition(t).view(len(t), -1, *[1] * (x.ndim - 2))
        return self.second(self.first(x) + shift) + self.shortcut(x)


class UNet(nn.Module):
    def __init__(self, conv: type[nn.Module], taps: int, channels: int, *widths: int) -> None:
        super().__init__()
        block, levels = partial(ConditionedBlock, conv, taps), [*pairwise((widths[0], *widths))]
        self.stem = conv(channels, widths[0], 3, padding=1)
        self.down = nn.ModuleList(block(a, b) for a, b in levels)
        self.halve = nn.ModuleList(conv(n, n, 3, 2, 1) for n in widths)
        self.middle = block(widths[-1], widths[-1])
        self.up = nn.ModuleList(block(2 * b, a) for a, b in reversed(levels))
        self.head = conv(widths[0], channels, 3, padding=1)

    def forward(self, x: Tensor, t: Tensor) -> Any:
        x, skipped = self.stem(x), []
        for block, halve in zip(self.down, self.halve, strict=True):
            skipped.append(block(x, t))
            x = halve(skipped[-1])
        x = self.middle(x, t)
        for block, skip in zip(self.up, reversed(skipped), strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1), t)
        return self.head(x)


def unet(conv: type[nn.Module], taps: int, shape: tuple[int, ...], *widths: int) -> Workload:
    return UNet(conv, taps, shape[1], *widths), torch.randn(shape), torch.randn(1, 256)


def perceptron() -> Workload:
    pairs = pairwise((235, 512, 256, 128, 12))
    layers = [part for sizes in pairs for part in (nn.Linear(*sizes), nn.ELU())]
    return nn.Sequential(*layers[:-1]), torch.randn(1, 235)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(80, 256, 2, batch_first=True), nn.Linear(256, 32)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.lstm(x)[0])


class Retriever(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Parameter(torch.randn(500_000, 128))

    def forward(self, query: Tensor) -> Tensor:
        return (query @ self.items.T).topk(100).values


class GraphNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 128) for _ in range(3))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            received = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])
            x = layer(received / 10 + x).relu()
        return x


def graph_network() -> Workload:
    return GraphNetwork(), torch.randn(10_000, 128), torch.randint(10_000, (2, 100_000))


def encoder(width: int, layers: int, heads: int, hidden: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "intermediate_size": hidden}


VARIETY: dict[str, Callable[[], Workload]] = {
    "convnext": partial(on_image, "ConvNextModel"),
    "efficientnet": efficientnet,
    "swin": partial(on_image, "SwinModel"),
    "siglip": partial(on_image, "SiglipVisionModel", patch_size=14, **encoder(1152, 27, 16, 4304)),
    "modernbert": partial(on_text, "ModernBertModel", 512),
    "minilm": partial(on_text, "BertModel", 32, **encoder(384, 6, 12, 1536)),
    "whisper-large": whisper_large,
    "unet": partial(unet, nn.Conv2d, 3, (1, 4, 64, 64), 320, 640, 1280),
    "policy-unet": partial(unet, nn.Conv1d, 5, (1, 14, 16), 256, 512, 1024),
    "policy-mlp": perceptron,
    "lstm": lambda: (Tagger(), torch.randn(1, 100, 80)),
    "resnet50-f32": partial(on_image, "ResNetModel"),
    "retrieval": lambda: (Retriever(), torch.randn(1, 128)),
    "gnn": graph_network,
}
IN_FLOAT32 = "policy-mlp", "resnet50-f32", "gnn"
