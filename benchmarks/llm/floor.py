"""The least that a token can take: the time for one kernel to read as many bytes as the weights."""

import statistics

import torch
import triton
import triton.language as tl

from ..contenders import Figures
from .contenders import ROUNDS, seconds
from .models import USUAL, shaped, weight_bytes

BLOCKS = 2048, 8192, 16_384  # words for a block of threads to read; the fastest counts
LAUNCHES = 20


@triton.jit
def add_up(words, totals, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(totals + block, tl.sum(tl.load(words + block * BLOCK + tl.arange(0, BLOCK))))


class Floor:
    def __init__(self) -> None:
        words = weight_bytes(shaped(USUAL, "meta", torch.bfloat16)) // 4
        count = words // max(BLOCKS) * max(BLOCKS)
        self.words = torch.randint(1 << 16, (count,), dtype=torch.int32, device="cuda")
        self.totals = torch.empty(count // min(BLOCKS), dtype=torch.int32, device="cuda")
        for block in BLOCKS:
            self.launch(block, 1)
            expected = self.words.view(-1, block).sum(1, dtype=torch.int32)
            if not torch.equal(self.totals[: len(expected)], expected):
                raise ValueError("wrong sums: the kernel did not read every word")

    def launch(self, block: int, times: int) -> None:
        for _ in range(times):
            add_up[(len(self.words) // block,)](self.words, self.totals, block, num_warps=8)

    def describe(self) -> Figures:
        return {"bytes": self.words.nbytes}

    def median(self, block: int) -> float:
        samples = (seconds(lambda: self.launch(block, LAUNCHES), "cuda") for _ in range(ROUNDS))
        return statistics.median(samples) / LAUNCHES

    def read(self) -> Figures:
        best = min(map(self.median, BLOCKS))
        return {"ms": best * 1e3, "GB/s": self.words.nbytes / best / 1e9}
