"""Each patch of PyTorch's internals: the fault without it, and the cure with it.

A test that fails on a new PyTorch says that the patch has lost its target, or is no longer needed.
"""

import logging
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._export.passes import replace_set_grad_with_hop_pass as set_grad
from torch.export import Dim
from torch.fx import map_arg
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_map

from fuseline import Example
from fuseline.compiler.frontend import torch_patches
from fuseline.compiler.frontend.arguments import origin_of
from fuseline.compiler.frontend.capture import export_model
from fuseline.errors import FuselineError
from tests.cases import CASES
from tests.cases.case import net
from tests.harness import prepare

X = torch.ones(2, 3)


def exported(model, patch=None, *args, **options):
    with patch() if patch else nullcontext(), torch.no_grad():
        return torch.export.export(model, args or (X,), strict=False, **options)


def calls(program):
    return [node for node in program.graph.nodes if node.op == "call_function"]


def test_source_lines():
    def helper(x):
        return x.sin()

    model = net(lambda _, x: helper(x))
    for patch, is_named in ((None, False), (torch_patches.source_lines, True)):
        (sine,) = calls(exported(model, patch))
        assert ("in helper" in sine.meta.get("stack_trace", "")) is is_named


def test_causal_masks():
    layer = nn.TransformerEncoderLayer(3, 1, 4)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()
    with pytest.raises(Exception, match="data-dependent"):
        exported(model, None, X, torch.zeros(2, 2))
    exported(model, torch_patches.causal_masks, X, torch.zeros(2, 2))


def test_unproved_guards_and_guard_lines():
    model = net(lambda _, x: x + 1 if x.shape[1] > 2 else x)
    shapes = ({1: Dim("n", max=9)},)
    with pytest.raises(Exception, match="Constraints violated"):
        exported(model, dynamic_shapes=shapes)
    for patch, is_named in ((nullcontext, False), (torch_patches.guard_lines, True)):
        with patch():
            program = exported(model, torch_patches.unproved_guards, dynamic_shapes=shapes)
        (guard,) = calls(program)[-1].meta["val"].fake_mode.shape_env.guards
        assert ("test_torch_patches.py" in str(guard.sloc.maybe_user_loc)) is is_named


def test_symbolic_len():
    model, shapes = net(lambda _, x: x / len(x)), ({0: Dim.AUTO},)
    for patch, is_dynamic in ((None, False), (torch_patches.symbolic_len, True)):
        program = exported(model, patch, dynamic_shapes=shapes)
        assert bool(program.range_constraints) is is_dynamic


@pytest.mark.parametrize(
    ("cure", "function"),
    [
        (torch_patches.symbolic_sqrt, lambda n: X * math.sqrt(n)),
        (torch_patches.symbolic_lengths, lambda n: torch.linspace(0, 1, n)),
    ],
)
def test_sizes_as_plain_numbers(cure, function):
    model, shapes = net(lambda _, x: function(x.shape[0])), ({0: Dim.AUTO},)
    for patch, is_dynamic in ((None, False), (cure, True)):
        program = exported(model, patch, X.clone(), dynamic_shapes=shapes)
        assert bool(program.range_constraints) is is_dynamic


def test_single_frames():
    model = net(
        lambda _, x: torch.stft(x, 8, 4, None, X[0, :1].repeat(8), False, return_complex=True)
    )
    options = {"dynamic_shapes": ({1: Dim.AUTO},)}
    with pytest.raises(RuntimeError, match="modify sizes"):
        exported(model, None, torch.ones(2, 11), **options)
    exported(model, torch_patches.single_frames, torch.ones(2, 11), **options)


def test_idle_casts():
    def model():
        return net(lambda m, x: m.layer.to(x.dtype)(x), layer=nn.Linear(3, 3))

    with pytest.raises(RuntimeError, match="swap"):
        exported(model())
    exported(model(), torch_patches.idle_casts)


def test_decided_comparisons():
    model, shapes = net(lambda _, x: x.sum(0, keepdim=x.shape[0] > 1)), ({0: Dim.AUTO},)
    with pytest.raises(TypeError, match="SymBool"):
        exported(model, dynamic_shapes=shapes)
    assert exported(
        model, torch_patches.decided_comparisons, dynamic_shapes=shapes
    ).range_constraints


