"""Makes the files of a format version, once, with the release that brings it.

    FUSELINE_CPU_ARCH=x86-64-v2 python -m tests.files.make_version tests/files/version3

Beside each program is what eager PyTorch gave: the inputs and outputs of a few calls in a row.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import Dim

import fuseline
from examples.policy import trained

TARGETS = ["cuda:sm_90", "metal", "cpu"]


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("total", torch.ones(2, 8))

    def forward(self, x):
        return self.total.add_(self.linear(x).tanh()) * 2


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 4)
        self.register_buffer("memory", torch.zeros(1, 4))

    def listen(self, x):
        self.memory = self.gru(x, self.memory)[1]
        return self.memory * 1

    def answer(self, n):
        def body(i, y):
            return i + 1, torch.cond(i % 2 == 0, torch.sin, lambda y: y * 2, (y,))

        return torch.while_loop(lambda i, _: i < n, body, (n * 0, self.memory))[1]


def methods(folder):
    model, x, n = Looping(), torch.randn(9, 4), torch.tensor(3)
    listen = fuseline.Example((x,), dynamic_shapes=({0: Dim("length", max=20)},))
    built = fuseline.build(model, methods={"listen": listen, "answer": (n,)}, targets=TARGETS)
    built.save(folder / "methods.fuse")
    np.savez(folder / "methods.npz", x=x, n=n, listen=model.listen(x), answer=model.answer(n))


def native_results(folder):
    def forward(x):
        return torch.fft.rfft(x[x[:, 0] > 0])

    x = torch.randn(7, 4)
    fuseline.build(forward, (x,), targets=TARGETS).save(folder / "results.fuse")
    np.savez(folder / "results.npz", x=x, result=forward(x))


def policy(folder):
    with torch.enable_grad():
        model = trained()
    fuseline.build(model, (torch.zeros(1, 2),), targets=["cpu"]).save(folder / "policy.fuse")


def save(folder, name, model, inputs, **options):
    fuseline.build(model, inputs[:1], targets=TARGETS, **options).save(folder / f"{name}.fuse")
    arrays = {}
    for n, x in enumerate(inputs):
        arrays |= {f"input{n}": x, f"output{n}": model(x)}
    np.savez(folder / f"{name}.npz", **arrays)


def programs(folder):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16))
    inputs = [torch.randn(rows, 8) for rows in (3, 1, 6)]
    save(folder, "dynamic", model, inputs, dynamic_shapes=({0: Dim("rows", max=6)},))
    save(folder, "stateful", Accumulator(), [torch.randn(2, 8) for _ in range(3)])
    # Every group has all sixteen codes' ends, so quantising loses nothing.
    model = nn.Linear(64, 16)
    model.weight.copy_(torch.randint(-7, 9, (16, 64)) / 8)
    model.weight[:, 0::32], model.weight[:, 1::32] = -7 / 8, 1
    save(folder, "quantised", model, [torch.randn(1, 64)], quantize="int4", calibrate=False)


def language_model(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 24, "initializer_range": 0.5}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=1, eos_token_id=None, **sizes)
    model, ids = LlamaForCausalLM(config).eval(), torch.randint(24, (2, 5))
    built = fuseline.llm.build(model, targets=TARGETS, max_length=32, max_batch=2, draft="lookup")
    built.save(folder / "batch.fuse")
    replies = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8)
    np.savez(folder / "batch.npz", prompts=ids, replies=replies)


def recurrent(folder):
    from transformers import Lfm2Config, Lfm2ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 24, "initializer_range": 0.5}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    config = Lfm2Config(eos_token_id=None, block_multiple_of=16, **sizes, **heads, **layers)
    model, ids = Lfm2ForCausalLM(config).eval(), torch.randint(1, 24, (1, 75))
    fuseline.llm.build(model, targets=["cpu"], max_length=96).save(folder / "recurrent.fuse")
    turns = {f"turn{n}": model.generate(ids[:, :n], max_new_tokens=8) for n in (70, 75)}
    np.savez(folder / "recurrent.npz", **turns)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        programs(Path(sys.argv[1]))
        methods(Path(sys.argv[1]))
        language_model(Path(sys.argv[1]))
        native_results(Path(sys.argv[1]))
        policy(Path(sys.argv[1]))
        recurrent(Path(sys.argv[1]))
