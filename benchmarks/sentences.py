"""Pretrained MiniLM on the CPU: `accelerate` beside ONNX Runtime and eager PyTorch."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer
from transformers.modeling_outputs import BaseModelOutput

import fuseline

from .timing import measure

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_NAME = "Xenova/all-MiniLM-L6-v2"  # the same weights, in a graph that the optimiser knows
INPUTS = "input_ids", "attention_mask", "token_type_ids"
SIZES = (1, 16), (1, 128), (8, 64), (32, 128)  # sentences, and the tokens of the longest
WORDS = "the old lighthouse keeper watched a storm roll in over the grey water of the bay"


def onnx_forms(config: Any) -> dict[str, bytes]:
    path = hf_hub_download(ONNX_NAME, "onnx/model.onnx")
    fused = optimize_model(path, "bert", config.num_attention_heads, config.hidden_size)
    counts = {name: n for name, n in fused.get_fused_operator_statistics().items() if n}
    print(f"ONNX Runtime {onnxruntime.__version__} fused {counts}\n")
    if not any("Attention" in name for name in counts):
        raise ValueError("ONNX Runtime's attention is not fused, so this is not its best form")
    return {"as exported": Path(path).read_bytes(), "fused": fused.model.SerializeToString()}


def with_onnx_runtime(plain: SentenceTransformer, form: bytes) -> SentenceTransformer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(form, options, providers=["CPUExecutionProvider"])

    def forward(**given: Any) -> BaseModelOutput:
        (hidden,) = session.run(None, {name: given[name].numpy() for name in INPUTS})
        return BaseModelOutput(torch.from_numpy(hidden))

    twin = copy.deepcopy(plain)
    twin[0].model.forward = forward
    return twin


def sentences(count: int, tokens: int) -> list[str]:
    """Each word is a token. The shortest has half as many as the longest."""
    words = WORDS.split() * tokens
    lengths = (tokens - 2 - n * tokens // (2 * count) for n in range(count))
    return [" ".join(words[n : n + length]) for n, length in enumerate(lengths)]


def row(label: str, calls: dict[str, Callable[[], Any]]) -> str:
    times = {name: x["median_ms"] for name, x in measure(calls, "cpu").items()}
    form = min(times.keys() - {"Fuseline", "eager"}, key=times.__getitem__)
    cells = f"{times['Fuseline']:.2f} | {times[form]:.2f}, {form} | {times['eager']:.2f}"
    return f"| {label} | {cells} |"


@torch.no_grad()
def main() -> None:
    plain = SentenceTransformer(NAME, device="cpu").eval()
    tokenize = partial(plain.tokenizer, padding=True, return_tensors="pt")
    forms = onnx_forms(plain[0].model.config)
    models = {"Fuseline": fuseline.accelerate(plain, fallback="error"), "eager": plain}
    models |= {name: with_onnx_runtime(plain, form) for name, form in forms.items()}
    reference = copy.deepcopy(plain).double()
    print(
        "| CPU, float32, ms: batch × length | Fuseline | ONNX Runtime | eager |\n|---|---|---|---|"
    )
    for size in SIZES:
        texts = sentences(*size)
        encodes = {x: partial(y.encode, texts, convert_to_tensor=True) for x, y in models.items()}
        expected = reference.encode(texts, convert_to_tensor=True).float()
        for name, encode in encodes.items():
            torch.testing.assert_close(encode(), expected, msg=f"{name} has a wrong output")
        tokens = {**tokenize(texts), "return_dict": True}
        calls = {name: partial(model[0].model, **tokens) for name, model in models.items()}
        shape = "{} × {}".format(*tokens["input_ids"].shape)
        print(row(f"the model, {shape}", calls), row(f"`encode`, {shape}", encodes), sep="\n")


if __name__ == "__main__":
    main()
