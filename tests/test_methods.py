"""Several entry points on one copy of the weights and one state."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fuseline
from fuseline import Example, FuselineError
from tests.cases.case import trained
from tests.runtime.test_runner import run

X, ROWS = torch.randn(1, 64), torch.randn(3, 64)
METHODS = {"encode": (X,), "step": Example((ROWS,), dynamic_shapes=({0: Dim("rows", max=8)},))}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.head = nn.Linear(64, 64), nn.Sequential(nn.Linear(64, 4), nn.Tanh())
        self.register_buffer("context", torch.zeros(1, 64))
        self.last = torch.zeros(4)

    def encode(self, x):
        self.context = self.linear(x)
        return self.context.sum() + self.last

    def step(self, rows):
        y = self.head(self.linear(rows) + self.context)
        self.last = y[0]
        return {"action": y}

    def forward(self, x):
        return self.context.add_(self.linear(x)) * 2


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def follow(program, model):
    for name, x in (("step", ROWS), ("encode", X), ("step", ROWS[:1]), ("encode", -X)):
        assert_close(program.methods[name](x), getattr(model, name)(x))


def test_methods_share_state_in_memory_and_in_a_file(device, tmp_path):
    model = Policy()
    program = fuseline.compile(model, methods=METHODS, device=device)
    program.save(tmp_path / "policy.fuse")
    loaded = fuseline.load(tmp_path / "policy.fuse", device)
    for each in (program, loaded, program.session()):
        follow(each, copy.deepcopy(model))
    assert list(loaded.methods) == ["encode", "step"]
    assert set(loaded.get_state()) == {"context", "last"}
    follow(program.session(), after := copy.deepcopy(model))
    for twin in (copy.copy(program), pickle.loads(pickle.dumps(program))):
        follow(twin, copy.deepcopy(after))


def test_methods_describe_themselves_and_run_in_place():
    program = fuseline.compile(model := Policy(), methods=METHODS, device="cpu")
    step = program.methods["step"]
    (given,), (returned,) = step.inputs, step.outputs
    assert (given.name, given.dtype, given.shape) == ("rows", "float32", ((0, 8), 64))
    assert returned.shape == ((0, 8), 4)
    step.run([ROWS], [action := torch.empty(3, 4)])
    assert_close(action, model.step(ROWS)["action"])
    assert {x.module for x in step.profile(ROWS).dispatches} >= {"linear", "head.0"}


def test_the_program_itself_is_forward_or_the_only_method():
    both = fuseline.compile(model := Policy(), (X,), methods={"head": (X,)}, device="cpu")
    assert_close(both(X), model(X))
    assert_close(both.methods["head"](X), model.head(X))
    assert [x.shape for x in both.inputs + both.outputs] == [(1, 64), (1, 64)]
    assert_close(fuseline.compile(model, methods={"head.0": (X,)})(X), model.head[0](X))
    several = fuseline.compile(model, methods=METHODS, device="cpu")
    for use in (lambda: several(X), lambda: several.inputs):
        with pytest.raises(FuselineError, match=r"no forward.\nName one: program.methods\['encode"):
            use()
    with pytest.raises(FuselineError, match=r"no method 'setp'\. Did you mean 'step'"):
        several.methods["setp"]


def test_a_bound_method_has_the_models_state_and_paths(device):
    model = Policy()
    program = fuseline.compile(model.encode, (X,), device=device)
    assert_close(program(X), model.encode(X))
    assert_close(torch.tensor(program.get_state()["context"]), model.context)
    assert "linear" in {x["module"] for x in program._loaded.variant["methods"][0]["steps"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": {"encoed": (X,)}}, "no method 'encoed'. Did you mean 'encode'"),
        ({"methods": {"encode": X}}, "the args of 'encode' must be a tuple"),
        ({"methods": ["encode"]}, "methods must be a dict"),
        ({"methods": {}}, "methods must be a dict"),
        ({"methods": {"forward": (X,)}, "args": (X,)}, "both in args and in methods"),
        ({"methods": {"encode": (X,)}, "dynamic_shapes": (None,)}, "Example"),
    ],
)
def test_mistakes(options, message):
    for function in (fuseline.compile, fuseline.check, fuseline.verify):
        with pytest.raises(FuselineError, match=message):
            function(Policy(), **options)


def test_check_and_verify_cover_each_method():
    class Odd(Policy):
        def special(self, x):
            return torch.special.bessel_j0(self.linear(x))

        def large(self, x):
            return self.linear(x * 1e6)

    assert fuseline.verify(Odd(), methods=METHODS, device="cpu").ok
    (problem,) = fuseline.check(Odd(), methods={**METHODS, "special": (X,)}, target="cpu").problems
    assert "bessel_j0" in problem.operator
    methods = {**METHODS, "large": (X,)}
    found = fuseline.verify(Odd(), methods=methods, device="cpu", dtype=torch.float16)
    assert found.method == "large" and "in the method 'large'" in str(found)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.own = (nn.Linear(256, 256) for _ in range(3))
        self.norm = nn.BatchNorm1d(256)

    def both(self, x):
        return self.q(x) * self.k(x)

    def one(self, x):
        return self.norm(self.q(x))

    def apart(self, x):
        return self.norm(self.own(x)).relu()

    again = both


def built(target, names, **options):
    x, model = torch.randn(128, 256), trained(Towers())
    return fuseline.build(
        model, methods=dict.fromkeys(names, (x,)), targets=[target], **options
    )._flat


@pytest.mark.parametrize("target", ["cpu", "metal", "cuda:sm_90"])
@pytest.mark.parametrize(("quantize", "bits"), [(None, 16), ("int8", 8)])
def test_a_weight_is_stored_once_whatever_each_method_would_make_of_it(target, quantize, bits):
    flat = built(target, ["both", "one", "apart"], dtype=torch.float16, quantize=quantize)
    size = sum(flat.blobs[x["blob"]].nbytes for x in flat.header["variants"][0]["weights"])
    assert 1 <= size / (3 * 256 * 256 * bits / 8) < 1.1


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("others", [["apart"], ["again"]])
def test_a_method_keeps_its_kernels_where_no_weight_forbids_it(target, others):
    def sources(flat, name):
        (variant,) = flat.header["variants"]
        (method,) = (x for x in variant["methods"] if x["name"] == name)
        return [variant["kernels"][x["kernel"]]["entry"] for x in method["steps"]]

    together = built(target, ["both", *others], dtype=torch.float16)
    for name in ("both", *others):
        assert sources(together, name) == sources(built(target, [name], dtype=torch.float16), name)


def test_weights_that_two_methods_fold_differently_give_both_results(device):
    model, x = trained(Towers()), torch.randn(5, 256)
    program = fuseline.compile(model, methods=dict.fromkeys(("both", "one"), (x,)), device=device)
    for name, method in program.methods.items():
        assert_close(method(x), getattr(model, name)(x))


def test_fuseline_run_takes_a_method(tmp_path):
    model, path = Policy(), tmp_path / "policy.fuse"
    fuseline.build(model, methods=METHODS, targets=["cpu"]).save(path)
    np.save(tmp_path / "x.npy", ROWS)
    given = path, tmp_path / "x.npy", "--out", tmp_path, "--device=cpu"
    assert run(*given, "--method", "step").returncode == 0
    assert_close(torch.tensor(np.load(tmp_path / "output0.npy")), model.step(ROWS)["action"])
    for choice in (("--method", "other"), ()):
        done = run(*given, *choice)
        assert done.returncode != 0 and "'encode', 'step'" in done.stderr


@pytest.mark.parametrize("order", [*itertools.permutations("abc")], ids="".join)
def test_a_flag_that_passes_through_three_methods_is_refused(order):
    class Relay(nn.Module):
        first = second = 0

        def a(self, x):
            self.first = 1
            return x + 1

        def b(self, x):
            self.second, self.first = self.first, 0
            return x + 2

        def c(self, x):
            self.first = 0
            return x * (5 if self.second else 1)

    with pytest.raises(FuselineError, match="second"):
        fuseline.compile(Relay(), methods=dict.fromkeys(order, (X,)), device="cpu")


def test_methods_that_each_fill_a_table_compile():
    class Tables(nn.Module):
        def table(self, name):
            return vars(self).setdefault(name, torch.arange(64.0) * len(name))

        def a(self, x):
            return x + self.table("sine")

        def b(self, x):
            return x * self.table("cosine")

    program = fuseline.compile(Tables(), methods={"a": (X,), "b": (X,)}, device="cpu")
    assert_close(program.methods["b"](X), Tables().b(X))


def test_a_tied_table_is_quantised_once():
    model = nn.ModuleDict({"table": nn.Embedding(256, 64), "head": nn.Linear(64, 256, bias=False)})
    model.head.weight = model.table.weight
    methods = {"table": (torch.tensor([1, 2]),), "head": (X,)}
    both = fuseline.compile(model, methods=methods, device="cpu", quantize="int8")
    alone = fuseline.compile(model.head, (X,), device="cpu", quantize="int8")
    assert both.report.weight_bytes == alone.report.weight_bytes
    rows = both.methods["table"](*methods["table"])
    assert_close(rows, model.table.weight[1:3].detach(), atol=0.03, rtol=0)
