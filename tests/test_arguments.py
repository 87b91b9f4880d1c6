"""What export loses of a model's arguments: changes to containers, the order of keys, strides."""

import pickle
from collections import OrderedDict, deque
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_map

import fuseline
from fuseline.compiler.frontend.python_state.finder import StateFinder
from fuseline.errors import FuselineError
from tests.cases.case import net
from tests.harness import convert, home

X = torch.arange(4.0)


def on_cpu(model, *args, **options):
    return fuseline.compile(model, args, device="cpu", **options)


def streaming(x, cache, *, log):
    layers = cache["layers"]
    layers[0], layers[1] = layers[1], layers[0] + x
    cache["mean"] = (cache.pop("seed", 0) + x).mean()
    cache["seed"] = x * 2
    log[0] = x.shape[0] * log[0]
    return layers[1] * 2


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_lists_and_dicts_are_written_back(dtype):
    def fresh():
        return {"layers": [X + 1, X + 2], "seed": X * 0, "mean": torch.zeros(())}, [X * 1]

    (ours, our_log), (theirs, their_log) = fresh(), fresh()
    options = {"device": "cpu", "dtype": dtype}
    program = fuseline.compile(streaming, (X, ours), {"log": our_log}, **options)
    torch.testing.assert_close((ours, our_log), fresh())
    for each in (program, pickle.loads(pickle.dumps(program)), program):
        layers, second = ours["layers"], ours["layers"][1]
        results = each(X, cache=ours, log=our_log), streaming(X, theirs, log=their_log)
        torch.testing.assert_close((results[0], ours, our_log), (results[1], theirs, their_log))
        assert list(ours) == list(theirs)
        assert ours["layers"] is layers and layers[0] is second


def test_a_dict_that_is_filled_and_returned_has_no_more_outputs():
    def pooled(features):
        features.update(pooled=features["tokens"].mean(0))
        return features

    program, features = on_cpu(pooled, {"tokens": X, "mask": X}), {"tokens": X + 1, "mask": X}
    result = program(features)
    assert type(result) is dict and result["pooled"] is features["pooled"] == 2.5


def test_a_container_that_cannot_be_written_back():
    @dataclass
    class Box:
        h: torch.Tensor

    def step(box):
        box.h = box.h + 1
        return box.h * 2

    torch.export.register_dataclass(Box)
    with pytest.raises(FuselineError, match="fields of a Box"):
        on_cpu(step, Box(X))
    program = on_cpu(lambda a, b: a.append(X + b[0]), [X], [X])
    for args in (((X,), [X]), [[X]] * 2):
        with pytest.raises(FuselineError, match="argument 'a': the model changes it"):
            program(*args)


def test_a_deque_keeps_its_maxlen():
    def step(x, past):
        past.append(x * 2)
        return past[0] + x

    ours, theirs = (deque([X + 1, X + 2], maxlen=2) for _ in range(2))
    program = on_cpu(step, X, ours)
    for k in (1, 2, 3):
        torch.testing.assert_close((program(X * k, ours), ours), (step(X * k, theirs), theirs))
    for other in (deque(ours, maxlen=3), list(ours)):
        with pytest.raises(FuselineError, match="argument 'past': expected a maxlen of 2"):
            program(X, other)


def delayed(m, x):
    y, m.older, m.last = x - m.older, m.last, x[:]
    return y


@pytest.mark.parametrize("kind", [torch.clone, np.array])
@pytest.mark.filterwarnings("ignore:__array__")
def test_an_input_that_the_model_keeps_must_not_change(kind):
    model = net(delayed, last=X * 0, older=X * 0)
    program, inputs = on_cpu(model, X), [kind(X * k) for k in range(4)]
    for k, x in enumerate(inputs):
        torch.testing.assert_close(torch.as_tensor(program(x)), model(X * k))
        inputs[k - 2][0] += k >= 2  # which the model has let go of
    inputs[2][0] += 1
    with pytest.raises(FuselineError, match=r"input 'x' of an earlier call.*'last'"):
        program(inputs[0])
    program.reset()
    torch.testing.assert_close(program(X), X)


