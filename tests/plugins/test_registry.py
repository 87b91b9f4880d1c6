"""Sources, names, and what is said when they are wrong."""

import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fuseline
from fuseline import FuselineError, FuselineWarning
from fuseline.cli.app import app
from tests.harness import run_python


def step(name, mark=None):
    return f"@fuseline.step\ndef {name}(graph, config):\n    return {mark!r}\n"


def test_listing_imports_no_component_and_no_torch(source):
    source("raise SystemExit", kernels="A", steps="b", backends="C")
    script = """
import sys
before = list(sys.path)
import fuseline
print(*fuseline.list_kernels("project"), *fuseline.list_backends()[-1:], fuseline.list_steps()[0])
print(sys.path == before, [x for x in sys.modules if x in ("torch", "numpy") or "parts" in x])
"""
    assert run_python("-c", script).splitlines() == [
        "project:A project:C fuseline:merge_common_subexpressions",
        "True []",
    ]


def test_every_source_in_order_with_the_same_names(source, tmp_path, monkeypatch):
    places = {"project": "plugins", "user": "home/.fuseline/plugins", "team": "a/plugins"}
    for name, folder in (places | {"wheel": "site/in_a_wheel"}).items():
        source(step("same", name), folder, steps="same")
    (tmp_path / "fuseline_config.yaml").write_text("plugin_sources:\n  team: a/plugins\n")
    (info := tmp_path / "site/in_a_wheel-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: in-a-wheel\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fuseline.plugins]\nwheel = in_a_wheel\n")
    monkeypatch.syspath_prepend(tmp_path / "site")

    names = fuseline.list_steps()[-4:]
    assert names == ["project:same", "user:same", "team:same", "wheel:same"]
    assert [fuseline.get_step(x)(0, 0) for x in names] == ["project", "user", "team", "wheel"]
    assert fuseline.get_step("same")(0, 0) == "project"
    package = sys.modules["in_a_wheel"]
    assert (dir(package), package.same) == (["same"], fuseline.get_step("wheel:same"))


@pytest.mark.parametrize(
    ("encoding", "newline", "path"),
    [("utf-8", "\n", "../home/é x"), ("utf-8-sig", "\r\n", "~/é x"), ("utf-16", "\r\n", "~/é x")],
)
def test_the_configuration_reads_the_same(source, tmp_path, monkeypatch, encoding, newline, path):
    source(step("mine", "team"), "home/é x", steps="mine")
    source(step("mine", "project"), "work/deep/plugins", steps="mine")
    text = f"plugin_sources:\n  2024: {path}\ndefault_source: 2024\n"
    (tmp_path / "work/fuseline_config.yaml").write_text(text, encoding, newline=newline)
    monkeypatch.chdir(tmp_path / "work/deep")
    assert fuseline.get_step("mine")(0, 0) == "team"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plugin_source: {}", "unknown key 'plugin_source'. Did you mean 'plugin_sources'"),
        ("plugin_sources: [a]", "a path for each name"),
        ("plugin_sources: {a: x, a: y}", "'a' twice"),
        ("plugin_sources: {user: x}", "cannot be named 'user'"),
        ("default_source: fuselin", "no source 'fuselin'. Did you mean 'fuseline'"),
        ("a: [", "not YAML"),
    ],
)
def test_a_wrong_configuration(source, text, message):
    Path("fuseline_config.yaml").write_text(text)
    with pytest.raises(FuselineError, match=message):
        fuseline.list_kernels()


def test_another_tools_folder_is_never_imported(source):
    (source() / "__init__.py").write_text("COMPONENTS = {}\nraise SystemExit\n")
    assert fuseline.list_steps("project") == []
    assert "another tool" in CliRunner().invoke(app, ["plugins", "new", "mine"]).output


def test_one_switch_turns_discovery_off(source, monkeypatch):
    source(steps="mine")
    monkeypatch.setenv("FUSELINE_PLUGINS", "0")
    assert fuseline.list_steps() == fuseline.list_steps("fuseline")


def test_unknown_and_ambiguous_names(source):
    source(step("twice"), "a", steps="twice")
    source(step("twice"), "b", steps="twice")
    Path("fuseline_config.yaml").write_text("plugin_sources: {a: a, b: b}")
    with pytest.raises(FuselineError, match=r"ambiguous. Use one of: a:twice, b:twice"):
        fuseline.get_step("twice")
    with pytest.raises(FuselineError, match=r"no kernel 'matmull'. Did you mean 'Matmul'"):
        fuseline.get_kernel("matmull")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def mine(graph, config): ...", "lacks the decorator @fuseline.step"),
        (step("other"), "differs from the names in .*'other'"),
        (step("mine") + "again = fuseline.step(name='mine')(lambda g, c: g)", "duplicate"),
        ("@fuseline.kernel\nclass mine: ...", "among the steps, but lacks @fuseline.step"),
    ],
)
def test_a_component_that_is_not_as_declared(source, text, message):
    source(text, steps="mine")
    with pytest.raises(FuselineError, match=message):
        fuseline.get_step("mine")


def test_a_key_that_is_there_twice(source):
    text = "import fuseline\nCOMPONENTS = {'steps': {'mine': '.a', 'mine': '.b'}}"
    (source() / "__init__.py").write_text(text)
    with pytest.raises(FuselineError, match="duplicate: 'mine'"):
        fuseline.list_steps("project")


def test_import_errors_keep_their_tracebacks_and_break_nothing_else(source):
    source("import absent_library", kernels="Broken")
    (source(folder="bad") / "__init__.py").write_text("1 / 0")
    source(step("good", "fine"), "home/.fuseline/plugins", steps="good")
    Path("fuseline_config.yaml").write_text("plugin_sources: {bad: bad}")
    with pytest.warns(FuselineWarning, match="'bad'.*ZeroDivisionError"):
        assert fuseline.list_kernels()[-1] == "project:Broken"
    with pytest.raises(FuselineError, match=r"project:Broken.*absent_library") as raised:
        fuseline.get_kernel("Broken")
    assert isinstance(raised.value.__cause__, ModuleNotFoundError)
    assert fuseline.get_step("good")(0, 0) == "fine"

    done = CliRunner().invoke(app, ["plugins", "--check"])
    assert done.exit_code == 1
    assert all(x in done.output for x in ('parts.py", line 4', "user:good  ok", "1 / 0"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("@fuseline.kernel\nclass K: ...", "reference"),
        (
            "@fuseline.kernel(operators='aten::sofmax')\nclass K:\n def reference(_, x): ...",
            "'softmax'",
        ),
        (
            "@fuseline.kernel(infer_transform=op.neg('x'))\nclass K:\n def reference(_, x, y): 0",
            "bind 'y'",
        ),
        ("@fuseline.kernel\nclass K:\n  a: list\n  def reference(self, x): ...", "attribute 'a'"),
        (
            "@fuseline.kernel(infer_transform=op.neg('xs'))\nclass K:\n def reference(_, x): ...",
            "names 'xs'",
        ),
    ],
)
def test_check_validates(source, text, message):
    source(text, kernels="K")
    assert CliRunner().invoke(app, ["plugins"]).exit_code == 0
    done = CliRunner().invoke(app, ["plugins", "--check"])
    assert done.exit_code == 1 and message in done.output
