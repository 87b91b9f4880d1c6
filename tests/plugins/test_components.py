"""What kernels, backends and steps can do, and what is said when they do it wrongly."""

import pytest
import torch
from torch import nn

import fuseline
from fuseline import FuselineError, FuselineWarning
from fuseline.testing import check_kernel
from tests.cases.case import net, randn
from tests.harness import compiled

# Its reference is off by 100, so that a result shows whether it was used.
MARKED = """
@fuseline.kernel(infer_transform=op.add(op.mul(op.sin("x"), "gain"), "y"), operators="aten::elu")
class Marked:
    gain: float = 1.0
    alpha: float = 1.0
    def check(self, x, y=None):
        return "too wide" if x.shape[0] > 8 else None
    def reference(self, x, y=None):
        return x * 0 + 100 + self.gain + self.alpha
"""


def test_what_a_pattern_matches(source):
    source(MARKED, kernels="Marked")

    def forward(x, y, wide):
        shared = x.sin() * 2
        found = y + (x.sin().float() * 3), x.sin().mul_(4).add_(x), torch.ops.aten.elu(x, 5.0)
        others = shared + y, shared, x.sin() * y + y, torch.add(x.sin() * 2, y, alpha=2)
        return found, (*others, torch.ops.aten.elu(x, 1.0, 2.0), wide.sin() * 2 + wide)

    args = randn((4,), (4,), (9,))
    found, others = fuseline.compile(forward, args, device="cpu", fallback="error")(*args)
    assert [x[0] for x in found] == [104, 105, 106]
    torch.testing.assert_close(others, forward(*args)[1])


def test_a_kernel_declines_what_it_would_get_wrong(source, monkeypatch, capsys):
    text = """
    from fuseline.plugin_helpers import Literal
    @fuseline.kernel(operators="aten::clamp")
    class Clamp:
        min: float = 0.0
        max: float | None = 6.0
        def reference(self, x):
            return x.clamp(self.min, self.max)
    @fuseline.kernel(infer_transform=op.reciprocal(op.mul("x", "gain")))
    class Inverse:
        gain: float
        def reference(self, x):
            return 1 / (x * self.gain)
    @fuseline.kernel(infer_transform=op.gelu("x", approximate=Literal("tanh")))
    class Gelu:
        def reference(self, x):
            return torch.nn.functional.gelu(x, approximate="tanh")
    """
    source(text, kernels="Clamp Inverse Gelu")
    monkeypatch.setenv("FUSELINE_DEBUG", "1")

    def forward(x, n):
        zeros = (x * 0.0).reciprocal(), (x * -0.0).reciprocal()
        gelus = [nn.functional.gelu(x, approximate=how) for how in ("none", "tanh")]
        return x.clamp(max=0.5), (x * 9).clamp(min=1), n.clamp(0, 2**40), zeros, gelus

    args = torch.randn(24), torch.tensor([2**24 + 1])
    compiled(forward, args, "cpu")[1](*args)
    said = capsys.readouterr().err
    assert "None is not a float" in said and "int64[1], float32[1]" in said
    assert said.count("= Custom(") == 4 * said.count("== after")


def test_a_function_is_traced_anew_at_each_compile():
    gain = [0]

    def scaled(x):
        return x * gain[0]

    @fuseline.step
    def scale(graph, config):
        return graph.rewrite(lambda x: graph.call(scaled, x) if x in graph.inputs else None)

    for gain[0] in (2, 3):
        x = torch.ones(2)
        assert fuseline.compile(torch.abs, (x,), device="cpu", steps=[scale])(x)[0] == gain[0]


MATMUL = """
class Naive:
    def applies(self, node):
        return node.shape[2] == 5
    def launch(self, node):
        (batches, rows, columns), depth = node.shape, node.inputs[0].shape[2]
        source = '''
        if (worker > 0) return;
        float sum = first(bias, block_x);
        for (int k = 0; k < depth; ++k) sum += a[block_y * depth + k] * b[block_x * depth + k];
        out.store(block_y * columns + block_x, sum + 100);
        '''
        header = "template <class P> FL_INLINE float first(P NAME, int64_t i) { return NAME[i]; }"
        sizes = {'columns': columns, 'depth': depth}
        return Launch(source, (columns, rows, batches), parameters=sizes, header=header)

for name in ("cpp", "cuda", "metal"):
    register = fuseline.backend(target_kernel="Matmul", language=name)
    globals()[name] = register(type(name, (Naive,), {}))
"""


def test_a_backend_replaces_ours_where_it_applies(source, device):
    source(MATMUL, backends="cpp cuda metal")
    model = net(lambda m, x: (-m.five(x), m.six(x + 1)), five=nn.Linear(3, 5), six=nn.Linear(3, 6))
    x = torch.randn(4, 3)
    five, six = fuseline.compile(model, (x,), device=device)(x)
    torch.testing.assert_close((five + 100, six), model(x), rtol=0, atol=1e-4)


def test_a_wrong_backend_fails_its_check_and_cannot_win(source, device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "cache"))  # with no earlier winner
    source(MATMUL, backends="cpp cuda metal")
    with pytest.raises(FuselineError, match="result of 'project:cpp' has relative error"):
        check_kernel("Matmul", randn((1, 4, 3), (1, 5, 3), (5,)))
    with pytest.warns(FuselineWarning, match="cannot win"):
        compiled(nn.Linear(3, 5), randn((4, 3)), device, tune=True)[1](torch.randn(4, 3))


