"""`profile` and `explain`."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.special import bessel_j0

import fuseline
from fuseline import Program
from fuseline.debug import step_timer
from fuseline.format.flat import FlatProgram
from tests.cases.case import net, randn
from tests.harness import compiled, home

HOSTILE = "</pre></script><img src=x onerror=document.title='taken'>*/ NAME".replace(".", "_")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(step_timer, "_SECONDS", 0)


def layers():
    inner = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))
    return net(
        lambda m, x: m.norm(m.mlp(x) + m.count.add_(1)),
        mlp=inner,
        norm=nn.LayerNorm(32),
        count=torch.zeros(()),
    )


@pytest.mark.hardware("a real GPU, whose peak speed it measures")
def test_a_profile_counts_the_work_and_changes_nothing(device, tmp_path):
    shapes = ({0: Dim("rows", max=256)},)
    program, check = compiled(layers(), randn((8, 32)), device, dynamic_shapes=shapes)
    profile = program.profile(torch.randn(16, 32, device=home(device)))
    check(torch.randn(3, 32))

    first = next(x for x in profile.dispatches if x.module == "mlp.0" and x.flops > 9999)
    assert first.flops == 2 * 16 * 32 * 64
    assert first.bytes == pytest.approx(4 * (16 * 32 + 32 * 64 + 64 + 16 * 64), rel=0.01)
    assert first.floor > 0 and len(profile.dispatches) == program.report.dispatches
    assert profile.modules[""] == pytest.approx(sum(x.seconds for x in profile.dispatches))
    assert "mlp.0" in str(profile)

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    depths = torch.tensor([{"B": 1, "E": -1}[x["ph"]] for x in events]).cumsum(0)
    assert (depths.min(), depths.max(), depths[-1]) == (0, 3, 0)
    assert [x["ts"] for x in events] == sorted(x["ts"] for x in events)


def test_each_round_starts_from_the_present_state_and_the_given_arguments():
    """From the first state, or with the changes piled up, an index would be out of range."""

    def forward(m, table, position):
        return table[m.row] + table[position.add_(1)]

    model = net(forward, row=torch.tensor([1]))
    model.start = lambda row: model.row.copy_(row) + 0
    model.row += 99
    args = torch.randn(4, 8), torch.tensor([0])
    methods = {"start": (torch.tensor([2]),), "forward": args}
    program = fuseline.compile(model, methods=methods, device="cpu")
    program.methods["start"](torch.tensor([2]))
    assert program.profile(*args).dispatches and args[1] == 0


def test_a_round_starts_anew_where_the_first_step_is_for_another_size():
    def forward(m, x):
        y = x * 2 if x.shape[0] == 1 else x.cumsum(0)
        return m.table[m.row.add_(1)] + y.sum(0)

    model = net(forward, row=torch.tensor([2]), table=torch.randn(4, 8))
    shapes = ({0: torch.export.Dim("rows", min=1, max=4)},)
    program = fuseline.compile(model, (torch.randn(2, 8),), device="cpu", dynamic_shapes=shapes)
    assert all(program.profile(torch.randn(rows, 8)).dispatches for rows in (1, 3))


def test_each_range_of_steps_runs_just_those(monkeypatch):
    """With a clock that counts the calls into PyTorch, a step's time is whether it is one."""
    with pytest.warns(fuseline.FuselineWarning):
        program = fuseline.compile(
            lambda x: bessel_j0(bessel_j0(x + 1).exp()), randn((4,)), device="cpu"
        )
    ticks, plain = [], fuseline.runtime.fallback.host_steps.HostSteps.__call__
    monkeypatch.setattr(
        "fuseline.runtime.fallback.host_steps.HostSteps.__call__",
        lambda *a: ticks.append(plain(*a)),
    )
    monkeypatch.setattr(step_timer, "time", type("Clock", (), {"perf_counter": lambda: len(ticks)}))
    timer = step_timer.StepTimer(program._loaded, *program._loaded.variant["methods"], randn((4,)))
    assert timer.measure(range(4)) == (2, [0, 1, 0, 1])


def test_what_is_merged_or_folded_keeps_its_names(tmp_path):
    pair = net(lambda m, x: m.k(x) * m.v(x), k=nn.Linear(8, 8), v=nn.Linear(8, 8))
    model = nn.Sequential(pair, nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    program = fuseline.compile(model, randn((4, 8)), device="cpu")
    assert program.profile(torch.randn(4, 8)).dispatches[0].module == "0"
    program.explain(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(
        x in page
        for x in ("in 0.k", "in 0.v", "batch_norm.default in 2", 'read by <a href="#step1"')
    )


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)


@pytest.fixture(scope="module")
def hostile():
    """Its module has a name that would be markup, or the end of a comment."""

    def forward(m, x):
        return bessel_j0(getattr(m, HOSTILE)(x).relu().softmax(0)) + 1

    with pytest.warns(fuseline.FuselineWarning):
        return fuseline.build(
            net(forward, **{HOSTILE: nn.Linear(8, 8)}), randn((8, 8)), targets=["cpu"]
        )._flat


def test_the_page_explains_and_names_stay_text(hostile, tmp_path):
    program = Program.from_flat(hostile, "cpu")
    program.profile(torch.randn(8, 8))
    program.explain(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    tags = Tags(page).tags
    assert "img" not in tags and tags.count("script") == 1 and "rect" in tags
    for words in (
        "aten.relu.default",
        "It ends here because",
        "aten.special_bessel_j0",
        "fl::gemm&lt;",
        " µs",
    ):
        assert words in page
    assert not re.search(r"(src|href)=.?http", page)
    sources = (hostile.blobs[x["source"]] for x in hostile.header["variants"][0]["modules"])
    assert all(b"onerror" not in bytes(source) for source in sources)


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium")
def test_2000_dispatches_in_a_browser(hostile, tmp_path):
    header = json.loads(json.dumps(hostile.header))
    steps = header["variants"][0]["methods"][0]["steps"]
    steps *= 2000 // len(steps)
    path = tmp_path / "page.html"
    Program.from_flat(FlatProgram(header, hostile.blobs), "cpu").explain(path)
    typing = "i = document.querySelector('input'); i.value = 'LGAMMA';"
    typing += "i.dispatchEvent(new Event('input'))"
    path.write_text(path.read_text() + f"<script>{typing}</script>")
    options = "--headless", "--no-sandbox", f"--user-data-dir={tmp_path}", "--dump-dom"
    dom = subprocess.check_output([CHROMIUM, *options, f"{path.as_uri()}#step0"], text=True)
    rows = re.findall(r'<details id="step[^>]*>', dom)
    assert len(rows) == len(steps) > 1990 and "<title>Fuseline program</title>" in dom
    assert sum("hidden" not in row for row in rows) == sum(x["kind"] == "host" for x in steps)
    assert re.search(r'<pre data-kernel="0">struct linear', dom)
