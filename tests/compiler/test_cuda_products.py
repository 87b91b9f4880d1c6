"""What CUDA folds into its products, and what it must not. Shared cases check the values."""

import pytest
import torch
from torch import nn

import fuseline
from fuseline.format.sizes import evaluate
from tests.cases.case import net, randn
from tests.cases.matmul import written_rms_norm
from tests.cases.rotary import sampler
from tests.harness import built_variant


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.setattr("fuseline.native.device._native.build_module", lambda *_: b"none")


def built(forward, *shapes, target="cuda:sm_90", **parts):
    model = net(forward, **parts)
    args = tuple(x.half() for x in randn(*shapes))
    flat = fuseline.build(model.half(), args, targets=[target])._flat
    (variant,) = flat.header["variants"]
    size = sum(memoryview(flat.blobs[x["blob"]]).nbytes for x in variant["weights"])
    return variant["methods"][0]["steps"], size


def dispatches(program):
    return len(program[0])


def block(forward, norm=None, **options):
    layers = {name: nn.Linear(256, 256) for name in ("first", "second", "third")}
    return built(forward, (128, 256), norm=norm or nn.LayerNorm(256), **layers, **options)


def post_norm(m, x):
    x = m.norm(m.first(x) + x)
    return m.third(m.second(x).relu()) + x


def test_a_norm_between_small_products_has_no_dispatch():
    assert dispatches(block(post_norm)) == 3
    assert dispatches(block(post_norm, target="cuda:sm_80")) == 4


@pytest.mark.parametrize(
    ("norm", "count"),
    [
        (lambda m, x: m.norm(x), 2),
        (lambda m, x: written_rms_norm(x, m.norm.weight), 2),
        (lambda m, x: written_rms_norm(x, m.norm.weight) + 1, 3),
        (lambda m, x: written_rms_norm(x, x), 3),
        (lambda m, x: x * torch.rsqrt(x.float().abs().mean(-1, keepdim=True) + 1e-6).half(), 3),
    ],
)
def test_an_rms_norm_has_no_dispatch_however_it_is_written(norm, count):
    program = block(lambda m, x: m.second(norm(m, m.first(x))), norm=nn.RMSNorm(256))
    assert dispatches(program) == count


def test_a_layer_that_repeats_is_folded_each_time_on_one_weight():
    def forward(m, x):
        for _ in range(3):
            x = m.norm(m.first(x))
            x = m.second(x) * m.third(x)
        return x

    steps, size = block(forward)
    assert len(steps) == 3 * 2 and size // 2 < 3 * 260 * 256


def test_a_sampler_s_steps_copy_neither_their_cache_nor_their_rotated_keys():
    model, args = (example := sampler()).model.half(), tuple(x.half() for x in example.args)
    (variant,) = fuseline.build(model, args, targets=["cuda:sm_90"])._flat.header["variants"]
    labels = [x["label"] for x in variant["methods"][0]["steps"]]
    assert sum("linear" in x for x in labels) == 4 and len(labels) <= 2 + 4 * 2, labels


def test_a_convolution_takes_the_moments_of_a_group_norm():
    def dispatches(target):
        model = nn.Sequential(nn.Conv2d(64, 64, 1), nn.GroupNorm(8, 64)).half().eval()
        steps = built_variant(target, model, (torch.randn(1, 64, 32, 32).half(),))["methods"][0]
        return sum(x["label"] == "group_norm" for x in steps["steps"])

    assert (dispatches("cuda:sm_90"), dispatches("cuda:sm_80")) == (2, 3)


def test_the_norm_of_an_input_stays():
    """Eager has its exact values, so it is accurate however far from zero they are."""
    assert dispatches(block(lambda m, x: m.second(m.norm(x)))) == 2


def test_a_norm_that_the_caller_gets_stays():
    steps, _ = block(lambda m, x: (y := m.norm(m.first(x)), m.second(y)))
    assert steps[1]["label"] == "layer_norm"


