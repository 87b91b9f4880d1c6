"""The perplexity that int8 and int4 weights cost SmolLM2-135M-Instruct, in float32.

The text is the first 2,048 tokens of the topics "objects", "execmodel" and "exceptions" of the
Python language reference, as `pydoc_data` has them. Their wording moves a little between versions
of Python, so a digest of the tokens is printed. Each token goes through the decode method.
"""

import argparse
import hashlib
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import fuseline

from .llm.models import SMOLLM2, model_for
from .table import line, machine, markdown

TOPICS = "objects", "execmodel", "exceptions"
LENGTH = 2048


def tokens() -> torch.Tensor:
    # Lines are wrapped for a terminal, and where they break is no part of the language.
    paragraphs = "\n\n".join(topics[name] for name in TOPICS).split("\n\n")
    prose = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer(prose, return_tensors="pt").input_ids[:, :LENGTH]


def perplexity(lm: Any, ids: torch.Tensor) -> float:
    losses = [
        F.cross_entropy(torch.as_tensor(lm._logits(ids[:, :end])).cpu(), ids[:, end])
        for end in range(1, ids.shape[1])
    ]
    return torch.stack(losses).double().mean().exp().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    options = parser.parse_args()

    ids = tokens()
    digest = hashlib.sha256(ids.numpy().tobytes()).hexdigest()[:12]
    facts = machine(options.device) | {"tokens": ids.shape[1], "digest": digest}
    model = model_for("cpu", torch.float32)
    results = {"transformers": model(ids, labels=ids).loss.exp().item()}
    for quantize in (None, "int8", "int4"):
        lm = fuseline.llm.compile(
            model, max_length=LENGTH, device=options.device, quantize=quantize
        )
        name = quantize or "unquantised"
        results[name] = perplexity(lm, ids)
        print(f"{name}: {results[name]:.4f}", flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": facts, "perplexity": results}, indent=2))

    base = results["unquantised"]
    rows = [[name, f"{value:.4f}", f"{value / base - 1:+.2%}"] for name, value in results.items()]
    print(f"\n{line(facts)}\n\n{markdown([['weights', 'perplexity', 'change'], *rows])}")


if __name__ == "__main__":
    main()
