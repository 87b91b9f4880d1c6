"""A wheel built from the sdist works outside the checkout, kernel sources included."""

import os
import subprocess
import sysconfig
from pathlib import Path

import numpy
import pytest

from fuseline import _native
from tests.harness import CUDA_TARGET, run_python

ROOT = Path(__file__).parents[1]

UNOPTIMISED = "-Ccmake.build-type=None"  # which builds far sooner
BUILD_SDIST = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"

COMPILE = """
import sys, torch, fuseline
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(6, 4), torch.nn.Softmax(-1))
x = torch.randn(1, 3, 8, 8)
torch.testing.assert_close(fuseline.compile(model.eval(), (x,), device="cpu")(x), model(x))
fuseline.build(model, (x,), targets=[sys.argv[1]])
assert fuseline.native.device.metal_build() != "emulated"
print(fuseline.__file__)
"""


RUN = """
import importlib.util, sys, numpy, fuseline
assert not importlib.util.find_spec("torch")
logits, _ = fuseline.load("classifier.fuse", "cpu")(numpy.load("pixels.npy"))
numpy.testing.assert_allclose(logits, numpy.load("logits.npy"), atol=1e-5)
assert fuseline.llm.load("sentence.fuse", "cpu").generate([1, 2], 1).tolist() == [[1, 2, 3]]
try:
    fuseline.load("fallbacks.fuse", "cpu")
except fuseline.FuselineError as error:
    print(error)
"""


def test_the_library_that_ships_is_small():
    """The tests of C++ build theirs unoptimised, which more than doubles it."""
    sizes = [x.stat().st_size for x in Path(_native.__file__).parent.glob("lib/libfuseline*")]
    assert 100_000 < max(sizes) <= 2_000_000


@pytest.mark.exhaustive
def test_wheel_from_sdist(tmp_path):
    run_python("-c", BUILD_SDIST, tmp_path, cwd=ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    offline = "--no-deps", "--no-index", "--no-cache-dir"
    scripts = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    build = "-m", "pip", "wheel", "--no-build-isolation", *offline, UNOPTIMISED, sdist
    run_python(*build, cwd=tmp_path, PATH=scripts)
    (wheel,) = tmp_path.glob("*.whl")
    assert not wheel.name.endswith("-any.whl")
    site = tmp_path / "site"
    run_python("-m", "pip", "install", *offline, "--target", site, wheel)

    # -S skips the .pth file of an editable install, and PYTHONPATH brings back torch.
    paths = os.pathsep.join([str(site), sysconfig.get_path("platlib")])
    environment = {"PYTHONPATH": paths, "FUSELINE_CACHE_DIR": tmp_path / "cache"}
    location = run_python("-S", "-c", COMPILE, CUDA_TARGET, cwd=tmp_path, **environment)
    assert Path(location.strip()).is_relative_to(site)

    # With NumPy as the one other package, it runs files.
    (bare := tmp_path / "bare").mkdir()
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (bare / part.name).symlink_to(part)
    alone = environment | {"PYTHONPATH": os.pathsep.join([str(site), str(bare)])}
    refusal = run_python("-S", "-c", RUN, cwd=ROOT / "tests" / "files", **alone)
    assert "needs PyTorch to run demo.scale.default, demo.reverse.default" in refusal

    folder = run_python("-S", "-m", "fuseline", "config", "--cmake-dir", **environment).strip()
    assert Path(folder).is_relative_to(site)
    files, examples = ROOT / "tests" / "files", tmp_path / "examples"
    by_hand = f"-I{site}/fuseline/include", f"-L{site}/fuseline/lib", "-lfuseline"
    for command in (
        ("cmake", "-S", ROOT / "examples" / "cpp", "-B", examples, f"-Dfuseline_DIR={folder}"),
        ("cmake", "--build", examples, "--target", "classify"),
        (examples / "classify", files / "classifier.fuse", files / "green.ppm"),
        ("c++", "-std=c++20", ROOT / "examples/cpp/classify.cpp", *by_hand, "-o", examples / "a"),
        (site / "bin/fuseline-run", files / "classifier.fuse", files / "pixels.npy", "--repeat=1"),
    ):
        subprocess.run(command, env=os.environ | {"PATH": scripts}, check=True)
