"""No command overwrites what it reads, or leaves a part of what it writes."""

import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fuseline import FuselineError, load
from fuseline.cli.emit import emit
from fuseline.cli.overwrites import refuse_overwrites
from fuseline.cli.plugins import new_plugin
from fuseline.outputs import write_files
from tests.cases.case import net
from tests.tools.test_commands import fuseline


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("outputs"), torch.randn(3, 6)
    model = net(lambda m, x: (x + 1, m.fc(x).repeat(1, 50_000)), fc=nn.Linear(6, 4))
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    np.save(folder / "x.npy", x)
    fuseline(f"compile {folder}/model.pt2 --out {folder}/model.fuse --target cpu")
    (folder / "checkpoint/part").mkdir(parents=True)
    for name in "config.json", "part/weights.bin", "page.html":
        (folder / "checkpoint" / name).write_text("{}")
    return folder


@pytest.fixture(autouse=True)
def there(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(saved, tmp_path / "work"))
    monkeypatch.setattr("fuseline.debug.step_timer._SECONDS", 0)


def files():
    return {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    ("line", "link"),
    [
        ("profile model.fuse --explain model.fuse", None),
        ("profile model.fuse x=x.npy --trace ../work/./x.npy", None),
        ("profile model.fuse --trace t.json", (os.symlink, "model.fuse", "t.json")),
        ("profile checkpoint --trace checkpoint/config.json", None),
        ("compile model.pt2 --out m.fuse", (os.link, "model.pt2", "m.fuse")),
        ("compile checkpoint --out m.fuse", (os.symlink, "checkpoint/part/weights.bin", "m.fuse")),
        ("run model.fuse output1.npy", (shutil.copy, "x.npy", "output1.npy")),
        ("run model.fuse x.npy", (os.symlink, "model.fuse", "output0.npy")),
        ("emit model.pt2 --language cpp --out .", (os.symlink, "model.pt2", "module0.cpp")),
    ],
)
def test_an_input_is_never_overwritten(line, link):
    if link:
        link[0](*link[1:])
    before = files()
    assert "would overwrite the input" in fuseline(line, 1)
    assert files() == before


def test_two_outputs_are_two_files():
    assert "are one file" in fuseline("profile model.fuse --trace a --explain ./x/../a", 1)


def test_an_earlier_result_in_a_models_folder_may_be_replaced():
    refuse_overwrites([Path("checkpoint/page.html"), Path("checkpoint/new.json")], "checkpoint", ())


@contextmanager
def room_for(size):
    """Python ignores the signal, so a write past the limit fails as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_leaves_every_old_file(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep a part of a .pyc
    program = load("model.fuse")
    profile = program.profile(np.load("x.npy"))
    emit("model.pt2", "metal", Path())
    new_plugin("first")
    for name in "output0.npy", "page.html", "trace.json", "module0.metal":
        Path(name).write_text("old")
    before = files()
    with room_for(1 << 20):
        said = fuseline("run model.fuse x.npy", 1)
    assert "'output1.npy': File too large" in said
    for write in (
        lambda: program.explain("page.html"),
        lambda: profile.save("trace.json"),
        lambda: emit("model.pt2", "metal", Path()),
        lambda: new_plugin("second"),
    ):
        with pytest.raises(FuselineError, match="File too large"), room_for(100):
            write()
    assert files() == before


def test_a_link_is_followed_and_a_pipe_is_written_to():
    Path("link").symlink_to("target")
    reader, writer = os.pipe()
    write_files({"link": "a", f"/dev/fd/{writer}": "b"})
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert (Path("target").read_text(), pipe.read()) == ("a", "b")
    assert Path("link").is_symlink()