def test_an_input_may_change_if_the_model_keeps_a_clone():
    def step(m, x):
        y, m.last = x - m.last, x.clone()
        return y

    model, x = net(step, last=X * 0), X * 1
    program = on_cpu(model, X)
    for _ in range(2):
        torch.testing.assert_close(program(x.mul_(2)), model(x))


THREE = {"a": X, "b": X * X, "c": -X}
OTHER_ORDER = {key: THREE[key] for key in "acb"}


@pytest.mark.parametrize("kind", [dict, OrderedDict])
@pytest.mark.parametrize(
    "model",
    [
        lambda d: torch.stack([d[key] for key in d]),
        lambda d: [*d.values()][1] * 2,
        lambda d: (lambda **given: torch.cat([*given.values()]))(**d),
    ],
)
def test_another_order_of_keys_is_refused_where_it_matters(model, kind):
    program = on_cpu(model, kind(THREE))
    torch.testing.assert_close(program(THREE), model(THREE))
    with pytest.raises(FuselineError, match=r"argument 'd'.*order \['a', 'b', 'c'\]"):
        program(OTHER_ORDER)


@pytest.mark.parametrize(
    ("model", "example", "order"),
    [
        (lambda d: d["a"] * (2 if [*d][-1] == "b" else 3), THREE, "acb"),
        (lambda d: d["a"] * (2 if [*d][2:] == ["b", "a"] else 3), THREE | {"d": X}, "cdba"),
        (lambda d: X * [*d.values()][0], {"a": 1, "b": 1, "c": 2}, "cab"),  # noqa: RUF015
        (lambda d: torch.cat([*d.values()]) if type(d) is dict else X, THREE, "acb"),
        (lambda d: {key: d[key] + 1 for key in reversed(d)}, THREE, "acb"),
        (lambda d: X * ([*d][3] == "g"), dict.fromkeys("abcdefgh", 1), "abcgdefh"),
    ],
)
def test_no_order_that_matters_is_missed(model, example, order):
    program = on_cpu(model, example)
    torch.testing.assert_close(program(example), model(example))
    with pytest.raises(FuselineError, match="expected the keys in the order"):
        program({key: example[key] for key in order})


@pytest.mark.parametrize(
    "model",
    [
        lambda d: d,
        lambda d: {"first": d["a"] * 2, **d},
        lambda d: tree_map(torch.neg, d),
        lambda d: tree_map(torch.add, d, dict(d)),
        lambda d: {"y": d["a"] * (2 if type(d) is dict else 3)},
    ],
)
def test_a_dict_is_a_plain_one_and_a_result_follows_its_order(model):
    program = on_cpu(model, THREE)
    for each, given in ((program, THREE), (pickle.loads(pickle.dumps(program)), OTHER_ORDER)):
        torch.testing.assert_close(each(given), model(given))
        assert list(each(given)) == list(model(given))


def test_a_dict_that_is_only_indexed_needs_no_dry_run(monkeypatch):
    def model(batch):
        return batch["a"] - batch.get("c")

    monkeypatch.delattr(StateFinder, "fingerprint")
    torch.testing.assert_close(on_cpu(model, THREE)(OTHER_ORDER), model(OTHER_ORDER))


def test_the_order_of_loose_keywords():
    def model(scale, **parts):
        return torch.cat([*parts.values()]) * scale[0]

    program = fuseline.compile(model, (), {"scale": X + 1, **THREE}, device="cpu")
    torch.testing.assert_close(program(**THREE, scale=X + 2), model(X + 2, **THREE))
    with pytest.raises(FuselineError, match=r"keyword arguments.*order"):
        program(scale=X, **OTHER_ORDER)


