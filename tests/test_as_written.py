"""Ordinary models that `torch.export` alone refuses, compiled with no change to them."""

import dataclasses
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import fuseline
from fuseline import FuselineError, FuselineWarning
from tests.cases.case import net, randn, trained
from tests.harness import built_variant, compiled


def on_cpu(model, *args, **options):
    return compiled(model, args, "cpu", fallback="error", **options)


def strided_convolutions():
    layers = nn.Conv1d(2, 4, 10, 5), nn.GELU(), nn.Conv1d(4, 4, 3, 2), nn.Conv1d(4, 4, 2, 2)
    return net(
        lambda m, x: m.body(x.T[None]).transpose(1, 2).flatten(1), body=nn.Sequential(*layers)
    )


def windows(x):
    n = x.shape[0]
    if n % 4:
        x = F.pad(x, (0, 0, 0, 4 - n % 4))
    return x.view(-1, 4, 2).softmax(1).flatten(0, 1)[:n]


def attends_causally(x):
    keys = torch.cat([x, -x])[None]
    return F.scaled_dot_product_attention(x[None], keys, keys, is_causal=x.shape[0] > 1)


N = Dim("n", min=1, max=20)
# A model of float32[n, 2], its Dim, and the example's n. Each runs at every n.
RANGES = {
    "strides": (strided_convolutions, Dim("n", min=30, max=90), 64),
    "padding": (lambda: windows, N, 6),
    "padding that the example needs none of": (lambda: windows, N, 8),
    "a threshold": (lambda: lambda x: x[-8:].cumsum(0) if x.shape[0] > 8 else x * 2, N, 4),
    "a hint": (lambda: lambda x: x + 1 if x.shape[0] > 8 else -x, Dim.DYNAMIC(max=20), 12),
    "the example's own size": (lambda: lambda x: x + 1 if x.shape[0] == 5 else -x, N, 5),
    "a remainder of 1": (lambda: lambda x: x + 1 if x.shape[0] % 3 != 1 else -x, N, 5),
    "a quotient above 1": (lambda: lambda x: x + 1 if x.shape[0] // 4 > 1 else -x, N, 9),
    "a ratio": (lambda: lambda x: x + 1 if x.shape[0] / 3 > 2.5 else -x, N, 9),
    "len": (lambda: lambda x: x.view(len(x), -1) / len(x), N, 9),
    "a comparison as a number": (lambda: lambda x: x + (x.shape[0] == 1) * 5, N, 9),
    "a comparison as an int": (lambda: lambda x: x + int(x.shape[0] > 1), N, 9),
    "a comparison as a flag": (lambda: attends_causally, N, 9),
    "the longest": (lambda: lambda x: max(x, x.new_ones(2, 2), key=lambda y: y.shape[0]), N, 9),
    "the same size": (lambda: lambda x: x + x.is_same_size(x[:1]), N, 9),
    "a pool": (lambda: lambda x: F.max_pool1d(x.T, 3, 2, 1), N, 9),
    "a slice": (lambda: lambda x: x[:6] * 2, N, 9),
    "chunks": (lambda: lambda x: torch.cat([y.softmax(0) for y in x.split(8)]), N, 11),
    "a multiple": (lambda: lambda x: x + 1 if x.shape[0] > 8 else -x, 4 * Dim("n", max=5), 12),
    "no rows": (lambda: nn.Linear(2, 3), Dim("n", min=0, max=4), 3),
    "an example of no rows": (lambda: nn.Linear(2, 3), Dim("n", min=0, max=4), 0),
    "a sum of no rows": (lambda: lambda x: (x.exp().sum(0) + 1, -x), Dim("n", min=0, max=4), 3),
    "a median of no rows": (lambda: lambda x: x.median(), Dim("n", min=0, max=4), 3),
    "a mask of no rows": (
        lambda: lambda x: (x[x[:, 0] > 0], torch.arange(9)[torch.arange(9) > x.sum()]),
        Dim("n", min=0, max=4),
        3,
    ),
    "a branch for no rows": (
        lambda: lambda x: x.new_ones(1, 2) if x.shape[0] == 0 else -x,
        Dim("n", min=0, max=4),
        3,
    ),
}


@pytest.mark.parametrize("name", RANGES)
def test_every_size_in_the_range(name):
    make, dim, example = RANGES[name]
    _, check = on_cpu(make(), torch.randn(example, 2), dynamic_shapes=({0: dim},))
    for n in range(1 if dim.min is None else dim.min, dim.max + 1, 4 if "root" in vars(dim) else 1):
        check(torch.randn(n, 2))


def test_branches_on_two_sizes(device):
    def forward(x, y):
        if x.shape[0] == y.shape[0]:
            return x * y
        return torch.cat([x, y]) if x.shape[0] < y.shape[0] else x + y.sum()

    shapes = {0: Dim("a", max=5)}, {0: Dim("b", max=4)}
    _, check = compiled(forward, randn((3,), (3,)), device, dynamic_shapes=shapes)
    for a in range(6):
        for b in range(5):
            check(*randn((a,), (b,)))


def test_an_empty_batch_runs_no_step(device):
    model, shapes = nn.Linear(2, 3), ({0: Dim("n", min=0, max=4)},)
    _, check = compiled(model, randn((3, 2)), device, dynamic_shapes=shapes)
    check(torch.randn(0, 2))
    variant = built_variant("cpu", model, randn((3, 2)), dynamic_shapes=shapes)
    assert len(variant["methods"][0]["steps"]) == 1


def test_an_int_in_the_result_follows_the_branch():
    def forward(x):
        return -x, x.shape[0] // 2 if x.shape[0] > 4 else 7, x.shape[0]

    shapes = ({0: Dim("n", max=9)},)
    program = fuseline.compile(forward, randn((6,)), device="cpu", dynamic_shapes=shapes)
    for x in map(torch.ones, range(10)):
        assert program(x)[1:] == forward(x)[1:]


@pytest.mark.parametrize("example", [8, 40])
def test_each_side_has_memory_for_its_own_sizes(example, device):
    def forward(x):
        return (x[:, None] * x).cumsum(0).cumsum(1).sum(0) if x.shape[0] <= 32 else -x

    shapes = ({0: Dim("n", max=100_000)},)
    program, check = compiled(forward, randn((example,)), device, dynamic_shapes=shapes)
    assert program.report.arena_bytes < 1 << 20 and program.inputs[0].shape == ((0, 100_000),)
    for n in (0, 1, 32, 33, 100_000):
        check(torch.randn(n))


def test_state_is_shared_by_the_sides_of_a_branch():
    def forward(m, x):
        m.total.add_(x.sum() if x.shape[0] > 3 else 1)
        return x + m.total

    model = net(forward, total=torch.zeros(()))
    _, check = on_cpu(model, torch.randn(5), dynamic_shapes=({0: Dim("n", max=8)},))
    for n in (5, 2, 0, 8, 1):
        check(torch.randn(n))


@pytest.mark.parametrize("example", [2, 5])
def test_state_that_one_side_of_a_branch_writes(example, device):
    def forward(m, x):
        if x.shape[0] > 3:
            m.total.add_(x.sum())
        return x + m.total

    model, shapes = net(forward, total=torch.ones(())), ({0: Dim("n", max=8)},)
    _, check = compiled(model, randn((example,)), device, dynamic_shapes=shapes)
    for n in (2, 5, 2, 0, 8, 1):
        check(torch.randn(n))


def test_sizes_that_the_model_rejects_are_refused_with_the_condition():
    def forward(x):
        return x.view(-1, 4).sum(1) if x.shape[0] > 8 else x

    program, check = on_cpu(forward, torch.randn(5), dynamic_shapes=({0: N},))
    for n in (1, 8, 12, 20):
        check(torch.randn(n))
    with pytest.raises(FuselineError, match=r"test_as_written.py:\d+") as refusal:
        program(torch.randn(13))
    condition = str(refusal.value).partition("requires ")[2].partition(" (otherwise")[0]
    for n in range(1, 21):
        assert eval(condition, {"x": torch.ones(n)}) == (n <= 8 or n % 4 == 0)


def test_a_signal_that_is_too_short_is_told_the_least_length():
    shapes = ({0: Dim("n", max=90)},)
    program, check = on_cpu(strided_convolutions(), torch.randn(64, 2), dynamic_shapes=shapes)
    check(torch.randn(30, 2))
    for n in (0, 1, 12, 29):
        with pytest.raises(FuselineError, match=r"shape\[0\] >= 30 \(otherwise the model fails"):
            program(torch.randn(n, 2))


NEED_ELEMENTS = {
    "max": lambda x: x.max(),
    "min along an axis": lambda x: x.min(0).values,
    "median along an axis": lambda x: x.median(0).values,
    "interpolate": lambda x: F.interpolate(x.T[None], size=5, mode="linear"),
    "an adaptive pool": lambda x: F.adaptive_avg_pool1d(x.T, 3),
}


@pytest.mark.parametrize("name", NEED_ELEMENTS)
def test_no_rows_are_refused_where_eager_refuses_them(name):
    forward, x = NEED_ELEMENTS[name], torch.rand(5, 2)
    program, check = on_cpu(forward, x, dynamic_shapes=({0: Dim("n", max=9)},))
    check(x[:1])
    with pytest.raises(FuselineError, match=r"shape\[0\] >= 1"):
        program(x[:0])
    program, check = on_cpu(lambda x: forward(x[x[:, 0] > 0]), x)
    with pytest.raises(FuselineError, match="assertion"):
        program(-x)
    check(x)


def test_a_question_about_a_size_from_the_data_and_the_advice_for_it():
    def forward(x, checks):
        y = x[x > 0]
        if checks:
            torch._check(y.shape[0] > 1)
        return y.logsumexp(0)

    x = torch.tensor([1.0, -1, 2])
    with pytest.raises(FuselineError, match=r"(?s)whether n == 0.*torch._check"):
        on_cpu(forward, x, False)
    torch.testing.assert_close(on_cpu(forward, x, True)[0](x, True), forward(x, True))


def test_auto_keeps_to_the_side_of_the_example():
    def forward(x):
        return x + 1 if x.shape[0] % 3 != 1 else -x

    shapes = ({0: Dim.AUTO(max=9)},)
    exported = torch.export.export(net(lambda _, x: forward(x)), randn((5,)), dynamic_shapes=shapes)
    for program in (
        on_cpu(forward, torch.randn(5), dynamic_shapes=shapes)[0],
        fuseline.compile(exported, device="cpu"),
    ):
        with pytest.raises(FuselineError, match=r"shape\[0\] % 3\)? != 1"):
            program(torch.ones(4))


def test_a_size_that_the_model_fixes():
    def forward(x):
        return sum(x[n] for n in range(x.shape[0]))

    line = forward.__code__.co_firstlineno + 1
    with pytest.raises(FuselineError, match=rf"'n'.* at 5 at test_as_written.py:{line}\."):
        on_cpu(forward, torch.randn(5), dynamic_shapes=({0: N},))


def test_too_many_ways_and_the_advice_for_them():
    def forward(x):
        return torch.stack([y.sum() for y in x.split(4)])

    with pytest.raises(FuselineError, match=r"ways.*test_as_written.py.*\n.*Dim.AUTO"):
        on_cpu(forward, torch.randn(10), dynamic_shapes=({0: Dim("n", max=400)},))
    on_cpu(forward, torch.randn(10), dynamic_shapes=({0: Dim.AUTO(max=400)},))[1](torch.randn(11))


def test_an_example_that_contradicts_its_dims():
    with pytest.raises(FuselineError, match="equal"):
        on_cpu(lambda x, y: (-x, -y), *randn((3,), (4,)), dynamic_shapes=({0: N}, {0: N}))


M = Dim("m", max=3)
KEYWORD_SHAPES = {
    "by name": {"x": {0: N}, "gain": None, "y": {0: M}},
    "nested": {"x": {0: N}, "rest": {"gain": None, "y": {0: M}}},
    "by position": ({0: N}, None, {0: M}),
    "by position and nested": ({0: N}, {"gain": None, "y": {0: M}}),
}


@pytest.mark.parametrize("form", KEYWORD_SHAPES)
def test_dynamic_shapes_of_keywords_that_forward_does_not_name(form):
    def forward(x, **rest):
        return x[:2].sum() + rest["y"] * rest["gain"]

    given, shapes = {"gain": 2, "y": torch.ones(3)}, KEYWORD_SHAPES[form]
    program = fuseline.compile(forward, randn((5,)), given, device="cpu", dynamic_shapes=shapes)
    for x, y in (randn((20,), (2,)), randn((1,), (3,))):
        torch.testing.assert_close(program(x, y=y, gain=2), forward(x, y=y, gain=2))


def test_a_transformer_that_inspects_its_masks():
    def forward(m, source, target, mask):
        causal = nn.Transformer.generate_square_subsequent_mask(target.shape[1], dtype=target.dtype)
        return m.body(source, target, src_mask=mask, tgt_mask=causal)

    def inputs(length):
        return *randn((2, 4, 8), (2, length, 8)), (torch.rand(4, 4) > 0.5) & ~torch.eye(4).bool()

    model = trained(net(forward, body=nn.Transformer(8, 2, 1, 1, 16, batch_first=True)))
    shapes = None, {1: Dim("length", min=1, max=9)}, None
    _, check = on_cpu(model, *inputs(5), dynamic_shapes=shapes)
    for length in (1, 2, 9):
        check(*inputs(length))


PADDING = torch.arange(5) >= torch.tensor([[5], [2]])
FUTURE = torch.ones(5, 5).triu(1).bool()


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


def attention():
    return nn.MultiheadAttention(8, 2, batch_first=True)


FAST_PATHS = {
    "plain": (encoder_layer, lambda m, x: m(x)),
    "padding": (encoder_layer, lambda m, x: m(x, src_key_padding_mask=PADDING)),
    "norm first": (
        lambda: encoder_layer(norm_first=True, activation="gelu"),
        lambda m, x: m(x, FUTURE, PADDING),
    ),
    "a stack that inspects its mask": (
        lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        lambda m, x: m(x, -x, tgt_mask=FUTURE),
    ),
    "attention": (attention, lambda m, x: m(x, x, x, PADDING, average_attn_weights=False)),
    "no weights": (attention, lambda m, x: m(x, x, x, attn_mask=FUTURE, need_weights=False)),
}


@pytest.mark.parametrize("name", FAST_PATHS)
@torch.no_grad()
def test_fast_paths_under_torch_compile(name):
    torch.compiler.reset()
    make, call = FAST_PATHS[name]
    model, options = trained(make()), {"fallback": "error"}
    fast = torch.compile(call, backend="fuseline", fullgraph=True, options=options)
    x = torch.randn(2, 5, 8)
    torch.testing.assert_close(fast(model, x), call(model, x))


def clamps_an_overflow():
    def forward(m, x):
        y = m.fc(x)
        if y.dtype == torch.float16 and (torch.isinf(y).any() | y.isnan().any()):
            y = y.clamp(-1000, 1000)
        return y

    return net(forward, fc=nn.Linear(4, 4))


def test_dtype_on_a_model_that_looks_for_an_overflow():
    on_cpu(clamps_an_overflow(), *randn((3, 4)), dtype=torch.float16)[1](*randn((3, 4)))


def test_a_test_for_infinities_is_an_assertion():
    x = torch.randn(3, 4).half()
    with pytest.warns(FuselineWarning, match=r"infinities or NaNs at test_as_written.py:\d+"):
        program, check = on_cpu(clamps_an_overflow().half(), x)
    with pytest.raises(FuselineError, match="assertion"):
        program(x / 0)
    check(x)


UNDER_AUTOCAST = {
    "einsum": lambda m, x: torch.einsum("tc,sc->ts", m.fc(x), x),
    "einsum of floats": lambda m, x: torch.einsum("tc,sc->ts", x, x),
    "tensordot": lambda m, x: torch.tensordot(x, x, ([1], [1])),
    "inner": lambda m, x: torch.inner(x, x),
    "a norm": lambda m, x: F.layer_norm(m.fc(x), [8]).softmax(-1) + x,
    "a join": lambda m, x: torch.cat([m.fc(x), x]),
    "attention": lambda m, x: F.scaled_dot_product_attention(m.fc(x)[None], x[None], x[None]),
    "einsum with it off": lambda m, x: torch.autocast("cpu", enabled=False)(torch.inner)(
        x, m.fc(x).float()
    ),
    "turned off": lambda m, x: torch.autocast("cpu", enabled=False)(m.fc)(m.fc(x).float()),
}


@pytest.mark.parametrize("around", ["forward", "compile"])
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@torch.no_grad()
def test_autocast(name, around):
    region = torch.autocast("cpu", torch.bfloat16)
    model = net(UNDER_AUTOCAST[name], fc=nn.Linear(8, 8))
    options = {"device": "cpu", "fallback": "error", "dynamic_shapes": ({0: N},)}
    if around == "compile":
        program = region(fuseline.compile)(model, randn((6, 8)), **options)
    else:
        inside = net(region(UNDER_AUTOCAST[name]), fc=model.fc)
        program = fuseline.compile(inside, randn((6, 8)), **options)
    x = torch.randn(9, 8)
    actual, eager, exact = program(x), region(model)(x), model(x)
    assert actual.dtype == eager.dtype
    assert (actual - exact).norm() <= 2 * (eager - exact).norm()


@dataclasses.dataclass(frozen=True, slots=True)
class Frame:
    pixels: torch.Tensor
    mask: torch.Tensor | None = None
    gain: float = 2.0


@dataclasses.dataclass
class Clip:
    frames: list[Frame]
    shift: torch.Tensor

    def __post_init__(self):
        self.shift = self.shift + 1
        self.twice = self.shift * 2


def brighten(clip):
    frames = [Frame(x.pixels * x.gain + clip.twice) for x in clip.frames]
    return Clip(frames, clip.shift)


def clip_of(rows, **options):
    return Clip([Frame(torch.randn(rows, 3), **options)], torch.randn(3))


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_dataclasses_go_in_and_come_out(dtype):
    shapes = ([[[{0: N}, None]], None, None],)
    program = fuseline.compile(
        brighten, (clip_of(4),), device="cpu", dtype=dtype, dynamic_shapes=shapes
    )
    assert Clip not in pytree.SUPPORTED_NODES and Frame not in pytree.SUPPORTED_NODES
    clip = clip_of(7)
    actual, eager = program(clip), brighten(clip)
    assert (type(actual), type(actual.frames[0]), actual.frames[0].mask) == (Clip, Frame, None)
    tensors = ((x.frames[0].pixels, x.shift, x.twice) for x in (actual, eager))
    torch.testing.assert_close(*tensors, **({"atol": 2e-2, "rtol": 0} if dtype else {}))
    with pytest.raises(FuselineError, match=r"frames\[0\]\.gain': expected 2.0"):
        program(clip_of(7, gain=3.0))
    with pytest.raises(FuselineError, match=r"mask': expected None"):
        program(clip_of(7, mask=torch.ones(1)))


def test_verify_takes_a_dataclass():
    assert fuseline.verify(brighten, (clip_of(4),), device="cpu").ok


def test_a_model_that_assigns_to_a_field_is_refused():
    def forward(clip):
        clip.shift = -clip.shift
        return clip.shift

    with pytest.raises(FuselineError, match="changes the fields of a Clip"):
        fuseline.compile(forward, (clip_of(4),), device="cpu")


class Boxes:
    def __init__(self, corners, scale):
        self._corners, self.scale = corners, scale

    def scaled(self):
        return self._corners * self.scale


pytree.register_pytree_node(
    Boxes, lambda x: ([x._corners], x.scale), lambda parts, scale: Boxes(*parts, scale)
)


def test_a_registered_pytree_keeps_its_context():
    def forward(boxes):
        return Boxes(boxes.scaled(), 5)

    program = fuseline.compile(forward, (Boxes(torch.randn(3), 2),), device="cpu")
    boxes = Boxes(torch.randn(3), 2)
    assert torch.equal(program(boxes).scaled(), forward(boxes).scaled())
    assert torch.equal(pickle.loads(pickle.dumps(program))(boxes)[0], boxes.scaled())
    with pytest.raises(FuselineError, match="the context 2, got 1 and 3"):
        program(Boxes(torch.randn(3), 3))
    with pytest.raises(FuselineError, match="Boxes, registered as a pytree"):
        program([torch.randn(3)])


def test_a_registered_constant_must_stay_equal():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        gain: int

    pytree.register_constant(Settings)
    x = torch.ones(2)
    program = fuseline.compile(lambda x, by: x * by.gain, (x, Settings(2)), device="cpu")
    assert program(x, Settings(2)).tolist() == [2, 2]
    with pytest.raises(FuselineError, match="Only tensors can change"):
        program(x, Settings(3))


def branches_on_data(m, x):
    return -x if x.sum() > 0 else x


def has_a_wrong_shape(m, x):
    return m.fc(x[:, :3])


def raises_by_itself(m, x):
    raise ValueError("no")


def has_unequal_branches(m, x):
    return torch.cond(x.sum() > 0, lambda x: (x + 1,), lambda x: (x + 1, -x), (x,))


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize(
    "forward", [branches_on_data, has_a_wrong_shape, raises_by_itself, has_unequal_branches]
)
def test_an_error_from_export_names_the_line(forward, dtype, capfd):
    with pytest.raises(FuselineError) as error:
        on_cpu(net(forward, fc=nn.Linear(4, 4)), *randn((2, 4)), dtype=dtype)
    message = str(error.value)
    assert f"{__file__}:{forward.__code__.co_firstlineno + 1}: " in message
    assert "fuseline/compiler" not in message and len(message.splitlines()) < 10
    assert capfd.readouterr() == ("", "")


def test_functions_that_take_a_size_as_a_plain_number():
    def forward(x):
        n, kinds = x.shape[0], ("hann", "hamming", "blackman", "bartlett")
        windows = [getattr(torch, f"{y}_window")(n, z) for y in kinds for z in (False, True)]
        ramps = torch.linspace(-1, x[0], steps=n), torch.linspace(0, 100, n).long()
        return (
            x / math.sqrt(n),
            torch.stack(windows),
            *ramps,
            F.one_hot(input=x.argmax(), num_classes=n + 1),
        )

    program = on_cpu(forward, torch.randn(5), dynamic_shapes=({0: N},))[0]
    for x in randn((1,), (2,), (7,), (20,)):
        torch.testing.assert_close(program(x), forward(x))


def test_a_complex_ramp_keeps_its_imaginary_part_or_is_refused():
    with pytest.raises(FuselineError, match="fixes it at 9"):
        on_cpu(
            lambda x: torch.linspace(0, 3j, x.shape[0]).exp().real,
            torch.ones(9),
            dynamic_shapes=({0: N},),
        )


def test_the_root_of_a_size_as_an_int_still_fixes_it():
    def forward(x):
        return x.view(int(math.sqrt(x.shape[0])), -1).sum(0)

    on_cpu(forward, torch.randn(9), dynamic_shapes=({0: Dim.AUTO(max=20)},))[1](torch.randn(9))
    with pytest.raises(FuselineError, match="fixes it at 9"):
        on_cpu(forward, torch.randn(9), dynamic_shapes=({0: N},))


def test_a_short_time_transform_down_to_one_frame():
    def forward(x):
        return torch.stft(x, 8, 4, window=x.new_ones(8), center=False, return_complex=True).abs()

    shapes = ({1: Dim("n", min=8, max=30)},)
    _, check = on_cpu(forward, torch.randn(2, 20), dynamic_shapes=shapes)
    for n in 8, 11, 12:
        check(torch.randn(2, n))


def test_an_inverse_transform_whose_windows_leave_a_gap():
    def forward(x, window):
        return torch.istft(torch.view_as_complex(x), 8, 6, 6, window)

    x, window = torch.randn(5, 4, 2), torch.ones(6)
    program, check = on_cpu(forward, x, window)
    for call in forward, program:
        with pytest.raises((RuntimeError, FuselineError), match=r"overlap|assertion"):
            call(x, torch.hann_window(6))
    check(x, window)
    with pytest.raises(FuselineError, match="windows to overlap"):
        fuseline.compile(lambda y: forward(y, torch.hann_window(6)), (x,), device="cpu")(x)


def test_a_resize_of_bytes_with_no_exact_kernel_is_left_to_pytorch():
    def forward(x):
        return F.interpolate(x, (4, 4), mode="bicubic")

    image = torch.randint(256, (1, 3, 5, 9), dtype=torch.uint8)
    with pytest.raises(FuselineError, match="upsample_bicubic2d"):
        on_cpu(forward, image, dynamic_shapes=({3: Dim("n", min=2, max=20)},))
