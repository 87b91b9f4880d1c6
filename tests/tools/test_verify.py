"""`verify` and `check` speak of the user's own modules."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fuseline
from fuseline.compiler.backends import syntax
from tests.cases.case import net, randn, trained
from tests.cases.models import bert_with_mask, small_qwen2, tokens
from tests.harness import compiled


def blocks():
    def block(activation):
        return nn.Sequential(nn.Linear(16, 16), activation, nn.LayerNorm(16))

    return trained(nn.Sequential(block(nn.ReLU()), block(nn.Tanh()), block(nn.Sigmoid())))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_right_program_passes(device, dtype):
    example = bert_with_mask()
    found = fuseline.verify(example.model, example.args, example.kwargs, device=device, dtype=dtype)
    assert found.ok and found.checked > 10 and "match" in str(found)
    assert 0 < found.error < (0.05 if dtype else 1e-5)


def test_a_result_that_is_right_where_eager_overflows_passes():
    def forward(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    q, k, v = randn(*[(2, 19, 16)] * 3)
    args = 200 * q, 200 * k, v
    assert forward(*(x.half() for x in args)).isnan().any()
    assert fuseline.verify(forward, args, device="cpu", dtype=torch.float16).ok


def test_state_and_inputs_are_left_alone():
    model = net(lambda m, x: x.add_(m.total.add_(1)).sin(), total=torch.zeros(3))
    assert fuseline.verify(model, (x := torch.zeros(3),), device="cpu").ok
    assert x.tolist() == model.total.tolist() == [0, 0, 0]


def test_quantised_weights_pass():
    assert fuseline.verify(small_qwen2(), (tokens(1, 5),), device="cpu", quantize="int8").ok


def classifier(classes):
    torch.manual_seed(classes)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, classes), nn.Softsign())


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (10, {"quantize": "int4"}),
        (2, {"quantize": "int4"}),
        (1, {"quantize": "int8"}),
        (1, {"dtype": torch.bfloat16}),
    ],
)
def test_a_small_result_of_zeros_fails(classes, options, monkeypatch):
    def infinite_size(op, dtype, *args):
        result = syntax.operation(op, dtype, *args)
        return syntax.infix("mul", result, syntax.Text("1e30f")) if op == "abs" else result

    model = classifier(classes)
    x = max(torch.randn(9, 1, 64), key=lambda x: model(x).norm())
    assert fuseline.verify(model, (x,), device="cpu", **options).ok
    monkeypatch.setattr("fuseline.compiler.backends.render.operation", infinite_size)
    assert fuseline.compile(model, (x,), device="cpu", **options)(x).abs().max() < 1e-20
    assert not fuseline.verify(model, (x,), device="cpu", **options).ok


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"quantize": "int8"}])
def test_a_small_result_that_nearly_cancels_passes(options):
    model, x = classifier(1), torch.randn(1, 64)
    with torch.no_grad():
        model[2].bias -= model[:3](x)[0]
        error = fuseline.compile(model[:3], (x,), device="cpu", **options)(x)[0]
        model[2].bias += error / (1 if options["quantize"] == "int4" else 0.2)
    found = fuseline.verify(model, (x,), device="cpu", **options)
    assert found.ok and found.error > (0.9 if options["quantize"] == "int4" else 0.1)


def test_a_wrong_input_to_a_decision_is_found(monkeypatch):
    def cosine_for_tanh(op, *args):
        return syntax.operation("cos" if op == "tanh" else op, *args)

    monkeypatch.setattr("fuseline.compiler.backends.render.operation", cosine_for_tanh)
    model = net(lambda m, x: m.logits(x).argmax(-1), logits=classifier(10))
    assert fuseline.verify(model, randn((8, 64)), device="cpu").first_bad.module == "logits.1"


def test_a_planted_wrong_kernel_is_found(device, monkeypatch):
    def sine_for_tanh(op, *args):
        return syntax.operation("sin" if op == "tanh" else op, *args)

    monkeypatch.setattr("fuseline.compiler.backends.render.operation", sine_for_tanh)
    found = fuseline.verify(blocks(), randn((4, 16)), device=device)
    assert not found.ok and not found.first_non_finite
    assert (found.first_bad.module, found.first_bad.operator) == ("1.1", "aten.tanh.default")
    assert "relative error" in str(found)


def test_a_planted_overflow_is_found_and_its_cure_works(device):
    def forward(m, x):
        return m.last(m.down(m.up(m.first(x))))

    model = net(forward, **{name: nn.Linear(16, 16) for name in ("first", "up", "down", "last")})
    with torch.no_grad():
        model.up.weight *= 3e4
        model.down.weight *= 1e-4
    x, options = torch.randn(4, 16) * 30, {"dtype": torch.float16}
    found = fuseline.verify(model, (x,), device=device, **options)
    assert found.first_bad == found.first_non_finite
    assert (found.first_bad.module, found.keep_float32) == ("up", ["down", "up"])
    assert found.first_bad.source.startswith("test_verify.py:")

    options["keep_float32"] = found.keep_float32
    assert fuseline.verify(model, (x,), device=device, **options).ok
    program, _ = compiled(model, (x,), device, **options)
    torch.testing.assert_close(program(x), model(x), rtol=0.01, atol=0.1)


def test_check_lists_everything_at_once_and_builds_nothing(monkeypatch):
    def forward(m, x, z):
        return m.solve(m.drop(x)).double().exp(), torch.special.bessel_j0(x), z * 2

    monkeypatch.setattr("fuseline.compiler.compiled.build_module", None)
    model = net(forward, drop=nn.Dropout(), solve=net(lambda m, x: torch.linalg.pinv(x))).train()
    args, shapes = (
        (torch.randn(4, 3), torch.ones(2).to(torch.uint16)),
        ({0: Dim("rows", min=4)}, None),
    )
    found = fuseline.check(model, args, target="metal", dynamic_shapes=shapes)
    lines = str(found).splitlines()
    for words in [
        ("axis 0 of input 'x'", "no upper bound"),
        ("'z'", "uint16"),
        ("dropout", "in drop", "training mode"),
        ("linalg_pinv", "in solve", "test_verify.py:", "no kernel"),
        ("special_bessel_j0", "no kernel"),
        ("exp", "metal has no float64"),
    ]:
        assert any(all(word in line for word in words) for line in lines), words
    assert not found.ok and fuseline.check(blocks(), randn((4, 16)), target="cuda").ok


def test_check_says_that_a_model_does_not_export():
    (problem,) = fuseline.check(lambda x: x if x.sum() > 0 else -x, randn((3,))).problems
    assert "could not export" in problem.problem


@pytest.mark.parametrize("scale", [1e7, 1e-8])
def test_weights_that_float16_cannot_hold(scale):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.LayerNorm(64, eps=1e-24))
    model[0].weight.data *= scale
    found = fuseline.verify(model, (torch.randn(8, 64) * 1e-3,), device="cpu", dtype=torch.float16)
    assert (found.first_bad.module, found.keep_float32) == ("0", ["0"])


@pytest.mark.parametrize("exported", [False, True])
def test_an_overflow_that_leaves_a_finite_result(exported):
    def forward(m, x):
        return m.b(m.a(x)).nan_to_num(0, 0, 0).tanh()

    model, x = net(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64)), torch.randn(8, 64)
    model.a.weight.data *= 1e5
    model.b.weight.data *= 1e-3
    model = torch.export.export(model, (x,)) if exported else model
    found = fuseline.verify(model, (x,), device="cpu", dtype=torch.float16)
    assert found.first_non_finite and found.keep_float32 == ["a", "b"]


def test_luck_in_roundings_and_ties_is_no_fault():
    def forward(m, x):
        y = m.fc(x).relu()
        chosen = y.argmax(-1), y.topk(40), x.gather(1, y.argmin(1, keepdim=True))
        return chosen, [m.head(y[n]).tanh() for n in range(8)], x.float().view(torch.int32)

    model = net(forward, fc=nn.Linear(64, 64), head=nn.Linear(64, 1))
    assert fuseline.verify(model, randn((512, 64)), device="cpu", dtype=torch.bfloat16).ok


def test_a_planted_wrong_comparison_is_found(monkeypatch):
    def reversed_order(op, dtype, *args):
        return syntax.operation(op, dtype, *(args[::-1] if op == "lt" else args))

    monkeypatch.setattr("fuseline.compiler.backends.render.operation", reversed_order)
    found = fuseline.verify(lambda x: (x.sin() > 0).sum(), randn((9,)), device="cpu")
    assert found.first_bad.operator == "aten.gt.Scalar"
