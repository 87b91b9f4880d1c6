"""Each command from its arguments to its files, its words and its exit code."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from typer.testing import CliRunner

from fuseline import compile
from fuseline.cli.app import app
from tests.cases.case import net
from tests.cases.models import architecture
from tests.harness import compiled
from tests.serve.tiny import byte_level

DOCS = Path(__file__).parents[2] / "docs"


def fuseline(line, code=0):
    done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert done.exit_code == code, done.output
    return json.loads(done.stdout) if "--json" in line else done.output


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model in both forms, with inputs and the result for them."""
    folder = tmp_path_factory.mktemp("commands")
    model = net(lambda m, x, gain, n: {"y": m.fc(x).relu() * gain * n}, fc=nn.Linear(6, 4))
    x, gain = torch.randn(3, 6), torch.randn(4)
    shapes = {0: Dim("rows", max=8)}, None, None
    exported = torch.export.export(model, (x, gain), {"n": 2}, dynamic_shapes=shapes)
    torch.export.save(exported, folder / "model.pt2")
    np.save(folder / "x.npy", x)
    np.save(folder / "gain.npy", gain)
    fuseline(f"compile {folder}/model.pt2 --out {folder}/model.fuse --target cpu --target metal")
    return folder, x, gain, model(x, gain, 2)["y"].detach()


@pytest.fixture(autouse=True)
def there(saved, monkeypatch):
    monkeypatch.chdir(saved[0])
    monkeypatch.setattr("fuseline.debug.step_timer._SECONDS", 0)