def test_symbolic_max_pool():
    for patch, is_dynamic in ((None, False), (torch_patches.symbolic_max_pool, True)):
        program = exported(
            nn.MaxPool1d(2), patch, torch.ones(2, 9), dynamic_shapes=({1: Dim.AUTO},)
        )
        assert bool(program.range_constraints) is is_dynamic


def test_symbolic_draws():
    generator, shapes = torch.Generator(), ({0: Dim.AUTO},)
    model = net(lambda _, x: torch.randn(x.shape, generator=generator))
    with pytest.raises(RuntimeError, match="concrete integers"):
        exported(model, dynamic_shapes=shapes)
    assert exported(model, torch_patches.symbolic_draws, dynamic_shapes=shapes).range_constraints


def test_quiet_failures(capsys):
    for patch, is_dumped in ((None, True), (torch_patches.quiet_failures, False)):
        with pytest.raises(Exception, match="data-dependent"):
            exported(net(lambda _, x: x if x.sum() > 0 else -x), patch)
        assert ("def forward" in capsys.readouterr().err) is is_dumped


def test_recurrent_layers():
    x, shapes = torch.ones(5, 2, 3), ({0: Dim.AUTO},)
    for patch, is_free in ((None, False), (torch_patches.recurrent_layers, True)):
        program = exported(nn.GRU(3, 4), patch, x, dynamic_shapes=shapes)
        assert bool(program.range_constraints) is is_free


def test_data_assignment():
    def forward(m, x):
        m.total.data = m.total + x
        return x * 1

    lossy = exported(net(forward, total=X.clone())).run_decompositions({})
    assert not lossy.graph_signature.buffers_to_mutate
    with pytest.raises(FuselineError, match=r"x\.data = y"):
        exported(net(forward, total=X.clone()), torch_patches.data_assignment)


def test_validated_distributions():
    model = net(lambda _, x: torch.distributions.Normal(x, x, validate_args=True).log_prob(x))
    with pytest.raises(RuntimeError, match="data-dependent"):
        exported(model)
    assert "_assert_async" in str(exported(model, torch_patches.validated_distributions).graph)


def test_real_arithmetic():
    for patch, after in ((None, 1), (torch_patches.real_arithmetic, 0)):
        count = torch.zeros(())
        exported(net(lambda _, x, count=count: x + count.add_(1)), patch)
        assert count.item() == after


def test_builtins_of_export():
    x = torch.ones((), device="meta")
    with pytest.raises(RuntimeError, match="meta"):
        max(x, 0)
    with torch_patches.builtins_of_export():
        assert max(x, 0).is_meta


def test_own_attributes():
    for patch, is_kept in ((None, False), (torch_patches.own_attributes, True)):
        model = nn.ReLU()
        model.log = log = []
        exported(model, patch)
        assert (model.log is log) is is_kept


@pytest.mark.parametrize("method", ["contiguous", "is_contiguous", "stride"])
def test_layout_question(method):
    model, asked = net(lambda _, x: (getattr(x, method)(), x + 1)[1]), []
    assert len(calls(exported(model))) == 1

    def answer(x, y, frame):
        asked.append((tuple(x.shape), frame.f_code.co_filename))
        return y

    exported(model, lambda: torch_patches.layout_question(method, answer))
    assert asked == [((2, 3), __file__)]


def test_size_conditions():
    model = net(lambda _, x: x * 2 if x.shape[0] == 1 else x * 3)
    with torch_patches.size_conditions() as asked:
        program = exported(model, dynamic_shapes=[{0: Dim("rows", min=1, max=8)}])
    assert not program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond)
    assert [str(x.node.expr)[:3] for x in asked] == ["Eq("]


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_lstm_states():
    program = exported(nn.LSTM(3, 4), torch_patches.lstm_states, torch.ones(5, 2, 3))
    results = program.graph.output_node().args[0]
    assert [tuple(x.meta["val"].shape) for x in results] == [(5, 2, 4), (1, 2, 4), (1, 2, 4)]


