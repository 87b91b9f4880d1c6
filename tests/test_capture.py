"""Models whose state or structure `torch.export` would lose by itself."""

import pickle
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fuseline
from fuseline.errors import FuselineError
from tests.cases.case import net, randn

ONE = torch.ones(1)
Pair = namedtuple("Pair", "first count")


def on_cpu(model, *args, **options):
    return fuseline.compile(model, args, device="cpu", **options)


def counter(start=0.0, update=torch.add):
    def forward(m, x):
        m.total = update(m.total, x)
        m.scratch = x * 2
        return m.total * 1

    return net(forward, total=torch.tensor([start]))


WRAPPERS = {
    "submodule": nn.Sequential,
    "function": lambda m: lambda x: m(+x),
    "method": lambda m: m.forward,
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("wrapper", [None, *WRAPPERS])
def test_a_reassigned_buffer_is_state_of_its_own_type(wrapper, dtype):
    model = counter(256.0)
    program = on_cpu(WRAPPERS[wrapper](model) if wrapper else model, ONE, dtype=dtype)
    assert [program(ONE).item() for _ in range(3)] == [257, 258, 259]
    assert type(model.total) is torch.Tensor and model.total.item() == 256
    assert not hasattr(model, "scratch")


def test_a_buffer_that_cannot_be_state_is_named():
    with pytest.raises(FuselineError, match=r"'total'.*from torch\.int64.* to torch\.float32"):
        on_cpu(counter(0), ONE)
    with pytest.raises(FuselineError, match=r"changes '0.total'"):
        on_cpu(nn.Sequential(counter(update=lambda *x: torch.cat(x))), ONE)


def test_assigning_to_data_is_refused():
    def forward(m, x):
        m.total.data = m.total + x
        return m.total * 1

    with pytest.raises(FuselineError, match=r"x\.data = y"):
        on_cpu(net(forward, total=torch.zeros(1)), ONE)


def test_an_example_that_is_the_models_own_weight():
    model = net(lambda m, h: h - 2 * m.start, start=nn.Parameter(torch.randn(3)))
    torch.testing.assert_close(on_cpu(model, model.start)(x := torch.randn(3)), model(x))


def test_a_program_exported_with_one_example_twice():
    exported = torch.export.export(net(lambda _, x, y: x - y), (ONE, ONE))
    with pytest.raises(FuselineError, match="two of the examples"):
        on_cpu(exported)


def test_a_field_that_was_none_must_stay_so():
    @dataclass
    class Batch:
        x: torch.Tensor
        mask: torch.Tensor = None

    torch.export.register_dataclass(Batch)
    program = on_cpu(lambda b: b.x * (2 if b.mask is None else b.mask), Batch(ONE))
    assert program(Batch(ONE)).item() == 2
    with pytest.raises(FuselineError, match=r"\.mask': expected None"):
        program(Batch(ONE, ONE))


def test_loaded_named_tuples_unpack():
    x = torch.tensor([1.0, 3.0])
    program = pickle.loads(pickle.dumps(on_cpu(lambda x: (Pair(-x, 7), x.max(0)), x)))
    (first, count), peak = pair, _ = pickle.loads(pickle.dumps(program(x)))
    assert (first.tolist(), count, pair.count) == ([-1, -3], 7, 7)
    assert (peak.values.item(), peak.indices.item()) == (3, 1)


def test_other_containers_and_numbers():
    args = defaultdict(list, x=ONE), deque([ONE + 1]), np.float64(0.5)
    assert on_cpu(lambda d, q, k: (d["x"] + q[0]) * k, *args)(*args).item() == 1.5
    with pytest.raises(FuselineError, match=r"key \(0, 1\)"):
        on_cpu(lambda d: d[0, 1] + 1, {(0, 1): ONE})


def pruned():
    return prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)


def recurrent_after_a_cast():
    return net(lambda m, x: m.lstm(x.float())[0], lstm=nn.LSTM(8, 8))


@pytest.mark.parametrize("make", [pruned, recurrent_after_a_cast])
def test_dtype_takes_it_under_inference_mode(make):
    model = make()
    with torch.inference_mode():
        (x,) = randn((3, 8))
        actual = on_cpu(model, x, dtype=torch.float16)(x)
        torch.testing.assert_close(actual, model(x), atol=3e-3, rtol=0)


def test_dtype_refuses_a_lazy_module():
    with pytest.raises(FuselineError, match="'weight' is not initialised"):
        on_cpu(nn.LazyLinear(4), ONE, dtype=torch.float16)


def test_an_input_reaches_a_kept_module_unrounded():
    model, step = nn.Sequential(net(lambda _, t: t.sin())), torch.tensor([999.0])
    program = on_cpu(model, step, dtype=torch.bfloat16, keep_float32=["0"])
    torch.testing.assert_close(program(step), step.sin())


LARGE = {
    "a cast": lambda m, x, n: x + n.float(),
    "a range": lambda m, x, n: x * torch.arange(100_000.0, 100_004),
    "an attribute": lambda m, x, n: x - m.table,
    "a product of attributes": lambda m, x, n: torch.maximum(x, m.small * 1000),
    "a scatter": lambda m, x, n: x.index_add(0, n - 100_000, n / 1),
    "a join": lambda m, x, n: torch.cat([x, torch.where(x > 1, n.float(), 2e5)]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", LARGE)
def test_dtype_leaves_what_half_would_keep_in_float32(form, dtype):
    model, args = net(LARGE[form]), (torch.arange(4.0), torch.arange(100_000, 100_004))
    model.table, model.small = torch.full((4,), 100_001.0), torch.full((4,), 101.0)
    torch.testing.assert_close(on_cpu(model, *args, dtype=dtype)(*args), model(*args))


@pytest.mark.parametrize(
    ("names", "dtype"),
    [("_keep_in_fp32_modules", torch.float16), ("_keep_in_fp32_modules_strict", torch.bfloat16)],
)
def test_dtype_honours_what_the_model_keeps_in_float32(names, dtype):
    inner = net(
        lambda m, x: m.wo(x) + m.shift, wo=nn.Linear(4, 4), shift=nn.Parameter(torch.randn(4) * 1e5)
    )
    inner.wo.weight.data *= 1e6
    setattr(inner, names, ["wo", "sh*t"])
    model, x = nn.Sequential(inner), torch.arange(4.0)
    torch.testing.assert_close(on_cpu(model, x, dtype=dtype)(x), model(x))