def test_run_reads_every_kind_of_file(saved):
    _, x, gain, expected = saved
    np.save("fortran.npy", np.asfortranarray(x.numpy().astype(">f4")))
    np.savez("named.npz", gain=gain, x=x)
    np.savez("plain.npz", x, gain)
    save_file({"gain": gain, "x": x}, "both.safetensors")
    for n, words in enumerate(
        [
            "model.fuse fortran.npy gain.npy",
            "model.fuse gain=gain.npy x.npy",
            "model.fuse plain.npz",
            "model.fuse both.safetensors",
            "model.pt2 named.npz",
        ]
    ):
        (written,) = fuseline(f"run {words} --out out{n} --device cpu --json")
        torch.testing.assert_close(torch.from_numpy(np.load(written["file"])), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "run model.fuse wide.npy gain.npy",
            "input 'x' must be float32, and its file holds float64",
        ),
        ("run model.fuse gain.npy x.npy", r"input 'x': expected float32\[\?, 6\]"),
        ("run model.fuse x.npy", "takes the tensors x, gain, and got 1 without a name"),
        ("run model.fuse", "give the inputs"),
        ("run model.fuse objects.npy gain.npy", "cannot read 'objects.npy'"),
        ("run model.fuse model.pt2", "must be .npy"),
        ("run model.fuse absent.npy", "No such file"),
        ("run model.fuse x.npy gain.npy --dtype float16", "fixed"),
        ("run model.fuse x.npy gain.npy --max-batch 4", "fixed"),
        ("check model.pt2 --max-length 4", "has its shapes"),
        ("run model.fuse empty.npz", "has no tensor"),
        ("check model.pt2 gain.npy gain.npy", "was exported as"),
        ("run x.npy", "must be a .pt2 or a .fuse"),
        ("verify model.fuse", "compiled already"),
        ("compile absent.pt2 --out x.fuse", "no file 'absent.pt2'"),
        ("compile model.pt2 --out absent/x.fuse --target metal", "absent"),
        ("inspect x.npy", "not a Fuseline program"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(line, message):
    np.save("wide.npy", np.zeros((3, 6)))
    np.savez("empty.npz")
    np.save("objects.npy", np.array([{}]))
    assert re.search(f"Error: .*{message}", fuseline(line, 1))


def test_inspect_loads_no_code(monkeypatch):
    monkeypatch.setattr("fuseline._native.Program", None)
    cpu, metal = fuseline("inspect model.fuse --json")
    assert (cpu["target"], metal["arch"]) == ("cpu", "metal3.1")
    assert "input  x: float32[1..8, 6]" in fuseline("inspect model.fuse")


def test_bench_and_profile():
    times = fuseline("bench model.fuse --seconds 0 --json")
    assert 0 < times["p50_ms"] <= times["p99_ms"] and times["calls"] == 3
    found = fuseline("profile model.fuse x.npy gain.npy --trace t.json --explain p.html --json")
    assert [x["flops"] for x in found["dispatches"] if x["module"] == "fc"] == [2 * 3 * 6 * 4]
    assert json.loads(Path("t.json").read_text()) and "µs" in Path("p.html").read_text()


def test_verify_and_check_say_it_by_their_exit_codes():
    assert "match" in fuseline("verify model.pt2")
    assert "natively on metal" in fuseline("check model.pt2 --target metal")
    np.save(
        "huge.npy",
        np.full((3, 6), 6e4, np.float32) * np.array([1, -1, 1, 1, -1, 1], np.float32) * 9,
    )
    assert (
        fuseline("verify model.pt2 huge.npy gain.npy --dtype float16 --json", 1)["first_bad"][
            "module"
        ]
        == "fc"
    )
    odd = net(lambda m, x: torch.special.bessel_j0(x))
    torch.export.save(torch.export.export(odd, (torch.ones(2),)), "odd.pt2")
    assert "aten.special_bessel_j0" in fuseline("check odd.pt2 --target cpu", 1)


def test_a_hugging_face_folder():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    model = architecture("BertForSequenceClassification", intermediate_size=32, **sizes)
    model.save_pretrained("bert")
    np.save("ids.npy", ids := torch.randint(0, 50, (1, 128)))
    assert "Did you mean 'attention_mask'" in fuseline("run bert ids.npy attn_mask=ids.npy", 1)
    fuseline("compile bert --out bert.fuse")
    assert "output0.npy: float32[1, 2]  logits" in fuseline("run bert.fuse ids.npy")
    torch.testing.assert_close(torch.from_numpy(np.load("output0.npy")), model(ids).logits)
    listed = fuseline("inspect bert.fuse")
    assert "attention_mask: int64[1..8, 1..512]" in listed and "logits: float32[1..8, 2]" in listed

    ids, mask = torch.randint(0, 50, (3, 9)), (torch.arange(9) < torch.tensor([[9], [4], [1]])) * 1
    np.savez("padded.npz", input_ids=ids, attention_mask=mask)
    fuseline("run bert.fuse padded.npz --out all.npz")
    torch.testing.assert_close(torch.tensor(np.load("all.npz")["logits"]), model(ids, mask).logits)
    listed = fuseline("compile bert --out short.fuse --max-batch 1 --max-length 20")
    assert "attention_mask: int64[1, 1..20]" in listed
    assert "mask" not in fuseline("compile bert ids.npy --out bare.fuse")
    assert "--max-batch is 2" in fuseline("run bert padded.npz --max-batch 2", 1)
    assert "match" in fuseline("verify bert padded.npz")


def test_an_image_model_is_static_without_a_flag():
    model = architecture("ResNetForImageClassification", hidden_sizes=[8], depths=[1])
    model.save_pretrained("resnet")
    np.save("image.npy", torch.randn(1, 3, 16, 16))
    line = "compile resnet image.npy --out resnet.fuse"
    assert "float32[1, 3, 16, 16]" in fuseline(line)
    assert "float32[1..4, 3, 16, 16]" in fuseline(f"{line} --max-batch 4")
    assert "is for sequences" in fuseline(f"{line} --max-length 4", 1)


def test_outputs_have_the_names_of_their_places():
    def names(function):
        return [x.name for x in compile(function, (torch.ones(2),), device="cpu").outputs]

    assert names(lambda x: (x + 1, {"a": x * 2, "b": [x * 3, None, x * 4]})) == [
        "output0",
        "1.a",
        "1.b.0",
        "1.b.2",
    ]
    assert names(lambda x: (x + 1, {"a.b": x * 2, "a": {"b": x * 3}}))[1:] == ["output1", "output2"]


def test_doctor(monkeypatch):
    assert {x["name"]: x["found"] for x in fuseline("doctor --json")}["C++ compiler"]
    monkeypatch.setenv("CXX", "/absent/compiler")
    assert re.search(r"C\+\+ compiler .* no .*Set CXX", fuseline("doctor"))


def test_version():
    assert re.fullmatch(r"\d+\.\d+\S*\n", fuseline("--version"))


def test_the_debug_switch_dumps_graphs_and_sources(monkeypatch):
    monkeypatch.setenv("FUSELINE_DEBUG", "1")
    text = fuseline("compile model.pt2 --out debug.fuse --target metal")
    assert "== after fuseline:fold_affine_into_weights" in text and "kernel void" in text


def test_the_debug_switch_is_brief_on_a_binary_search(monkeypatch, capsys):
    monkeypatch.setenv("FUSELINE_DEBUG", "1")
    compiled(torch.searchsorted, (torch.arange(9000.0), torch.rand(8) * 9000), "cpu")
    assert 0 < len(capsys.readouterr().err) < 100_000


def test_the_examples_that_assume_a_model(tmp_path, monkeypatch):
    """Each page gets small models, and inputs, under the names that it uses."""
    monkeypatch.chdir(tmp_path)
    (tokenizer := byte_level()).save_pretrained("tokenizer")
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": 2048}
    decoder = architecture(
        "GPT2LMHeadModel", bos_token_id=0, eos_token_id=0, vocab_size=len(tokenizer), **sizes
    )
    decoder.name_or_path = "tokenizer"
    monkeypatch.setattr("fuseline.llm.compiler.load_pretrained", lambda *_: decoder)
    vision = architecture("ResNetForImageClassification", hidden_sizes=[8], depths=[1])
    ids = torch.randint(1, 50, (2, 5))
    scopes = {
        "../README.md": {"model": vision, "pixels": torch.randn(1, 3, 16, 16)},
        "usage.md": {"model": nn.Embedding(50, 4), "args": (ids,), "kwargs": {}, "ids": ids},
    }
    for page, scope in scopes.items():
        scope.update(torch=torch, input_ids=ids[:1])
        for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
            exec(code, scope)
    assert scopes["../README.md"]["logits"].shape == (1, 2)
    torch.testing.assert_close(scopes["usage.md"]["program"](ids), scopes["usage.md"]["y"])


def test_the_manuals_examples(tmp_path, monkeypatch):
    """Its Python, in order, and then its commands on what that saved."""
    monkeypatch.chdir(tmp_path)
    scope = {}
    for code in re.findall(r"```python\n(.*?)```", (DOCS / "inspecting.md").read_text(), re.DOTALL):
        exec(code, scope)
    assert scope["found"].keep_float32 and scope["again"].ok and not scope["gaps"].ok
    page = (DOCS / "cli.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, scope)
    lines = re.findall(r"^fuseline ([^#\n]*(?:model\.|doctor)[^#\n]*)", page, re.MULTILINE)
    assert len(lines) >= 8
    for line in lines:
        fuseline(line.replace("bench ", "bench --seconds 0 "))
