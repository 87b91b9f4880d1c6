"""Times the runtime from C++: the cost of a call, its tail, a cold start, and growth in memory."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import fuseline
from fuseline import _native
from fuseline.native.device import WHEEL_DIRECTORIES, resolve_device

from .bench import DTYPES
from .table import line, machine
from .workloads import resnet_logits

ROUNDS = {
    "cuda": {"host cost": 1000, "latency": 10_000, "threads": 50, "calls": 100_000, "loads": 200},
    "cpu": {"host cost": 1000, "latency": 100, "threads": 2, "calls": 100_000, "loads": 200},
}
TIMEOUT_SECONDS = {"cuda": 30, "cpu": 120}


class Host:
    """embedding.cpp, built against the installed library."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.device = folder, device
        # NVIDIA's wheels need not be in the environment that Fuseline is in.
        wheels = [Path(root, part) for root in sys.path for part in WHEEL_DIRECTORIES]
        paths = [*map(str, filter(Path.is_dir, wheels)), os.environ.get("LD_LIBRARY_PATH")]
        self.environment = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}

    def build(self) -> None:
        prefix = Path(_native.__file__).parent
        source, library = Path(__file__).with_suffix(".cpp"), prefix / "lib" / "libfuseline.so.1"
        options = "-std=c++20", "-O2", f"-I{prefix}/include", f"-Wl,-rpath,{library.parent}"
        command = [
            "c++",
            *options,
            source,
            library,
            "-ldl",
            "-pthread",
            "-o",
            self.folder / "embedding",
        ]
        subprocess.run(command, check=True)

    def execute(self, title: str, *command: object) -> None:
        """Each figure has a process of its own, so that one's failure spares the rest."""
        limit = TIMEOUT_SECONDS[self.device]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": self.environment}
        try:
            done = subprocess.run(list(map(str, command)), timeout=limit, check=False, **options)
            text = done.stdout.decode() + f"exit code {done.returncode}" * (done.returncode != 0)
        except (OSError, subprocess.TimeoutExpired) as error:
            text = f"failed: {error}"
        print("".join(f"{title}: {row}\n" for row in text.splitlines()), end="", flush=True)

    def measure(self, model: str, *figures: str) -> None:
        path = self.folder / f"{model}.fuse"
        for figure in figures:
            number = time.monotonic() if figure == "first result" else ROUNDS[self.device][figure]
            self.execute(
                f"{model}, {figure}", self.folder / "embedding", figure, path, self.device, number
            )

    def save(self, name: str, model: nn.Module, x: torch.Tensor) -> None:
        target = f"cuda:{resolve_device('cuda').arch}" if self.device == "cuda" else "cpu"
        fuseline.build(model, (x,), targets=[target]).save(self.folder / f"{name}.fuse")


def check_resnet(host: Host, model: nn.Module, x: torch.Tensor) -> None:
    """Runs the same file with fuseline-run, and holds its logits against eager's."""
    scripts = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    runner, folder = shutil.which("fuseline-run", path=scripts), host.folder
    np.save(folder / "x.npy", x)
    files = folder / "resnet50.fuse", folder / "x.npy"
    rounds = ROUNDS[host.device]["latency"] // 20
    host.execute("resnet50, fuseline-run", runner, *files, "--out", folder, "--repeat", rounds)
    exact = model.double()(x.double()).numpy()
    error = np.linalg.norm(np.load(folder / "output0.npy") - exact) / np.linalg.norm(exact)
    print(f"resnet50, relative error against float64: {error:.3g}", flush=True)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if "cuda:0" in fuseline.devices() else "cpu"
    dtype = DTYPES[device]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as background:
        host = Host(Path(folder), device)
        built = background.submit(host.build)
        mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Softmax(-1))
        host.save("mlp", mlp.to(dtype).eval(), torch.randn(1, 64, dtype=dtype))
        built.result()
        small = background.submit(host.measure, "mlp", "calls", "loads")
        if device == "cpu":
            small.result()  # They would share the cores with the compiler.
        model, x = resnet_logits()
        model, x = model.to(dtype).eval(), x.to(dtype)
        host.save("resnet50", model, x)
        small.result()
        host.measure("mlp", "host cost")
        host.measure("resnet50", "first result", "latency", "threads")
        if device == "cuda":
            host.measure("resnet50", "host cost", "loads")
            host.save("cublas", nn.Linear(512, 512), torch.randn(256, 512))
            host.measure("cublas", "threads")
        check_resnet(host, model, x)
    print(line(machine(device)))


if __name__ == "__main__":
    main()
