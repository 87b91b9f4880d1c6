"""The model that each device is timed on, and the logits that a contender must give for it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..architectures import perturbed
from ..fp8 import rounding_rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"
SIZES += "head_dim", "intermediate_size", "vocab_size", "tie_word_embeddings"
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 28, 1024, 16, 8, 128, 3072, 151_936, True),
    "Llama-3.2-1B": ("llama", 16, 2048, 32, 8, 64, 8192, 128_256, True),
    "Qwen2.5-1.5B": ("qwen2", 28, 1536, 12, 2, 128, 8960, 151_936, True),
    "Qwen3-8B": ("qwen3", 36, 4096, 32, 8, 128, 12_288, 151_936, False),
    "Qwen3.5-2B": ("qwen3_5_text", 24, 2048, 8, 2, 256, 6144, 248_320, True),
    "gpt-oss-20b": ("gpt_oss", 24, 2880, 64, 8, 64, 2880, 201_088, False),
    "Qwen3-30B-A3B": ("qwen3_moe", 48, 2048, 32, 4, 128, 6144, 151_936, False),
}
# Where a shape differs from its family's default config in more than those.
OTHER_SIZES: dict[str, dict[str, int]] = {
    "Qwen3.5-2B": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "gpt-oss-20b": {"num_local_experts": 32, "num_experts_per_tok": 4},
    "Qwen3-30B-A3B": {"moe_intermediate_size": 768, "norm_topk_prob": True},
}
USUAL, LARGEST = "Qwen2.5-1.5B", "Qwen3-8B"  # among dense models
ON_HOST = "Qwen3-30B-A3B"  # for which the card has no room beside its program
IN_MXFP4 = "gpt-oss-20b"  # whose experts are published so
# To about the size of all that the layers add. Otherwise a near tie in one router changes every
# later choice, or a rounding to FP8 grows from layer to layer, until eager's own logits are noise
# and no mistake would show.
EMBEDDING_GAINS = {IN_MXFP4: 750, ON_HOST: 100, LARGEST: 400}
CHECKED_STEPS = 4
MOST_NOISE = 0.15  # in eager's logits, for a check against them to mean anything
CHUNK = 2048  # In float32, PyTorch may build the whole score matrix of a prompt.


def shaped(shape: str, device: str, dtype: torch.dtype) -> Any:
    """Random weights, the same each time, made where they are used because that is quickest."""
    import transformers

    family, *sizes = SHAPES[shape]
    given = dict(zip(SIZES, sizes, strict=True)) | OTHER_SIZES.get(shape, {})
    config = transformers.AutoConfig.for_model(family, **given)
    config.max_position_embeddings = max(config.max_position_embeddings, 32_768)
    options = {"dtype": dtype, "experts_implementation": "eager"}  # which also runs in float32
    torch.manual_seed(0)
    with torch.device(device):
        model = perturbed(transformers.AutoModelForCausalLM.from_config(config, **options)).eval()
    model.get_input_embeddings().weight.detach().mul_(EMBEDDING_GAINS.get(shape, 1))
    if shape == IN_MXFP4 and device != "meta":
        from fuseline.compiler.ops.quantizer import round_trip
        from fuseline.compiler.ops.weight_formats import MXFP4

        experts = (x for name, x in model.named_parameters() if "experts" in name and x.ndim == 3)
        for matrix in (x.mT for each in experts for x in each.detach()):
            matrix.copy_(round_trip(matrix, MXFP4))
    return model


def model_for(device: str, dtype: torch.dtype, shape: str = USUAL) -> Any:
    import transformers

    if device == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a kernel for each new shape.
        return shaped(shape, device, dtype)
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)


def weight_bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def cache_bytes(model: Any) -> int:
    """Of the keys and values of one token."""
    config = model.config
    width = config.head_dim * config.num_key_value_heads
    return 2 * config.num_hidden_layers * width * model.dtype.itemsize


def text(length: int, rows: int = 1, tokens: range = range(100, 30_000)) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(tokens.start, tokens.stop, (rows, length), generator=generator)


@contextmanager
def widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """A module at a time, while it runs, so that a large model still fits beside the others."""

    def cast(to: torch.dtype, module: nn.Module, *_: Any) -> None:
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(to)

    wide = torch.float64 if dtype is torch.float32 else torch.float32
    # A recurrent layer reads the weights of its convolution without calling it.
    owners = [x for x in model.modules() if not isinstance(x, nn.Conv1d)]
    with ExitStack() as stack:
        for module in owners:
            for part in (module, *(x for x in module.children() if isinstance(x, nn.Conv1d))):
                before, after = (partial(cast, x, part) for x in (wide, dtype))
                stack.enter_context(module.register_forward_pre_hook(before))
                stack.enter_context(module.register_forward_hook(after))
        yield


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

    def __init__(self, model: Any, positions: list[int], quantize: str | None = None) -> None:
        """With `quantize`, it spoils the model."""
        from fuseline.compiler.backends.cpu.rounding import rounding_inputs
        from fuseline.compiler.ops.quantizer import round_trip
        from fuseline.compiler.ops.weight_formats import FORMATS

        self.dtype = model.dtype
        if quantize:
            weights = (x.weight for x in model.modules() if isinstance(x, nn.Linear))
            for rows in (x for weight in weights for x in weight.split(CHUNK)):
                rows.copy_(round_trip(rows, FORMATS[quantize]))
        self.texts = {position: text(position + CHECKED_STEPS) for position in positions}
        with ExitStack() as rounding:
            if quantize and model.device.type == "cpu":
                rounding.enter_context(rounding_inputs(model, FORMATS[quantize]))
            elif quantize == "fp8":
                rounding.enter_context(rounding_rows(model))
            self.eager = {n: last_logits(model, ids) for n, ids in self.texts.items()}
        with widened(model, self.dtype):
            self.exact = {n: last_logits(model, ids) for n, ids in self.texts.items()}

    def check(self, position: int, logits: torch.Tensor) -> float:
        """The relative RMS error of a contender's `last_logits`, which must be within eager's."""
        exact = self.exact[position]
        error, eager_error = (
            ((x.cpu() - exact).norm() / exact.norm()).item() for x in (logits, self.eager[position])
        )
        if not eager_error <= MOST_NOISE:
            raise ValueError(f"eager's own logits at {position} are {eager_error:.3g} off")
        allowed = max(2 * eager_error + torch.finfo(self.dtype).eps, 1e-5)
        if not error <= allowed:
            raise ValueError(
                f"wrong logits at {position}: RMS error {error:.3g}, over {allowed:.3g}"
            )
        return error
