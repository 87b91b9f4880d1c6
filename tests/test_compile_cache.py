"""A finished compile serves again only where a new one would give the same program."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fuseline
from fuseline.compiler import pipeline
from tests.cases.case import net, trained
from tests.harness import assert_same_bits, run_python
from tests.llm.models import causal_model
from tests.plugins.conftest import source  # noqa: F401

X = torch.randn(2, 16, 6, 6)


@pytest.fixture(autouse=True)
def compiles(monkeypatch):
    """It gets an entry for each compile that the cache did not serve."""
    stored, made, plain = {}, [], pipeline.compile_module
    monkeypatch.delenv("FUSELINE_COMPILE_CACHE")
    monkeypatch.setattr("fuseline._native.find_in_cache", lambda key, **_: stored.get(key))
    monkeypatch.setattr("fuseline._native.store_in_cache", lambda *x, **_: stored.update([x]))
    monkeypatch.setattr(pipeline, "compile_module", lambda *x: made.append(x) or plain(*x))
    with torch.no_grad():
        yield made


def block(gain=2.0, act=torch.relu):
    def forward(m, x):
        return act(m.norm(m.conv(x))) * gain + m.offset

    model = trained(net(forward, conv=nn.Conv2d(16, 8, 1), norm=nn.BatchNorm2d(8)))
    model.offset = torch.arange(6.0)
    return model


def check(model, x=X, **options):
    program = fuseline.compile(model, (x,), device="cpu", **options)
    assert_close(program(x), model(x), equal_nan=True)
    return program


def test_other_weights_are_folded_anew_and_can_be_replaced(compiles):
    check(block())
    program, other = check(block()), block()
    program.load_state_dict(other.state_dict())
    assert_close(program(X), other(X))
    assert len(compiles) == 1


def test_a_weight_that_breaks_an_assumption_compiles_again(compiles):
    broken = block()
    broken.norm.weight[1] = torch.inf
    for model in (block(), broken, block()):
        check(model)
    assert len(compiles) == 3


def test_each_change_of_the_model_compiles_again(compiles):
    moved = block()
    moved.offset = moved.offset.flip(0)
    models = (
        block(),
        block(gain=3.0),
        block(gain=-0.0),
        block(gain=0.0),
        block(act=torch.tanh),
        moved,
    )
    for model in models:
        check(model)
    check(block(), X[:1])
    assert len(compiles) == len(models) + 1


def test_a_tie_is_part_of_the_model(compiles):
    for tied in (True, False, True):
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        if tied:
            model[1].weight = model[0].weight
        check(model)
    assert len(compiles) == 2


def test_each_change_of_an_option_compiles_again(compiles, monkeypatch):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Softmax(1)), torch.randn(2, 64)
    choices = [{}, {"dtype": torch.float16}, {"dtype": torch.bfloat16}, {"quantize": "int8"}]
    choices += [{"quantize": "int4"}, {"dtype": torch.float16, "keep_float32": ["0"]}]
    choices += [{"dynamic_shapes": ({0: Dim("rows", max=most)},)} for most in (4, 5)]
    first, second = ([fuseline.compile(model, (x,), **each)(x) for each in choices] for _ in "ab")
    assert_same_bits(first, second)
    assert len(compiles) == len(choices)
    fuseline.build(model, (x,), targets=["metal", "cpu"])
    monkeypatch.setenv("FUSELINE_FUSION", "0")
    fuseline.compile(model, (x,))
    assert len(compiles) == len(choices) + 2


def test_a_changed_plugin_takes_effect(source, monkeypatch):  # noqa: F811
    text = """
        @fuseline.kernel(infer_transform=op.sin("x"))
        class Sine:
            def reference(self, x):
                return x + {}
        """
    x = torch.randn(4)
    assert_close(fuseline.compile(torch.sin, (x,))(x), x.sin())
    for amount in (1, 2):
        monkeypatch.chdir(source(text.format(amount), f"{amount}/plugins", kernels="Sine").parent)
        assert_close(fuseline.compile(torch.sin, (x,))(x), x + amount)
        monkeypatch.chdir("..")


def test_warnings_and_refusals_come_again(compiles):
    for _ in range(2):
        with pytest.warns(fuseline.FuselineWarning, match="bessel_j0"):
            check(lambda x: torch.special.bessel_j0(x) + 1)
    assert len(compiles) == 1
    with pytest.raises(fuseline.FuselineError, match="no kernel"):
        check(lambda x: torch.special.bessel_j0(x) + 1, fallback="error")


def test_a_language_model_gets_its_own_weights_and_limits(compiles):
    for length in (32, 32, 48):
        model, ids = causal_model("llama", num_hidden_layers=1), torch.tensor([[5, 6, 7]])
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.01 * len(compiles))
        lm = fuseline.llm.compile(model, max_length=length, device="cpu")
        assert_close(lm._logits(ids), model(ids).logits[:, -1], rtol=1e-4, atol=1e-4)
    assert len(compiles) == 2


SCRIPT = """
import sys, torch, fuseline
from fuseline.compiler import pipeline
if sys.argv[1] == "again":
    pipeline.compile_module = None
model, x = torch.nn.TransformerEncoderLayer(16, 2, 32).eval(), torch.randn(3, 2, 16)
shapes = ({0: torch.export.Dim("length", max=9)},)
program = fuseline.compile(model, (x,), dynamic_shapes=shapes, device="cpu")
torch.testing.assert_close(program(x), model(x))
"""


def test_a_second_process_only_exports(tmp_path):
    for n, turn in enumerate(("first", "again")):
        run_python("-c", SCRIPT, turn, FUSELINE_CACHE_DIR=tmp_path, PYTHONHASHSEED=n)
