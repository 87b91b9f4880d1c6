"""A compiled language model beside the transformers model that it came from."""

import functools

import pytest
import torch

import fuseline
from fuseline.compiler.backends.cuda.target import CudaTarget
from fuseline.compiler.backends.target import Target
from tests.harness import Oracle, assert_contract, home
from tests.llm.models import CUDA_ONLY


def on(setups, devices=("cpu", "cuda"), metal=()):
    """Runs a test with the `served` fixture for each of `setups`, on each device that has it.

    Emulation is slow, so Metal runs only the setups in `metal`.
    Tests of one compiled model form a group, which `--dist loadgroup` keeps in one process.
    """

    def parameter(setup, device):
        name = f"{setup}-{device}"
        marks = [] if device == "cpu" else [getattr(pytest.mark, device)]
        return pytest.param(setup, device, id=name, marks=[*marks, pytest.mark.xdist_group(name)])

    pairs = [(x, y) for x in setups for y in devices if y == "cuda" or x not in CUDA_ONLY]
    pairs += [(setup, "metal") for setup in metal]
    return pytest.mark.parametrize(("setup", "device"), [parameter(*pair) for pair in pairs])


def teacher_forced(lm, ids, start):
    """Logits after a prefill of `start` tokens, and after each later one: [batch, step, token]."""
    ends = range(start, ids.shape[1] + 1)
    return torch.stack([torch.as_tensor(lm._logits(ids[:, :end])).cpu() for end in ends], dim=1)


def in_short_chunks(model, device, **options):
    """So that short prompts have several. The chunk also settles the order of a prefill's sums."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaTarget, "prefill_chunk", Target.prefill_chunk)
        return fuseline.llm.compile(model, device=device, **options)


class Served:
    def __init__(self, setup, device):
        model = setup.model().to(home(device))
        self.setup, self.device = setup, device
        self.oracle = Oracle(model, device, quantize=setup.quantize)
        options = setup.options() | ({"dtype": setup.dtype} if setup.narrowed else {})
        model = model.float() if setup.narrowed else model
        self.lm = in_short_chunks(model, device, **options)

    @torch.no_grad()
    def check(self, logits, texts):
        """Holds logits [batch, step, token] to transformers' at the last positions of each text."""
        for actual, text in zip(torch.as_tensor(logits).cpu(), texts, strict=True):
            eager, exact = (
                model(text[None].to(model.device), logits_to_keep=len(actual)).logits[0].cpu()
                for model in (self.oracle.eager, self.oracle.exact)
            )
            assert_contract(actual, eager.float(), exact, self.setup.dtype)

    def check_steps(self, ids, start):
        self.check(teacher_forced(self.lm, ids, start), ids)

    @torch.no_grad()
    def greedy(self, ids, count):
        """`ids` and the next `count` tokens that the model likes best, end tokens or not."""
        for _ in range(count):
            best = self.oracle.exact(ids, logits_to_keep=1).logits.argmax(-1)
            ids = torch.cat([ids, best], dim=1)
        return ids


compile_once = functools.cache(Served)
