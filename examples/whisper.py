"""Saves Whisper, with its log-mel step, for examples/cpp/transcribe.cpp.

python examples/whisper.py whisper.fuse tokens.txt [--model openai/whisper-small]
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoProcessor
from transformers.convert_slow_tokenizer import bytes_to_unicode

import fuseline


class LogMel(nn.Module):
    """What Whisper's feature extractor makes of 30 s of samples, in PyTorch."""

    filters: Tensor
    window: Tensor

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop = extractor.hop_length
        self.register_buffer("filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32))
        self.register_buffer("window", torch.hann_window(extractor.n_fft))

    def forward(self, audio: Tensor) -> Tensor:
        size = len(self.window)
        spectrum = torch.stft(audio, size, self.hop, window=self.window, return_complex=True)
        mel = (self.filters @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
        return (torch.maximum(mel, mel.max() - 8) + 4) / 4


def token_lines(tokenizer: Any) -> str:
    """A line for each id, with its bytes in hex: a token may be a part of a character."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    texts = ("" if n in tokenizer.added_tokens_decoder else x for n, x in enumerate(pieces))
    return "".join(bytes(map(byte_of.__getitem__, x)).hex() + "\n" for x in texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()

    processor = AutoProcessor.from_pretrained(given.model)
    extractor = processor.feature_extractor
    lm = fuseline.llm.compile(
        given.model,
        device=given.device,
        max_beams=1,
        preprocess=LogMel(extractor),
        example=fuseline.Example(kwargs={"audio": torch.zeros(1, extractor.n_samples)}),
    )
    lm.save(given.program)
    given.tokens.write_text(token_lines(processor.tokenizer))


if __name__ == "__main__":
    main()