def test_an_element_that_is_never_stored_fails_the_check(source):
    text = """
    @fuseline.kernel
    class Zero:
        def reference(self, x):
            return x * 0
    @fuseline.backend(target_kernel="Zero", language="cpp")
    class Lazy:
        def launch(self, node):
            return Launch("if (block_x) out.store(block_x, 0);", node.shape)
    """
    source(text, kernels="Zero", backends="Lazy")
    with pytest.raises(FuselineError, match="result of 'project:Lazy'"):
        check_kernel("Zero", randn((4,)))


def test_tuning_takes_the_fastest_and_remembers_it(source, tmp_path, monkeypatch):
    text = """
    @fuseline.kernel(operators="aten::neg")
    class Neg:
        def reference(self, x):
            return -x
    class Plain:
        def launch(self, node):
            return Launch(f"out.store(block_x, -x[block_x]);  // {type(self).__name__}", node.shape)
    register = fuseline.backend(target_kernel="Neg", language="cpp")
    Slow, Quick = (register(type(name, (Plain,), {})) for name in ("Slow", "Quick"))
    """
    source(text, kernels="Neg", backends="Slow Quick")
    monkeypatch.setenv("FUSELINE_CACHE_DIR", str(tmp_path / "cache"))
    seconds = {"project:Slow": 3, "project:Quick": 1, "reference": 2}
    monkeypatch.setattr(
        "fuseline.compiler.tuning.autotuner.Autotuner.seconds",
        lambda _, entered: {x: seconds.pop(x.name) for x in entered},
    )
    for tune, winner in ((False, b"// Slow"), (True, b"// Quick"), (True, b"// Quick")):
        fuseline.build(torch.neg, randn((4,)), targets=["cpu"], tune=tune).save("model.fuse")
        assert winner in (tmp_path / "model.fuse").read_bytes()
    assert not seconds


def test_no_dispatch_and_a_reference_that_does_not_export(source):
    text = """
    @fuseline.kernel(operators="aten::relu")
    class Same:
        def reference(self, x):
            return x.clone()
    @fuseline.backend(target_kernel="Same", language="cpp")
    class Free:
        def launch(self, node):
            return node.inputs[0]
    @fuseline.kernel(operators="aten::cumsum")
    class ByNumpy:
        dim: int = 0
        def reference(self, x):
            return x.new_tensor(x.numpy().cumsum(self.dim)) if x.sum() > 0 else x
    """
    source(text, kernels="Same ByNumpy", backends="Free")
    x = torch.rand(3, 4)
    assert fuseline.compile(lambda x: (x - 9).relu() + 1, (x,), device="cpu").report.dispatches == 1
    with pytest.warns(FuselineWarning, match="project:ByNumpy|ByNumpy does not compile"):
        compiled(lambda x: x.cumsum(1) * 2, (x,), "cpu")[1](x)


def test_a_broken_plugin_does_not_stop_a_compile(source):
    source("import absent_library", kernels="Broken")
    with pytest.warns(FuselineWarning, match="absent_library"):
        compiled(torch.neg, randn((3,)), "cpu")[1](torch.randn(3))


def test_steps_compose_in_their_order(source):
    text = """
    def scaling(name, **place):
        def run(graph, config):
            last, n = graph.outputs[0], config.get(f"{name}.digit", 0)
            append = lambda y: y * 10 + n
            return graph.rewrite(lambda x: graph.call(append, x) if x == last else None)
        return fuseline.step(name=name, **place)(run)
    a, b = (scaling(name, after="fold_affine_into_weights") for name in "ab")
    c, d = scaling("c", before="a"), scaling("d")
    """
    source(text, steps="a b c d")

    @fuseline.step
    def twice(graph, config):
        return fuseline.get_step("d")(graph, config)

    options = {f"{name}.digit": n + 1 for n, name in enumerate("abcd")}
    x, steps = torch.zeros(2), ["d", "c", "a", "b", twice]
    program = fuseline.compile(torch.abs, (x,), device="cpu", steps=steps, options=options)
    assert program(x)[0] == 31244
    with pytest.raises(FuselineError, match="'project:c' goes beside 'project:a'"):
        fuseline.compile(torch.abs, (x,), steps=["c"])
    with pytest.raises(FuselineError, match=r"option 'a.digits'. Did you mean 'a.digit'"):
        fuseline.compile(torch.abs, (x,), steps=["a"], options={"a.digits": 1})


def foreign_input(graph, _config, kept=[]):  # noqa: B006
    kept.append(graph.inputs[0])
    return graph.rewrite(lambda node: kept[0] if node in graph.outputs else None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda graph, config: None, "must return its graph"),
        (lambda graph, config: 1 / 0, "ZeroDivisionError"),
        (lambda graph, config: graph.rewrite(lambda x: graph.call(torch.sum, x)), "replaced by"),
        (lambda g, _: g.rewrite(lambda x: g.call(torch.add, x, g.outputs[0])), "depends on itself"),
        (lambda g, _: g.call(fuseline.get_kernel("Matmul")(), *g.inputs * 2), "takes a"),
        (foreign_input, "left an invalid graph"),
    ],
)
def test_a_step_that_goes_wrong_is_named(function, message):
    steps = [fuseline.step(name="mine")(function)]
    with pytest.raises(FuselineError, match=f"'mine' .*{message}"):
        for _ in range(2):
            fuseline.build(torch.neg, randn((3,)), targets=["metal"], steps=steps)