@pytest.mark.parametrize(("scale", "eps"), [(1e-5, 1e-5), (1.0, 0.0)])
def test_a_norm_that_folding_would_spoil_stays(scale, eps):
    """The scaled weights would be subnormal, or an even row would lose its NaN."""
    norm = nn.LayerNorm(256, eps)
    nn.init.constant_(norm.weight, scale)
    assert dispatches(block(post_norm, norm=norm)) == 4


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.first(m.norm(m.first(x))),
        lambda m, x: (m.first(x), m.first(x[:1]), m.first(x[:40])),
        lambda m, x: m.first(x) + m.first(-x),
        lambda m, x: (m.first(x), m.first.weight @ x.T),
        lambda m, x: torch.bmm(x.view(4, 32, 256), m.first.weight.T.expand(4, -1, -1)),
    ],
)
def test_a_tied_weight_is_stored_once(forward):
    assert 256 * 256 <= block(forward)[1] // 2 < 260 * 256


@pytest.mark.parametrize("filters", [64, 60])
def test_filters_that_serve_two_sizes_are_stored_once(filters):
    shapes = (1, 64, 63, 63), (1, 64, 7, 7)
    conv = nn.Conv2d(64, filters, 3, padding=1, bias=False)
    _, size = built(lambda m, x, y: (m.conv(x), m.conv(y)), *shapes, conv=conv)
    assert size == 2 * 64 * conv.weight[0].numel()


def test_a_sum_of_products_is_one_dispatch():
    assert dispatches(block(lambda m, x: (m.first(x) + m.second(x.flip(0))).relu())) == 1
    convolutions = {"a": nn.Conv2d(8, 64, 1), "b": nn.Conv2d(64, 64, 1), "c": nn.Conv2d(64, 64, 3)}

    def forward(m, x):
        x = m.a(x)
        return (m.b(x[:, :, 2:, 2:]) + m.c(x)).relu()

    assert dispatches(built(forward, (1, 8, 12, 12), **convolutions)) == 3


def test_rows_that_vary_widely_get_tiles_for_each_range_on_one_weight():
    """A tile for the most rows would leave the card nearly empty for a few."""
    model, args = nn.Sequential(nn.ReLU(), nn.Linear(3072, 768)), (torch.empty(8, 3072).half(),)
    shapes = ({0: torch.export.Dim("rows", max=4096)},)
    built = fuseline.build(model.half(), args, targets=["cuda:sm_90"], dynamic_shapes=shapes)
    (variant,) = built._flat.header["variants"]
    steps = variant["methods"][0]["steps"][1:]
    assert len(steps) > 3 and len(variant["weights"]) == 2
    for rows in (1, 16, 17, 128, 129, 4096):
        sizes = {variant["methods"][0]["symbols"][0]["name"]: rows}
        (step,) = (x for x in steps if evaluate(x["guard"], sizes) > 0)
        assert evaluate(step["grid"][0], sizes) > 64


def test_a_stem_s_weights_have_no_channel_of_zeros():
    """Its 7 rows of 7 x 3 take 3 slabs of 64, where pixels padded to 8 channels would take 7."""
    conv = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    assert built(lambda m, x: m.conv(x), (1, 3, 64, 64), conv=conv)[1] == 2 * 64 * 3 * 64


def test_a_depthwise_convolution_takes_its_template_untuned():
    model = nn.Conv2d(32, 32, 3, groups=32).half()
    flat = fuseline.build(model, (torch.empty(1, 32, 16, 16).half(),), targets=["cuda:sm_90"])._flat
    assert any(b"fl::depthwise<" in bytes(blob) for blob in flat.blobs)


def test_a_gate_has_no_dispatch_and_nor_has_the_norm_before_it():
    def forward(m, x):
        for _ in range(2):
            x = m.norm(m.out(x))
            x = nn.functional.silu(m.gate(x)) * m.up(x)
        return x

    layers = {name: nn.Linear(1024, 2048, bias=False) for name in ("gate", "up")}
    layers["out"] = nn.Linear(2048, 1024, bias=False)
    steps, size = built(forward, (51, 2048), norm=nn.RMSNorm(1024), **layers)
    assert len(steps) == 4
    assert size < 1.01 * 3 * 2048 * 1024 * 2
