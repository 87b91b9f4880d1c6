"""Judges one entry. Importing the database freezes torch's flags, so it needs its own process."""

import itertools
import traceback
import warnings
from functools import cache

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fuseline
from fuseline.runtime.fallback.functions import find_function
from tests import harness

SAMPLES = 20
# Eager may name any one of equal elements, which 16 bits make common. These get distinct ones.
ANY_OF_EQUALS = ("kthvalue", "topk", "median", "nanmedian")
VERDICTS = ("native", "fallback", "does not export", "refused", "wrong", "crashes")


@cache
def database():
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    from torch.testing._internal.common_methods_invocations import op_db

    return {entry.full_name: entry for entry in op_db}


def names(device, dtype):
    kind = harness.home(device)
    return [name for name, entry in database().items() if entry.supports_dtype(dtype, kind)]


class Batch:
    """Samples as one function of their tensors, since each compile costs more than a sample."""

    def __init__(self, entry, samples):
        self.entry = entry
        self.leaves, self.spec = tree_flatten([(x.input, x.args, x.kwargs) for x in samples])
        self.tensors = tuple(x for x in self.leaves if isinstance(x, torch.Tensor))

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        calls = tree_unflatten(leaves, self.spec)
        return [self.entry(first, *args, **kwargs) for first, args, kwargs in calls]

    def results(self, function, device=None, dtype=None):
        """The leaves of what a call returns, and of what it leaves in its arguments."""
        return tree_leaves(harness.call(function, self.tensors, {}, device, dtype))


def difference(actual, eager, exact, *, values):
    if not isinstance(eager, torch.Tensor):
        same = type(actual) is type(eager) and (actual == eager or eager != eager)
        return None if same or not values else f"is {actual!r}, not {eager!r}"
    if not isinstance(exact, torch.Tensor) or exact.shape != eager.shape:
        exact = eager
    parts = [x.to_dense().resolve_conj() for x in (actual, eager, exact)]
    parts = [torch.view_as_real(x) if x.is_complex() else x for x in parts]
    actual, eager, exact = parts if values else map(torch.zeros_like, parts)
    if eager.dtype is torch.float64 and torch.equal(exact.cpu(), eager.cpu()):
        # Nothing is finer, so eager's own error is unknown. It is taken to be one ulp.
        exact = eager.nextafter(actual.to(eager.device))
    return harness.violation(actual.to(eager.device), eager, exact.cpu(), None)


def judge_batch(batch, device):
    try:
        program = fuseline.compile(batch, harness.convert(batch.tensors), device=device)
    except fuseline.FuselineError as error:
        return "does not export" if "could not export" in str(error) else "refused", str(error)
    eager, actual = batch.results(batch), batch.results(program)
    program.synchronize()
    try:
        exact = batch.results(batch, "cpu", torch.float64)
    except (RuntimeError, TypeError, ValueError):  # an argument fixes the type or the device
        exact = eager
    operators = program.report.fallback_ops
    tags = (tag for name in operators for tag in getattr(find_function(name), "tags", ()))
    random = "empty" in batch.entry.name or torch.Tag.nondeterministic_seeded in tags
    random |= any(x.get("draws") for x in program._loaded.variant["methods"])
    for n, three in enumerate(zip(actual, eager, exact, strict=True)):
        if problem := difference(*three, values=not random):
            return "wrong", f"result {n} {problem}"
    return "fallback" if operators else "native", ", ".join(operators)


def judge(name, device, dtype):
    """The worst verdict among an entry's first samples, and why."""
    entry = database()[name]
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    samples = list(itertools.islice(entry.sample_inputs(harness.home(device), dtype), SAMPLES))
    if entry.name in ANY_OF_EQUALS and dtype.itemsize == 2:
        for x in (sample.input for sample in samples if sample.input.is_contiguous()):
            x.view(-1).copy_((torch.randperm(x.numel()) + 0x3000).short().view(dtype))
    try:
        verdicts = [judge_batch(Batch(entry, samples), device)]
        if verdicts[0][0] in ("does not export", "refused"):  # the other samples must be right
            verdicts += [judge_batch(Batch(entry, [sample]), device) for sample in samples]
    except Exception:
        return "crashes", traceback.format_exc(limit=-4)
    return max(verdicts, key=lambda verdict: VERDICTS.index(verdict[0]))
