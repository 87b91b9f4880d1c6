"""Weights that a model has as codes keep their values and their size in a program."""

import copy

import pytest
import torch
from torch import nn

import fuseline
from fuseline.compiler.backends.cuda import few_rows
from fuseline.compiler.frontend.quantized_weights import QuantizedWeight, attach
from fuseline.compiler.ops.codes import CODES
from tests.cases.case import FLOATS, net
from tests.harness import Oracle, assert_same_bits, convert, convert_model, home
from tests.test_experts import mixture

COLUMNS = 24


def codes(bits, *shape):
    return torch.randint(1 << bits, shape, dtype=torch.uint8)


def scales(shape, group, size, dtype=torch.float16):
    return (torch.randn(*shape[:-1], -(-shape[-1] // group)) * size).to(dtype)


def with_zeros(bits, group, dtype=torch.float16):
    def make(*shape):
        own = scales(shape, group, 0.1 / 2**bits, dtype)
        return QuantizedWeight(codes(bits, *shape), bits, group, own, codes(bits, *own.shape))

    return make


def centred(bits, group, dtype=torch.float16):
    def make(*shape):
        own = scales(shape, group, 0.1 / 2**bits, dtype)
        return QuantizedWeight(codes(bits, *shape), bits, group, own, 1 << bits - 1)

    return make


def with_offsets(*shape):
    own, offsets = (scales(shape, 32, size) for size in (0.002, 0.03))
    return QuantizedWeight(codes(5, *shape), 5, 32, own, offsets=offsets)


def with_factors(bits, group, zero):
    """The factors include subnormals."""

    def make(*shape):
        small = [scales(shape, group, 30, torch.int8) for _ in range(1 if zero else 2)]
        factors = tuple(scales(shape, 256, 1e-4) for _ in small)
        return QuantizedWeight(
            codes(bits, *shape), bits, group, small[0], zero, *small[1:], factors=factors
        )

    return make


def fp8(group):
    def make(*shape):
        every = torch.where((own := codes(8, *shape)) & 127 == 127, 0, own)
        own_scales = scales(shape, group, 1e-3, torch.float32)
        return QuantizedWeight(every.view(torch.float8_e4m3fn), 8, group, own_scales)

    return make


# How to make it, its depth, and its bits for each weight.
KINDS = {
    "awq": (with_zeros(4, 128), 256, 4.25),
    "int4 by rows": (centred(4, 200, torch.bfloat16), 200, 5.44),
    "int8 with zeros": (with_zeros(8, 64, torch.bfloat16), 192, 8.5),
    "int4 with wide scales": (with_zeros(4, 16, torch.float32), 128, 8),
    "q4_0": (centred(4, 32), 256, 4.5),
    "q5_0": (centred(5, 32), 192, 6.5),
    "q5_1": (with_offsets, 128, 7),
    "q8_0": (centred(8, 32), 128, 8.5),
    "q2_k": (with_factors(2, 16, 0), 256, 5.25),
    "q4_k": (with_factors(4, 32, 0), 512, 4.75),
    "q6_k": (with_factors(6, 16, 32), 256, 6.75),
    "fp8 in blocks": (fp8(128), 320, 8.3),
    "fp8 in groups": (fp8(32), 128, 9),
}


def values_of(weight):
    """Of a `QuantizedWeight`, by its definition."""

    def spread(x, width):
        return x.float().repeat_interleave(width, -1)[..., : weight.codes.shape[-1]]

    zeros = (
        spread(weight.zeros, weight.group)
        if isinstance(weight.zeros, torch.Tensor)
        else weight.zeros
    )
    given = [spread(x, weight.group) for x in (weight.scales, weight.offsets) if x is not None]
    if weight.factors:
        given = [x * spread(y, 256) for x, y in zip(given, weight.factors, strict=True)]
    return sum(given[1:], (weight.codes.float() - zeros) * given[0])


def both(model, given, dtype):
    """Its twin with plain weights, and itself with codes. `given` has the names that share each."""
    plain = copy.deepcopy(model.to(dtype))
    for names, weight in given.items():
        places = [name.rpartition(".")[::2] for name in names.split()]
        attach([(model.get_submodule(x), name) for x, name in places], weight, dtype)
        for x, name in places:
            setattr(plain.get_submodule(x), name, nn.Parameter(values_of(weight).to(dtype)))
    return plain, model


def whole(*shape):
    """Activations that the CPU's rounding leaves as they are."""
    return torch.randint(-100, 100, shape) / 64


def in_each_type():
    """The kinds take turns with the types, and the other pairs are exhaustive."""
    for n, kind in enumerate(KINDS):
        for m, dtype in enumerate(FLOATS):
            yield pytest.param(kind, dtype, marks=[] if m == n % 3 else pytest.mark.exhaustive)


@pytest.mark.parametrize(("kind", "dtype"), [*in_each_type()], ids=str)
@torch.no_grad()
def test_products_and_a_tied_embedding(device, kind, dtype):
    def forward(m, ids, *inputs):
        return m.table(ids), *map(m.head, inputs)

    make, depth, _ = KINDS[kind]
    model = net(forward, table=nn.Embedding(COLUMNS, depth), head=nn.Linear(depth, COLUMNS))
    plain, model = both(model, {"table.weight head.weight": make(COLUMNS, depth)}, dtype)
    inputs = torch.arange(COLUMNS), *(whole(rows, depth).to(dtype) for rows in (1, 40))
    args = convert(inputs, device)
    program = fuseline.compile(convert_model(model, device), args, device=device)
    table = Oracle(plain, device).check(program, *args)["returned"][0]
    assert_same_bits(model.table.weight, plain.table.weight)
    assert table.equal(plain.table.weight.to(home(device)))
    assert program.report.weight_bytes < 1.25 * depth * COLUMNS * KINDS[kind][2] / 8 + 512


@pytest.mark.parametrize("kind", ["awq", "int8 with zeros"])
@torch.no_grad()
def test_infinities_among_a_few_rows(device, kind):
    make, depth, _ = KINDS[kind]
    model = net(lambda m, *inputs: [*map(m.layer, inputs)], layer=nn.Linear(depth, 40))
    plain, model = both(model, {"layer.weight": make(40, depth)}, torch.bfloat16)
    x = whole(10, depth).bfloat16()
    x[0, 3], x[9, 5], x[9, -1], x[4, 70] = torch.inf, -torch.inf, torch.inf, torch.nan
    args = convert((x[:1].clone(), x), device)
    program = fuseline.compile(convert_model(model, device), args, device=device)
    assert Oracle(plain, device).check(program, *args)["returned"][0].isinf().any()


@pytest.mark.cuda
@pytest.mark.parametrize(("columns", "depth", "rows"), [(1000, 256, 10), (72, 2432, 16)])
@torch.no_grad()
def test_infinities_in_a_block_of_many_tiles(monkeypatch, columns, depth, rows):
    usual = few_rows.few_rows_tiling
    monkeypatch.setattr(few_rows, "few_rows_tiling", lambda arch, _, *rest: usual(arch, 1, *rest))
    monkeypatch.setattr("fuseline.compiler.cache.key_of", lambda *_: None)
    model = net(lambda m, x: m.layer(x), layer=nn.Linear(depth, columns))
    plain, model = both(model, {"layer.weight": KINDS["awq"][0](columns, depth)}, torch.bfloat16)
    x = whole(rows, depth).bfloat16()
    x[0, 3], x[-1, -1] = torch.inf, -torch.inf
    args = convert((x,), "cuda")
    program = fuseline.compile(convert_model(model, "cuda"), args, device="cuda")
    assert Oracle(plain, "cuda").check(program, *args)["returned"][0].isinf().any()


@pytest.mark.parametrize("kind", KINDS)
def test_sizes(kind):
    make, depth, bits = KINDS[kind]
    attach([(layer := nn.Linear(depth, 10, bias=False), "weight")], make(10, depth), torch.float32)
    assert sum(x.nbytes for x in layer.parameters()) * 8 / (10 * depth) == pytest.approx(bits)


@torch.no_grad()
def test_siblings_of_one_format_are_one_product():
    layers = {x: nn.Linear(256, 16, bias=x != "k") for x in "qkv"}
    model, x = net(lambda m, x: (m.q(x), m.k(x), m.v(x)), **layers), whole(3, 256)
    kinds = {"q": "q4_k", "k": "q4_k", "v": "q6_k"}
    given = {f"{name}.weight": KINDS[kind][0](16, 256) for name, kind in kinds.items()}
    plain, model = both(model, given, torch.float32)
    program = fuseline.compile(model, (x,), device="cpu")
    Oracle(plain, "cpu").check(program, x)
    assert program.report.weight_formats == {"int4": 1, "int6": 1}


@pytest.mark.filterwarnings("error::fuseline.FuselineWarning")
@torch.no_grad()
def test_another_dtype_keeps_the_codes():
    given = {"0.weight": KINDS["awq"][0](16, 256)}
    plain, model = both(nn.Sequential(nn.Linear(256, 16)), given, torch.float32)
    program = fuseline.compile(model, (x := whole(3, 256),), device="cpu", dtype=torch.float16)
    Oracle(plain, "cpu", torch.float16).check(program, x)
    assert program.report.weight_formats == {"int4": 1} and model[0].weight.dtype is torch.float32


@pytest.mark.parametrize(("kind", "tokens"), [("awq", 2), ("q6_k", 9), ("fp8 in blocks", 9)])
@torch.no_grad()
def test_experts(device, kind, tokens):
    experts = mixture(hidden_size=256, moe_intermediate_size=256).experts
    given = {name: KINDS[kind][0](*x.shape) for name, x in experts.named_parameters()}
    plain, model = both(experts, given, torch.float16)
    shares = torch.rand(tokens, 2).half()
    args = convert(
        (whole(tokens, 256).half(), torch.rand(tokens, 6).topk(2).indices, shares), device
    )
    program = fuseline.compile(convert_model(model, device), args, device=device)
    Oracle(plain, device).check(program, *args)
    assert program.report.weight_bytes < 0.55 * sum(x.nbytes for x in plain.parameters())


@torch.no_grad()
def test_any_other_reader_gets_the_values():
    def forward(m, x):
        return x @ m.a.weight[:, :64], x[:, :8] * m.b.weight.sum(1)

    model, x = net(forward, a=nn.Linear(128, 16), b=nn.Linear(128, 8)), torch.randn(5, 16)
    make = KINDS["q4_0"][0]
    plain, model = both(model, {"a.weight": make(16, 128), "b.weight": make(8, 128)}, torch.float32)
    with pytest.warns(fuseline.FuselineWarning, match="'[ab]' is stored unpacked"):
        Oracle(plain, "cpu").check(fuseline.compile(model, (x,), device="cpu"), x)


@pytest.mark.parametrize(
    ("kind", "quantize"), [("awq", "int8"), ("awq", "fp8"), ("fp8 in blocks", "int4")]
)
def test_it_is_not_quantised_again(kind, quantize):
    attach([(layer := nn.Linear(128, 8), "weight")], KINDS[kind][0](8, 128), torch.float32)
    with pytest.raises(fuseline.FuselineError, match="already: leave quantize out"):
        fuseline.compile(layer, (whole(2, 128),), device="cpu", quantize=quantize)


def test_fp8_rounds_as_pytorch_does():
    every = torch.arange(1 << 16).short().view(torch.float16).float().nan_to_num(0).clamp(-448, 448)
    assert CODES["fp8"].round(every.clone()).equal(every.to(torch.float8_e4m3fn).float())


def test_what_no_format_holds_is_refused():
    layer, nan = nn.Linear(96, 1), torch.full((1, 96), torch.nan).to(torch.float8_e4m3fn)
    with pytest.raises(fuseline.FuselineError, match="group of 24"):
        attach([(layer, "weight")], centred(4, 24)(1, 96), torch.float32)
    with pytest.raises(fuseline.FuselineError, match="NaN"):
        attach([(layer, "weight")], QuantizedWeight(nan, 8, 96, torch.ones(1, 1)), torch.float32)
