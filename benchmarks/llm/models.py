"""The model that each device is timed on, and the logits that a contender must give for it."""

from typing import Any

import torch
from torch import nn

from ..architectures import perturbed

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN2_5 = {  # 1.5B
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}
CHECKED_STEPS = 4
CHUNK = 2048  # In float32, PyTorch may build the whole score matrix of a prompt.


def qwen(device: str, dtype: torch.dtype) -> Any:
    """Random weights, the same each time, made where they are used because that is quickest."""
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.Qwen2Config(**QWEN2_5)
        return perturbed(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)).eval()


def model_for(device: str, dtype: torch.dtype) -> Any:
    import transformers

    if device == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a kernel for each new shape.
        return qwen(device, dtype)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def cache_bytes(model: Any) -> int:
    """Of the keys and values of one token."""
    config = model.config
    width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    return 2 * config.num_hidden_layers * width * model.dtype.itemsize


def text(length: int) -> torch.Tensor:
    return torch.randint(100, 30_000, (1, length), generator=torch.Generator().manual_seed(0))


def last_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """After the prompt, and after each checked step."""
    cache, kept = None, []
    for chunk in ids.to(model.device).split(CHUNK, dim=1):
        output = model(chunk, past_key_values=cache, logits_to_keep=CHECKED_STEPS + 1)
        cache = output.past_key_values
        kept.append(output.logits[0].cpu().double())
    return torch.cat(kept)[-CHECKED_STEPS - 1 :]


class Reference:
    """Eager's logits at some positions, and those of the same weights in a wider type."""

    def __init__(
        self, device: str, dtype: torch.dtype, positions: list[int], quantize: str | None = None
    ) -> None:
        model, self.dtype = model_for(device, dtype), dtype
        if quantize:
            from fuseline.compiler.ops.weight_formats import FORMATS

            bits = int(quantize.removeprefix("int"))
            for weight in [x.weight for x in model.modules() if isinstance(x, nn.Linear)]:
                weight.copy_(FORMATS[f"int{bits}"].round_trip(weight))
        self.texts = {position: text(position + CHECKED_STEPS) for position in positions}
        self.eager = {position: last_logits(model, ids) for position, ids in self.texts.items()}
        model.to(torch.float64 if dtype is torch.float32 else torch.float32)
        self.exact = {position: last_logits(model, ids) for position, ids in self.texts.items()}

    def check(self, position: int, logits: torch.Tensor) -> float:
        """The relative RMS error of a contender's `last_logits`, which must be within eager's."""
        exact = self.exact[position]
        error, eager_error = (
            ((x.cpu() - exact).norm() / exact.norm()).item() for x in (logits, self.eager[position])
        )
        allowed = max(2 * eager_error + torch.finfo(self.dtype).eps, 1e-5)
        if not error <= allowed:
            raise ValueError(
                f"wrong logits at {position}: RMS error {error:.3g}, over {allowed:.3g}"
            )
        return error
