"""Only the user's own folders have their code run unasked."""

import grp
import os
import pwd
import warnings
from pathlib import Path

import pytest

import fuseline
from fuseline import FuselineWarning
from tests.harness import run_python
from tests.plugins.test_registry import step

pytestmark = pytest.mark.usefixtures("source")

CHECKPOINTS = [
    {"config.json": '{"architectures": ["LlamaForCausalLM"]}'},
    {"config.json": "{}", "model.safetensors": ""},
    {"params.json": "{}", "consolidated.00.pth": ""},
    {"adapter_config.json": "{}"},
    {"llama-q4.gguf": ""},
    {"weights.safetensors": "", "tokenizer.json": "{}"},
    {"weights.safetensors": "", "spiece.model": ""},
    {"config.json": "{}", "model.bin": ""},
    {".cache/huggingface/download/a.metadata": ""},
]


def write(files, folder=Path()):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def plugged():
    return [x for x in fuseline.list_steps() if not x.startswith("fuseline:")]


def assert_skipped(reason, left=()):
    with pytest.warns(FuselineWarning, match=f"(?s)is skipped.*{reason}.*TRUSTED_FOLDERS") as said:
        assert plugged() == plugged() == list(left)
    assert len(said) == 1


def assert_used(*names):
    with warnings.catch_warnings(action="error"):
        assert plugged() == list(names)


@pytest.fixture
def project(source):
    return source(step("a"), steps="a")


@pytest.mark.parametrize("files", CHECKPOINTS)
def test_a_checkpoints_plugins_run_only_on_purpose(project, files, monkeypatch):
    write(files)
    assert_skipped("a checkpoint's folder")
    monkeypatch.setenv("FUSELINE_TRUSTED_FOLDERS", f"/absent:{project.parent}")
    assert_used("project:a")


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("names", [("best.safetensors", "input.bin"), ("config.json", "model.py")])
def test_a_project_may_have_weights_or_a_configuration(names):
    write(dict.fromkeys(names, "{}"))
    assert_used("project:a")


def test_a_checkpoint_cannot_vouch_for_itself_but_the_project_can(source, monkeypatch):
    source(step("a"), "model/deep/code", steps="a")
    write(
        CHECKPOINTS[0] | {"deep/fuseline_config.yaml": "plugin_sources: {x: code}"}, Path("model")
    )
    write({"fuseline_config.yaml": "plugin_sources: {mine: model/deep/code}"})
    monkeypatch.chdir("model/deep")
    assert_skipped("a checkpoint's folder", ["mine:a"])


@pytest.mark.usefixtures("project")
def test_a_project_may_have_weights_and_settings():
    write({"config.json": '{"rate": 1}', "model.pt": ""})
    write(CHECKPOINTS[1], Path("model"))
    assert_used("project:a")


def test_a_checkpoint_is_not_on_the_path():
    marker = "open('ran', 'w')"
    package = {"a-1.dist-info/entry_points.txt": "[fuseline.plugins]\na = a", "a.py": marker}
    package["a-1.dist-info/METADATA"] = "Name: a\nVersion: 1\n"
    write(CHECKPOINTS[0] | package | {"typer.py": marker})
    run_python("-Wdefault", "-c", "import fuseline; fuseline.list_steps()", cwd=Path.cwd())
    run_python("-m", "fuseline", "--version", cwd=Path.cwd())
    assert not Path("ran").exists()


@pytest.mark.parametrize("path", [".", "plugins", "plugins/parts.py", "plugins/__pycache__"])
def test_what_any_user_may_write_is_skipped(project, path):
    (project / "__pycache__").mkdir()
    Path(path).chmod(0o1777)
    assert_skipped("any user may write")


def test_a_configuration_in_a_shared_folder_is_not_read(monkeypatch):
    write({"fuseline_config.yaml": "not: [yaml", "mine/a": ""})
    Path().chmod(0o1777)
    monkeypatch.chdir("mine")
    assert_skipped("any user may write")


def test_a_source_that_the_user_names_may_be_shared(source):
    source(step("a"), "team", steps="a").chmod(0o777)
    write({"fuseline_config.yaml": "plugin_sources: {team: team}"})
    assert_used("team:a")


def owned_by(monkeypatch, owner, user):
    """Every file seems to be `owner`'s, and the process `user`'s."""
    real = Path.stat

    def stat(path, **options):
        status = real(path, **options)
        return os.stat_result((*status[:4], owner, *status[5:]))

    monkeypatch.setattr(Path, "stat", stat)
    monkeypatch.setattr(os, "geteuid", lambda: user)


@pytest.mark.parametrize(("owner", "user"), [(1001, 1000), (1000, 0)])
def test_another_users_project_is_skipped(project, monkeypatch, owner, user):
    owned_by(monkeypatch, owner, user)
    assert_skipped(f"another user owns {project.parent}")


@pytest.mark.usefixtures("project")
def test_roots_project_is_everyones(monkeypatch):
    owned_by(monkeypatch, 0, 1000)
    assert_used("project:a")


@pytest.mark.parametrize(
    ("group", "members", "private"),
    [("me", [], True), ("me", ["you"], False), ("staff", [], False)],
)
def test_only_a_private_group_may_write(project, monkeypatch, group, members, private):
    project.chmod(0o775)
    monkeypatch.setattr(grp, "getgrgid", lambda n: grp.struct_group((group, "", n, members)))
    monkeypatch.setattr(pwd, "getpwuid", lambda n: pwd.struct_passwd(("me", "", n, n, "", "", "")))
    assert_used("project:a") if private else assert_skipped("a group may write")
