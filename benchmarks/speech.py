"""Whisper, from the features of 30 s of sound to 100 tokens, beside transformers.

The CPU has pretrained whisper-tiny in float32, and CUDA the shape of large-v3-turbo in float16.
"""

from functools import partial
from typing import Any

import torch
import transformers

import fuseline

from .architectures import perturbed
from .timing import measure

TINY = "openai/whisper-tiny"
TURBO = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51_866}
TURBO |= {"encoder_layers": 32, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
TURBO |= {"decoder_layers": 4, "decoder_attention_heads": 20, "decoder_ffn_dim": 5120}
TOKENS = 100


def model_for(device: str) -> Any:
    kind: Any = transformers.AutoModelForSpeechSeq2Seq
    if device == "cpu":
        return kind.from_pretrained(TINY, dtype=torch.float32)
    with torch.device(device):
        config = transformers.AutoConfig.for_model("whisper", **TURBO)
        return perturbed(kind.from_config(config, dtype=torch.float16)).eval()


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = model_for(device)
    features = torch.randn(1, model.config.num_mel_bins, 3000) / 2
    start = torch.tensor([[model.config.decoder_start_token_id]], device=device)
    given = {"decoder_input_ids": start, "max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    lm = fuseline.llm.compile(model, device=device)

    def ours() -> Any:
        lm.reset()  # or it would know the sound, and skip the encoder
        return lm.generate(features, **given)

    own = features.to(device, model.dtype)
    theirs = partial(transformers.GenerationMixin.generate, model, own, **given)
    text = theirs()
    logits = lm.logits(features, decoder_input_ids=text)
    expected = model(own, decoder_input_ids=text).logits.float().cpu()
    if (logits - expected).norm() > 16 * max(torch.finfo(model.dtype).eps, 1e-5) * expected.norm():
        raise ValueError("Fuseline has a wrong output")
    for name, times in measure({"Fuseline": ours, "transformers": theirs}, device).items():
        print(f"{name}: {times['median_ms']:.1f} ms")


if __name__ == "__main__":
    main()
