"""What quantised weights cost a model in float32: perplexity, and KL divergence.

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

from .llm.models import SMOLLM2
from .table import line, machine, markdown

TOPICS = "objects", "execmodel", "exceptions"
LENGTH = 2048
WEIGHTS: dict[str, dict[str, Any]] = {
    "unquantised": {},
    "int8": {"quantize": "int8"},
    "fp8": {"quantize": "fp8"},
    "fp8, rounded plainly": {"quantize": "fp8", "calibrate": False},
    "int4": {"quantize": "int4"},
    "int4, rounded plainly": {"quantize": "int4", "calibrate": False},
}


def tokens(name: str) -> torch.Tensor:
    # Lines are wrapped for a terminal, and where they break is no part of the language.
    paragraphs = "\n\n".join(topics[x] for x in TOPICS).split("\n\n")
    prose = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(prose, return_tensors="pt").input_ids[:, :LENGTH]


def figures(logits: torch.Tensor, original: torch.Tensor, ids: torch.Tensor) -> dict[str, float]:
    own, exact = logits.log_softmax(-1), original.log_softmax(-1)
    return {
        "perplexity": F.nll_loss(own, ids[0, 1:]).exp().item(),
        "KL": F.kl_div(own, exact, reduction="batchmean", log_target=True).item(),
    }


def decoded(lm: Any, ids: torch.Tensor) -> torch.Tensor:
    each = (lm._logits(ids[:, :end]) for end in range(1, ids.shape[1]))
    return torch.cat([torch.as_tensor(x).cpu() for x in each])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=[*WEIGHTS])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--json", type=Path, help="write every figure to this file")
    options = parser.parse_args()

    ids = tokens(options.model)
    digest = hashlib.sha256(ids.numpy().tobytes()).hexdigest()[:12]
    facts = machine(options.device) | {"tokens": ids.shape[1], "digest": digest}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    original = model(ids).logits[0, :-1]
    results = {"transformers": figures(original, original, ids)}
    for name in options.weights:
        lm = fuseline.llm.compile(model, LENGTH, device=options.device, **WEIGHTS[name])
        results[name] = figures(decoded(lm, ids), original, ids)
        print(f"{name}: {results[name]}\n{lm.report}", flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": facts, "weights": results}, indent=2))

    base = results["transformers"]["perplexity"]
    rows = [
        [name, f"{x['perplexity']:.4f}", f"{x['perplexity'] / base - 1:+.2%}", f"{x['KL']:.4f}"]
        for name, x in results.items()
    ]
    print(f"\n{line(facts)}\n\n{markdown([['weights', 'perplexity', 'change', 'KL'], *rows])}")


if __name__ == "__main__":
    main()
