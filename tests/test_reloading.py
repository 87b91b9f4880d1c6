"""`load_state_dict`: new weights, with no compile."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fuseline
from fuseline import FuselineError
from tests.cases.case import net, trained
from tests.harness import assert_same_bits, convert, convert_model


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def everything():
    """Its weights are folded, joined, tied, computed with, and left alone."""

    def forward(m, image, ids):
        x = m.norm(m.conv(image)).relu().flatten(2).mT.flatten(0, 1)
        x = m.layer_norm(m.first(x) + m.table(ids))
        return m.head(m.q(x) * m.k(x) * m.log_scale.exp())

    parts = {name: nn.Linear(64, 64) for name in ("first", "q", "k")}
    parts |= {"conv": nn.Conv2d(16, 64, 3, padding=1), "norm": nn.BatchNorm2d(64)}
    parts |= {"layer_norm": nn.LayerNorm(64), "log_scale": nn.Parameter(torch.randn(()))}
    model = net(forward, table=nn.Embedding(32, 64), head=nn.Linear(64, 32), **parts)
    model.head.weight = model.table.weight
    return trained(model)


ARGS = torch.randn(1, 16, 8, 8), torch.randint(32, (64,))
X = torch.randn(2, 4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16, "quantize": "int4", "calibrate": False},
    ],
    ids=str,
)
def test_new_weights_give_the_bits_of_a_new_compile(device, options, monkeypatch):
    old, new = (convert_model(everything(), device) for _ in "ab")
    args = convert(ARGS, device)
    program, fresh = (fuseline.compile(x, args, device=device, **options) for x in (old, new))
    session, before = program.session(), program(*args)
    monkeypatch.setattr("fuseline._native.build_module", None)
    assert program.load_state_dict(new.state_dict()) == ([], [])
    for each in (program, session):
        assert_same_bits(each(*args), fresh(*args))
    program.load_state_dict(old.state_dict())
    assert_same_bits(program(*args), before)


def test_weights_that_were_equal_or_zero_stay_apart():
    model = net(lambda m, x: m.a(x) * m.b(x.flip(0)) + m.n(x), a=nn.Linear(4, 4), n=nn.LayerNorm(4))
    model.b = copy.deepcopy(model.a)
    program = fuseline.compile(model, (X,))
    for weight in model.parameters():
        weight.normal_()
    program.load_state_dict(model.state_dict())
    assert_close(program(X), model(X))


def test_a_part_leaves_the_rest_as_it_was_compiled():
    model, other = everything(), everything()
    program, expected = fuseline.compile(model, ARGS), copy.deepcopy(model)
    model.load_state_dict(other.state_dict())  # which the program must not see
    for name in ("q.weight", "norm.running_var", "head.weight", "k.bias"):
        part = {name: other.state_dict()[name].numpy(), "stranger": X}
        keys = program.load_state_dict(part, strict=False)
        theirs = expected.load_state_dict({name: other.state_dict()[name]}, strict=False)
        assert set(keys.missing_keys) - {"norm.num_batches_tracked"} == set(theirs.missing_keys)
        assert keys.unexpected_keys == ["stranger"]
        assert_close(program(*ARGS), expected(*ARGS), rtol=1e-4, atol=1e-4)


def test_a_part_of_a_large_joined_weight_asks_for_the_rest(monkeypatch):
    monkeypatch.setattr("fuseline.compiler.reloading._KEPT_BYTES", 0)
    program = fuseline.compile(model := everything(), ARGS)
    with pytest.raises(FuselineError, match=r"'q.weight' is stored as one with 'k.weight'"):
        program.load_state_dict({"q.weight": model.q.weight}, strict=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("k.bias"), "lack 'k.bias'"),
        (lambda x: x.update({"k.bais": x.pop("k.bias")}), "no 'k.bais'. Did you mean 'k.bias'"),
        (lambda x: x.update({"k.bias": X}), r"'k.bias': expected the shape \[64\], got \[2, 4\]"),
        (lambda x: x.update({"k.bias": "text"}), "'k.bias' must be a tensor"),
        (lambda x: x.update({"k.bias": torch.empty(64, device="meta")}), "meta device"),
        (lambda x: x["norm.weight"].fill_(torch.inf), "relied on .*'conv.weight'.* to be finite"),
    ],
)
def test_a_refusal_leaves_the_old_weights(change, message):
    program, weights = fuseline.compile(everything(), ARGS), everything().state_dict()
    before = program(*ARGS)
    change(weights)
    with pytest.raises(FuselineError, match=message):
        program.load_state_dict(weights)
    assert_same_bits(program(*ARGS), before)


def test_a_value_that_shaped_the_program_must_stay():
    def forward(m, x):
        return torch.cond(m.on, lambda x: m.fc(x) + 1, lambda x: x * 2, (x,))

    model = net(forward, on=torch.tensor(True), fc=nn.Linear(4, 4))
    program = fuseline.compile(model, (X,))
    program.load_state_dict(model.state_dict())
    with pytest.raises(FuselineError, match="relied on 'on'"):
        program.load_state_dict(model.state_dict() | {"on": torch.tensor(False)})


def test_files_and_copies(device, tmp_path):
    old, new = nn.Linear(4, 4), nn.Linear(4, 4)
    program = fuseline.compile(old, (X,), device=device)
    target = copy.deepcopy(program)
    program.load_state_dict(new.state_dict())
    program.save(tmp_path / "new.fuse")
    assert_close(target(X), old(X))
    target.load_state_dict(new.state_dict())
    assert_close(target(X), new(X))
    for each in (fuseline.load(tmp_path / "new.fuse", device), pickle.loads(pickle.dumps(program))):
        with pytest.raises(FuselineError, match="came from a file"):
            each.load_state_dict(old.state_dict())
        assert_close(each(X), new(X))


def test_a_buffer_that_is_state_is_loaded_as_in_eager(device):
    model = net(lambda m, x: m.total.add_(x) * 1, total=torch.zeros(2, 4))
    program = fuseline.compile(model, (X,), device=device)
    (other := program.session())(X)
    program.load_state_dict({"total": torch.ones(2, 4)})
    assert_close((program(X), other(X)), (1 + X, 2 * X))
    other.reset()
    assert_close(other(X), 1 + X)


def test_a_call_sees_all_old_weights_or_all_new():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)))
    sets = [
        {name: torch.full_like(x, k) for name, x in model.state_dict().items()} for k in (0.1, 0.2)
    ]
    program, results, done = fuseline.compile(model, (X,), device="cpu"), set(), threading.Event()

    def call(session):
        while not done.is_set():
            results.add(session(X)[0, 0].item())

    program.load_state_dict(sets[0])
    thread = threading.Thread(target=call, args=(program.session(),))
    thread.start()
    expected = set()
    for weights in sets * 50:
        program.load_state_dict(weights)
        expected.add(program(X)[0, 0].item())
    done.set()
    thread.join()
    assert results <= expected and len(expected) == 2


def test_a_program_keeps_nothing_of_the_model():
    model = net(lambda m, x: x @ (m.fc.weight * m.mask), fc=nn.Linear(4, 4))
    model.mask = torch.ones(4, 4).tril()
    program, weights = (
        fuseline.compile(model, (X,), device="cpu"),
        copy.deepcopy(model.state_dict()),
    )
    expected, storage = model(X), weakref.ref(model.fc.weight.untyped_storage())
    model.mask.zero_()
    del model
    gc.collect()
    assert storage() is None
    program.load_state_dict(weights)
    assert_close(program(X), expected)


def with_aliases(forward, **aliases):
    model = net(forward, fc=nn.Linear(4, 4), gain=nn.Parameter(torch.rand(())))
    vars(model).update({name: make(model) for name, make in aliases.items()})
    return model


def doubled(model):
    model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()})
    return model.state_dict()


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize(
    ("forward", "alias"),
    [
        (lambda m, x: x * m.alias[0].item(), lambda m: [m.gain]),
        (lambda m, x: x * float(m.alias.max()), lambda m: m.gain.detach().numpy()),
    ],
)
def test_a_weight_that_was_read_past_the_trace_must_stay(forward, alias, dtype):
    model = with_aliases(forward, alias=alias)
    program = fuseline.compile(model, (X,), device="cpu", dtype=dtype)
    with pytest.raises(FuselineError, match="relied on 'gain'"):
        program.load_state_dict(doubled(model))


def test_a_view_in_a_container_follows_its_weight_under_dtype():
    model = with_aliases(lambda m, x: x @ m.views["t"], views=lambda m: {"t": m.fc.weight.data.T})
    program = fuseline.compile(model, (X,), device="cpu", dtype=torch.float16)
    program.load_state_dict(doubled(model))
    assert_close(program(X), model(X), atol=0.01, rtol=0.01)


def test_state_has_its_registered_name_whatever_else_reaches_it():
    def step(m, x):
        m.h = m.h + x
        return m.h * 2

    cell = net(step, h=torch.randn(2, 4))
    model = net(lambda m, x: m.cells[0](x), body=nn.Sequential(nn.Sequential(cell)))
    model.cells = [cell]
    program = fuseline.compile(model, (X,), device="cpu")
    program.load_state_dict(doubled(model))
    assert [*program.get_state()] == ["body.0.0.h"]
    assert_close(program(X), model(X))


def test_the_names_and_the_extra_state_of_the_model_s_own_state_dict():
    class Scaled(nn.Linear):
        factor = np.array([2.0])

        def get_extra_state(self):
            return {"factor": self.factor}

        def forward(self, x):
            return super().forward(x) * float(self.factor[0])

    def rename(_module, state, prefix, _metadata):
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight")

    model = Scaled(4, 4)
    model.register_state_dict_post_hook(rename)
    program = fuseline.compile(model, (X,), device="cpu")
    model.weight.mul_(3)
    program.load_state_dict(model.state_dict())
    assert_close(program(X), model(X))
    model.factor[0] = 3
    with pytest.raises(FuselineError, match="'_extra_state' is no weight"):
        program.load_state_dict(model.state_dict())


@pytest.mark.parametrize("hook", ["state_dict_post_hook", "load_state_dict_pre_hook"])
def test_a_weight_that_a_hook_transforms_must_stay(hook):
    """Its first values look the same either way."""

    def transpose(_module, state, *_):
        state["weight"] = state["weight"].T.contiguous()

    model = nn.Linear(4, 4)
    model.weight.zero_()
    getattr(model, f"register_{hook}")(transpose)
    program = fuseline.compile(model, (X,), device="cpu")
    model.bias.add_(1)
    program.load_state_dict(model.state_dict())
    assert_close(program(X), model(X))
    model.weight.normal_()
    with pytest.raises(FuselineError, match="'weight' is no weight as the model uses it"):
        program.load_state_dict(model.state_dict())
