"""The models that are timed, with random weights, each with its inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .architectures import Workload, architecture
from .variety import VARIETY


def classifier(name: str, batch: int) -> Workload:
    return architecture(name, num_labels=1000), torch.randn(batch, 3, 224, 224)


def bert(batch: int) -> Workload:
    return architecture("BertModel"), torch.randint(0, 30_000, (batch, 128))


def mobilenet() -> Workload:
    """Its default initial weights are so small that nothing of the image would reach the end."""
    model = architecture("MobileNetV2ForImageClassification", num_labels=1000)
    for part in model.modules():
        if isinstance(part, nn.Conv2d):
            nn.init.kaiming_normal_(part.weight, nonlinearity="linear")
    return model, torch.randn(1, 3, 224, 224)


def whisper_encoder() -> Workload:
    """That of whisper-tiny, on 30 seconds of sound."""
    return architecture("WhisperModel").encoder, torch.randn(1, 80, 3000)


class Logits(nn.Module):
    """A classifier that returns a plain tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x).logits


def resnet_logits() -> Workload:
    model, x = classifier("ResNetForImageClassification", 1)
    return Logits(model), x


class ReluInModelOutput(nn.Module):
    def __init__(self) -> None:
        from transformers.modeling_outputs import ImageClassifierOutput

        super().__init__()
        self.output = ImageClassifierOutput

    def forward(self, x: torch.Tensor) -> Any:
        return self.output(logits=x.relu())


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet50": partial(classifier, "ResNetForImageClassification", 1),
    "bert": partial(bert, 1),
    "vit": partial(classifier, "ViTForImageClassification", 1),
    "mobilenet-v2": mobilenet,
    "whisper-encoder": whisper_encoder,
    "resnet50-b32": partial(classifier, "ResNetForImageClassification", 32),
    "bert-b32": partial(bert, 32),
    "vit-b32": partial(classifier, "ViTForImageClassification", 32),
    "resnet50-tensor": resnet_logits,
    # Next to no arithmetic, so that what remains is the cost of a call.
    "call-tensor": lambda: (nn.ReLU(), torch.randn(1, 64)),
    "call-model-output": lambda: (ReluInModelOutput(), torch.randn(1, 64)),
}
DEFAULT = [name for name in WORKLOADS if name not in ("vit-b32", "resnet50-tensor")]
WORKLOADS |= VARIETY