def test_silenced(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.export"), "handlers", [caplog.handler])
    (path := tmp_path / "model.pt2").write_bytes(b"not an archive")
    for quiet in (True, False):
        with (
            torch_patches.silenced("torch.export") if quiet else nullcontext(),
            pytest.raises(Exception, match="zip"),
        ):
            torch.export.load(path)
        assert bool(caplog.records) is not quiet


def test_a_patch_is_undone_after_an_error():
    before = dict(vars(torch.Tensor))
    with pytest.raises(ZeroDivisionError), torch_patches.for_export():
        _ = 1 / 0
    assert vars(torch.Tensor) == before


def described(exported):
    """All of a graph that the importer reads, with which results share memory."""
    memories = {}

    def example(x):
        if not isinstance(x, torch.Tensor):
            return repr(x)
        memory = memories.setdefault(x.untyped_storage()._cdata, len(memories))
        return repr((x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), memory))

    numbers = {node: n for n, node in enumerate(exported.program.graph.nodes)}
    return [
        (
            map_arg((x.args, x.kwargs), numbers.get),
            origin_of(x),
            tree_map(example, x.meta.get("val")),
        )
        for x in numbers
    ]


@pytest.mark.parametrize(
    "case",
    [x for x in CASES if x.name.startswith(("models", "state")) and x.name.endswith("float32")],
    ids=lambda x: x.name,
)
def test_repeated_operators_leave_the_graph_as_it_was(case, monkeypatch):
    (model, args, kwargs), options = prepare(case, case.example(), "cpu")
    examples = {"forward": Example(args, kwargs, options["dynamic_shapes"])}
    fast = export_model(model, examples, options["dtype"]).methods["forward"].general
    monkeypatch.setattr(torch_patches, "repeated_operators", nullcontext)
    plain = export_model(model, examples, options["dtype"]).methods["forward"].general
    assert described(fast) == described(plain)


def test_repeated_operators_are_worked_out_once(monkeypatch):
    model, ran, plain = nn.Sequential(*[nn.Linear(3, 3)] * 5), [], proxy_tensor.proxy_call
    monkeypatch.setattr(proxy_tensor, "proxy_call", lambda *x: ran.append(x[1]) or plain(*x))
    for patch, count in ((None, 5), (torch_patches.repeated_operators, 1)):
        ran.clear()
        assert len(calls(exported(model, patch))) == 5
        assert ran.count(torch.ops.aten.linear.default) == count


def test_a_write_through_a_repeated_view_is_seen_in_its_base():
    def forward(_, x):
        first, second = x * 2, x * 3
        first.view(-1)
        before = second._version
        second.view(-1).add_(1)
        assert second._version > before
        return second

    program = exported(net(forward), torch_patches.repeated_operators)
    assert torch.equal(program.module()(X), X * 4)


def test_idle_no_grad(monkeypatch):
    model, splits, plain = net(torch.no_grad()(lambda _, x: x + 1)), [], set_grad.sequential_split
    monkeypatch.setattr(set_grad, "sequential_split", lambda *x: splits.append(1) or plain(*x))
    for patch, is_split in ((None, True), (torch_patches.idle_no_grad, False)):
        splits.clear()
        assert len(calls(exported(model, patch))) == 1
        assert bool(splits) is is_split


def test_unwritten_code(monkeypatch):
    written, plain = [], torch.fx.Graph.python_code
    monkeypatch.setattr(
        torch.fx.Graph, "python_code", lambda *x, **y: written.append(1) or plain(*x, **y)
    )
    exported(nn.ReLU())
    usual = len(written)
    exported(nn.ReLU(), torch_patches.unwritten_code)
    assert len(written) - usual < usual


def test_value_reader():
    held, read = torch.tensor(2.0), []
    model = net(lambda _, x: x * held.item())
    assert [str(x.target) for x in calls(exported(model))] == ["aten.mul.Tensor"]
    exported(model, lambda: torch_patches.value_reader("item", read.append))
    assert set(map(id, read)) == {id(held)}
