"""Each patch of PyTorch's internals: the fault without it, and the cure with it.

A test that fails on a new PyTorch says that the patch has lost its target, or is no longer needed.
"""

import logging
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.export import Dim

from fuseline.compiler.frontend import torch_patches
from fuseline.errors import FuselineError
from tests.cases.case import net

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


def test_data_assignment():
    def forward(m, x):
        m.total.data = m.total + x
        return x * 1

    lossy = exported(net(forward, total=X.clone())).run_decompositions({})
    assert not lossy.graph_signature.buffers_to_mutate
    with pytest.raises(FuselineError, match=r"x\.data = y"):
        exported(net(forward, total=X.clone()), torch_patches.data_assignment)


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
