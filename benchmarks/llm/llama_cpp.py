"""Times quantised generation on the CPU beside llama.cpp, on random weights of one shape.

It needs the `gguf` package, and `llama-bench` and `llama-quantize` from a llama.cpp that was built
for this processor. The contenders take turns, and each figure is the best of its rounds. llama.cpp
gets the better of its times with and without flash attention. Our logits are checked first.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import fuseline

from ..table import line, machine, markdown
from .contenders import ENDLESS, TIMED_TOKENS, seconds
from .models import CHECKED_STEPS, SHAPES, Reference, shaped, text
from .rows import ON_CPU

SHAPE = "Qwen3-0.6B"
PEER_TYPES = {"int4": "Q4_0", "int8": "Q8_0"}
PROMPT, TOKENS = 256, TIMED_TOKENS["cpu"]
START = ON_CPU - TOKENS // 2
REPEATS = 2  # in a round

Times = dict[str, float]  # in seconds, of "token" and "prompt"


def tensor_shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    """By their names in a GGUF file. The head is tied."""
    _, layers, hidden, heads, groups, size, inner, vocabulary, _ = SHAPES[SHAPE]
    block = {"attn_q": (heads * size, hidden), "attn_output": (hidden, heads * size)}
    block |= dict.fromkeys(("attn_k", "attn_v"), (groups * size, hidden))
    block |= dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)) | {"ffn_down": (hidden, inner)}
    block |= dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,))
    block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,))
    yield from {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}.items()
    yield from ((f"blk.{n}.{name}", x) for n in range(layers) for name, x in block.items())


def write_gguf(path: Path) -> None:
    import gguf

    family, layers, hidden, heads, groups, size, inner, vocabulary, _ = SHAPES[SHAPE]
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(layers)
    writer.add_context_length(32_768)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(groups)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    for name, shape in tensor_shapes():
        values = (torch.randn(shape) * 0.02).half().numpy() if shape[1:] else np.ones(shape, "f4")
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    def __init__(self, binaries: Path, source: Path, kind: str, threads: int) -> None:
        model = source.with_stem(kind)
        self.command = [binaries / "llama-bench", "-m", model, "-t", threads, "-r", REPEATS]
        self.output([binaries / "llama-quantize", source, model, kind])
        self.weight_bytes = model.stat().st_size

    @staticmethod
    def output(command: list[Any]) -> str:
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def best(self, *options: Any) -> float:
        runs = json.loads(self.output([*self.command, "-fa", "off,on", "-o", "json", *options]))
        return float(min(x for run in runs for x in run["samples_ns"])) / 1e9

    def times(self) -> Times:
        token = self.best("-p", 0, "-n", TOKENS, "-d", START) / TOKENS
        return {"token": token, "prompt": self.best("-p", PROMPT, "-n", 0)}


class Ours:
    def __init__(self, quantize: str, dtype: torch.dtype) -> None:
        model = shaped(SHAPE, "cpu", dtype)
        rounding = {"quantize": quantize, "calibrate": False}  # as in the reference
        self.lm = fuseline.llm.compile(model, max_length=512, device="cpu", **rounding)
        self.weight_bytes = self.lm.report.weight_bytes
        reference = Reference(model, [START], quantize)
        ids = reference.texts[START]
        ends = range(START, START + CHECKED_STEPS + 1)
        logits = torch.cat([torch.as_tensor(self.lm._logits(ids[:, :end])) for end in ends])
        print(f"{quantize}: error {reference.check(START, logits):.2g}", flush=True)

    def token(self) -> float:
        self.lm.reset()
        reply = self.lm.stream(text(START), 1 + TOKENS, **ENDLESS)
        next(reply)
        return seconds(lambda: list(reply), "cpu") / TOKENS

    def prompt(self) -> float:
        self.lm.reset()
        ids = text(PROMPT)
        return seconds(lambda: self.lm.generate(ids, 1, **ENDLESS), "cpu")

    def times(self) -> Times:
        return {x.__name__: min(x() for _ in range(REPEATS)) for x in (self.token, self.prompt)}


def compare(pairs: dict[str, tuple[Ours, Peer]], rounds: int) -> str:
    contenders = [x for pair in pairs.values() for x in pair]
    measured = [{x: x.times() for x in contenders} for _ in range(rounds)]
    rows = [["", "Fuseline ms", "llama.cpp ms", "speed over it", "by round", "weights MB"]]
    for what in ("token", "prompt"):
        for name, (ours, peer) in pairs.items():
            a, b = (min(each[x][what] for each in measured) * 1e3 for x in (ours, peer))
            ratios = " ".join(f"{each[peer][what] / each[ours][what]:.2f}" for each in measured)
            sizes = f"{ours.weight_bytes / 1e6:.0f}; {peer.weight_bytes / 1e6:.0f}"
            title = f"{what}, {name} and {PEER_TYPES[name]}"
            rows.append([title, f"{a:.1f}", f"{b:.1f}", f"{b / a:.2f}", ratios, sizes])
    return markdown(rows)


@torch.no_grad()
def main() -> None:
    prog = "python -m benchmarks.llm.llama_cpp"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["FUSELINE_THREADS"] = str(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(source := Path(scratch, "F16.gguf"))
        pairs = {}
        for name, kind in PEER_TYPES.items():
            peer = Peer(options.binaries, source, kind, options.threads)
            pairs[name] = Ours(name, getattr(torch, options.dtype)), peer
        print(f"\n{line(machine('cpu'))}\n\n{compare(pairs, options.rounds)}")


if __name__ == "__main__":
    main()
