import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuseline.errors import FuselineError
from fuseline.native.device import build_module, cpu_arch, devices, resolve_device

BUILD = "print(len(build_module('cpu', cpu_arch(), 'int value = 1;')))"


def run(script, **environment):
    """Runs in a new process, which has an empty cache in memory."""
    command = [sys.executable, "-c", f"from fuseline.native.device import *; {script}"]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def test_names():
    assert devices()[-1] == "cpu"
    assert resolve_device("auto").name == devices()[0]
    device = resolve_device(torch.device("cpu"))
    assert (device.name, device.target, device.arch) == ("cpu", "cpu", cpu_arch())


@pytest.mark.parametrize(
    ("name", "message"),
    [("tpu", "Unknown device 'tpu'"), ("cuda:99", "(?i)cuda|nvidia")],
)
def test_a_device_that_is_absent(name, message):
    with pytest.raises(FuselineError, match=message):
        resolve_device(name)


def test_the_environment_sets_threads_and_architecture():
    lowest = "x86-64-v2" if platform.machine() == "x86_64" else "armv8-a"
    show = "device = resolve_device('cpu'); print(device.units, device.arch)"
    assert run(show, FUSELINE_THREADS="3", FUSELINE_CPU_ARCH=lowest).stdout == f"3 {lowest}\n"
    assert "FUSELINE_THREADS is 'many'" in run(show, FUSELINE_THREADS="many").stderr
    assert "FUSELINE_CPU_ARCH is 'z80'" in run(show, FUSELINE_CPU_ARCH="z80").stderr


def test_a_missing_compiler_says_what_to_install(tmp_path):
    assert "Install g++ 12" in run(BUILD, PATH=str(tmp_path), CXX="").stderr
    assert "CXX is '/absent'" in run(BUILD, CXX="/absent").stderr


def test_a_compile_error_has_the_compilers_words():
    with pytest.raises(FuselineError, match="undeclared_name"):
        build_module("cpu", cpu_arch(), "int value = undeclared_name;")


def test_the_cache_is_private_is_reused_and_mends_itself(tmp_path):
    cache = tmp_path / "new" / "cache"
    size = run(BUILD, FUSELINE_CACHE_DIR=str(cache)).stdout
    (entry,) = cache.iterdir()
    assert cache.stat().st_mode & 0o777 == 0o700
    inode, whole = entry.stat().st_ino, entry.read_bytes()
    assert run(BUILD, FUSELINE_CACHE_DIR=str(cache)).stdout == size
    assert entry.stat().st_ino == inode
    entry.write_bytes(whole[:-9])
    assert run(BUILD, FUSELINE_CACHE_DIR=str(cache)).stdout == size
    assert entry.stat().st_size == len(whole)


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert int(run(BUILD, FUSELINE_CACHE_DIR=str(tmp_path / "file" / "cache")).stdout) > 0


def test_an_entry_that_others_could_write_is_not_trusted(tmp_path):
    run(BUILD, FUSELINE_CACHE_DIR=str(tmp_path))
    (entry,) = tmp_path.iterdir()
    entry.chmod(0o666)
    run(BUILD, FUSELINE_CACHE_DIR=str(tmp_path))
    assert entry.stat().st_mode & 0o777 == 0o600


def test_the_cache_drops_its_oldest_entries_and_nothing_else(tmp_path):
    names = ["notes.txt", "a.kernel.Xy12Zw", "b.kernel", "c.kernel", "d.kernel"]
    for age, name in enumerate(names):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 200 << 20)  # a hole, which takes no space
        os.utime(tmp_path / name, (age, age))
    run(BUILD, FUSELINE_CACHE_DIR=str(tmp_path))
    left = {path.name for path in tmp_path.iterdir()}
    assert len(left) == 4 and left & set(names) == {"notes.txt", "c.kernel", "d.kernel"}


def test_processes_share_a_cache(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: run(BUILD, FUSELINE_CACHE_DIR=str(tmp_path)), range(4)))
    assert [done.returncode for done in runs] == [0] * 4
    assert len({done.stdout for done in runs}) == len(list(tmp_path.iterdir())) == 1