@pytest.mark.parametrize(
    "model",
    [
        lambda d: d["a"] - d["c"],
        lambda d: sum(d.values()),
        lambda d: torch.cat([d[key] for key in sorted(d)]),
        lambda d: {key: x + 1 for key, x in d.items()},
        lambda d: (lambda a, b, c: a - b * c)(**d),
    ],
)
def test_any_order_of_keys_where_it_does_not(model):
    torch.testing.assert_close(on_cpu(model, THREE)(OTHER_ORDER), model(OTHER_ORDER))


def through_an_intermediate(x):
    y = x * 2
    y.reshape(-1)[1] = 7
    return y


def read_after_a_write(x):
    flat = x.flatten()
    x.mul_(2)
    return flat + 1


def made_contiguous(x):
    if not x.is_contiguous():
        x = x.contiguous()
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x


TURN_ON_STRIDES = [
    lambda x: x.contiguous().add_(1) * 1,
    lambda x: x.to(memory_format=torch.contiguous_format).t().contiguous().add_(1) * 1,
    lambda x: x.as_strided((2, 2), (1, 2)) + 1,
    through_an_intermediate,
    read_after_a_write,
    lambda x: x + 1 if x.is_contiguous() else x - 1,
    lambda x: x + (x * 2).t().stride(0),
    lambda x: x + 1 if x.contiguous() is x else x - 1,
    lambda x: made_contiguous(x).add_(1) * 1,
]


@pytest.mark.parametrize("model", TURN_ON_STRIDES)
@pytest.mark.parametrize("transposed", [False, True])
def test_other_strides_are_refused_where_they_matter(model, transposed):
    def square(*, transposed):
        x = torch.arange(9.0).view(3, 3)
        return x.t().contiguous().t() if transposed else x

    ours, theirs, other = (square(transposed=x) for x in (transposed, transposed, not transposed))
    program = on_cpu(model, square(transposed=transposed))
    torch.testing.assert_close((program(ours), ours), (model(theirs), theirs))
    with pytest.raises(FuselineError, match="input 'x': expected a stride of"):
        program(other)
    torch.testing.assert_close(other, square(transposed=False))


def test_dynamic_strides(device):
    model, x = TURN_ON_STRIDES[0], convert(torch.zeros(3, 4), device)
    shapes = ({1: Dim("n", max=8)},)
    program = fuseline.compile(model, (x,), device=device, dynamic_shapes=shapes)
    x = torch.zeros(3, 6, device=home(device))
    assert program(x).sum() == x.sum() == 18
    with pytest.raises(FuselineError, match="stride of 5 on axis 0, got 6"):
        program(x[:, :5])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.mul_(2).reshape(-1) + 1,
        lambda x: (x * 2).contiguous().view(-1).add_(1),
        lambda x: x.contiguous().clone().relu_(),
        lambda x: made_contiguous(x).view(-1) + 1,
        lambda x: (x if x.is_contiguous() else x.contiguous()).view(-1) + 1,
        lambda x: x + (x @ x).is_contiguous(),
    ],
)
def test_any_strides_where_they_do_not(model):
    ours, theirs = (torch.arange(9.0).view(3, 3).t() for _ in range(2))
    torch.testing.assert_close(
        (on_cpu(model, torch.ones(3, 3))(ours), ours), (model(theirs), theirs)
    )


@pytest.mark.parametrize("dim", [Dim("n", min=2, max=8), Dim.AUTO(max=8), Dim("n", min=3, max=8)])
def test_an_exported_program_keeps_its_minimum(dim):
    class Centred(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] == 1 else x - x.mean()

    model = Centred()
    program = on_cpu(torch.export.export(model, (X,), dynamic_shapes=({0: dim},)))
    torch.testing.assert_close(program(X[:3]), model(X[:3]))
    with pytest.raises(FuselineError, match=r"must be from [23] to 8"):
        program(X[:1])


def test_an_exported_program_may_allow_one():
    shapes = ({0: Dim("n", max=8)},)
    program = on_cpu(torch.export.export(nn.ReLU(), (X,), dynamic_shapes=shapes))
    assert program(X[1:2]).item() == 1
